// What the translated source and the call of its entry point use: memory, constants and the values of built-in parameters.

namespace layerdiff {
template <> struct Numbers<half> : NumbersOf<Scalar::F16> {};
template <> struct Numbers<bfloat> : NumbersOf<Scalar::BF16> {};
template <class T> struct Numbers<metal::atomic<T>> : Numbers<T> {};
template <class T, int N, bool P> struct Numbers<metal::host::Vector<T, N, P>> : NumbersOf<Numbers<T>::scalar, N> {};
template <class T, int C, int R> struct Numbers<metal::matrix<T, C, R>> : NumbersOf<R == 3 ? Scalar::NONE : Numbers<T>::scalar, C * R> {};
}  // namespace layerdiff

// A file may open these, as long as its entry point uses nothing in them.
namespace metal::raytracing {}
namespace mpp::tensor_ops {}

#define LAYERDIFF_THREADGROUP(Type, name) static Type& name = *(Type*)layerdiff::shared_array(#name, sizeof(Type))

namespace metal::host {

// Gives a threadgroup variable its first value, unless a thread of the group has written to it already.
template <class T>
void initialise(T& variable, const T& first) {
    for (size_t at = 0; at < sizeof(T); at++)
        if (((const uchar*)&variable)[at] != layerdiff::POISON) return;
    __builtin_memcpy((void*)&variable, (const void*)&first, sizeof(T));
}

// Where the stack of each thread of the group starts.
static uintptr_t stacks[1024];

// Forgets the thread that had this one's index before, which may not have run to its end.
inline void start_thread(void* frame) {
    stacks[layerdiff::this_thread().index] = uintptr_t(frame);
    scopes[layerdiff::this_thread().index] = nullptr;
}

// These choose among overloads that differ in an address space.
inline bool is_in_threadgroup(const volatile void* at) { return uintptr_t(at) - uintptr_t(layerdiff::state.arena) < layerdiff::ARENA; }
__attribute__((noinline)) inline bool is_in_thread(const volatile void* at) {
    return uintptr_t(__builtin_frame_address(0)) < uintptr_t(at) && uintptr_t(at) < stacks[layerdiff::this_thread().index];
}
inline bool is_in_device(const volatile void* at) { return !is_in_threadgroup(at) && !is_in_thread(at); }
inline bool is_in_constant(const volatile void* at) { return is_in_device(at); }
template <class T> T* writable(const T* at) { return const_cast<T*>(at); }

// Whether a function constant of type T can have this value.
template <class T>
constexpr bool can_hold(double value) {
    using Element = make_scalar_t<remove_cv_t<T>>;
    if constexpr (is_floating_point_v<Element>) return true;
    else return value >= numeric_limits<Element>::min() && value <= numeric_limits<Element>::max() && Element(value) == value;
}
template <class T>
constexpr T constant_of(double value) {
    using Element = make_scalar_t<remove_cv_t<T>>;
    return can_hold<T>(value) ? T(Element(conditional_t<is_floating_point_v<Element>, float, double>(value))) : T(0);
}

template <int Index, class... P> auto parameter_of(void (*)(P...)) -> type_identity<__type_pack_element<Index, P...>>;

// A parameter that a function constant turns off. A pointer is null, and a value is poison.
template <class P>
P turned_off() {
    if constexpr (is_reference_v<P>) {
        alignas(256) static uchar bytes[sizeof(P)];
        return *(remove_reference_t<P>*)__builtin_memset(bytes, layerdiff::POISON, sizeof(P));
    } else {
        return P{};
    }
}

// A `threadgroup` parameter, from the address of the pointer to its block.
template <class P>
P threadgroup_block(void* address) {
    if constexpr (is_reference_v<P>) return **static_cast<remove_reference_t<P>**>(address);
    else return *static_cast<P*>(address);
}

// A built-in value, of which the parameter may take fewer than three axes.
template <class P>
P built_in(uint3 value) {
    if constexpr (length_of<P> == 0) return P(value.x);
    else if constexpr (length_of<P> == 2) return P(value.x, value.y);
    else return P(value);
}

// Each has the name of its attribute. `BUILT_INS` in parameters.rs lists them.
namespace attributes {
using layerdiff::this_group, layerdiff::this_thread;
inline uint3 of(layerdiff::Index index) { return {index.x, index.y, index.z}; }
inline uint runs(uint3 threads, uint length) { return (threads.x * threads.y * threads.z + length - 1) / length; }

inline uint3 threadgroup_position_in_grid() { return of(this_group().position); }
inline uint3 threadgroups_per_grid() { return of(this_group().groups); }
inline uint3 threads_per_threadgroup() { return of(this_group().threads); }
inline uint3 dispatch_threads_per_threadgroup() { return of(this_group().full_threads); }
inline uint3 threads_per_grid() { return {this_group().grid[0], this_group().grid[1], this_group().grid[2]}; }
inline uint3 grid_size() { return threads_per_grid(); }
inline uint3 grid_origin() { return 0; }
inline uint3 thread_position_in_threadgroup() { return of(this_thread().position); }
inline uint3 thread_position_in_grid() {
    return threadgroup_position_in_grid() * dispatch_threads_per_threadgroup() + thread_position_in_threadgroup();
}
inline uint thread_index_in_threadgroup() { return this_thread().index; }
inline uint threads_per_simdgroup() { return LANES; }
inline uint thread_execution_width() { return LANES; }
inline uint thread_index_in_simdgroup() { return this_thread().index % LANES; }
inline uint simdgroup_index_in_threadgroup() { return this_thread().index / LANES; }
inline uint simdgroups_per_threadgroup() { return runs(threads_per_threadgroup(), LANES); }
inline uint dispatch_simdgroups_per_threadgroup() { return runs(dispatch_threads_per_threadgroup(), LANES); }
inline uint thread_index_in_quadgroup() { return this_thread().index % 4; }
inline uint quadgroup_index_in_threadgroup() { return this_thread().index / 4; }
inline uint quadgroups_per_threadgroup() { return runs(threads_per_threadgroup(), 4); }
inline uint dispatch_quadgroups_per_threadgroup() { return runs(dispatch_threads_per_threadgroup(), 4); }
}  // namespace attributes
}  // namespace metal::host
