// Calls a kernel with an array of arguments, and tells its signature.
//
// As for `cuLaunchKernel`, each argument is the address of a value or of a pointer. After those of the signature
// comes a pointer for each block of shared memory that gets its size at the launch.
#pragma once
#include "layerdiff/reflect.h"
#include "layerdiff/runtime.h"

namespace layerdiff {

// What a parameter of type `P` gets. A reference that can be written is passed as a pointer, and any other as a value.
template <class P>
struct Argument {
    static const P& of(void* address) { return *static_cast<const P*>(address); }
};
template <class P>
struct Argument<const P&> : Argument<P> {};
template <class P>
struct Argument<P&> {
    static P& of(void* address) { return **static_cast<P**>(address); }
};

template <class... P, Size... I>
inline void call(void (*kernel)(P...), void* const* arguments, Indices<I...>) {
    kernel(Argument<P>::of(arguments[I])...);
}

template <class... P>
inline void call(void (*kernel)(P...), void* const* arguments) {
    call(kernel, arguments, IndicesBelow<sizeof...(P)>{});
}

}  // namespace layerdiff

// Defines the two functions that a runner looks for. A language whose kernels have other parameters too, such as a
// thread's position, writes them itself with `Argument<P>::of` and `describe<P>`.
#define LAYERDIFF_ENTRY(...)                                                                                   \
    LAYERDIFF_EXPORT void layerdiff_run(void* const* arguments) { layerdiff::call(&__VA_ARGS__, arguments); }  \
    LAYERDIFF_EXPORT void layerdiff_describe(layerdiff::Words* words) {                                        \
        layerdiff::describe_all(*words, static_cast<decltype(layerdiff::pointer_to(&__VA_ARGS__))>(nullptr));  \
    }
