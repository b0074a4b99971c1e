// Vectors and packed vectors. They are structs, since a cast of clang's own vectors keeps the bits and not the values.

// The compiler fills this in from a list in braces.
namespace std {
template <class T>
struct initializer_list {
    const T* first;
    size_t count;
};
}  // namespace std

namespace metal {
namespace host {

template <class T, int N, bool IsPacked> struct Vector;

// How many elements a vector has. It is 0 for any other type.
template <class T> constexpr int length_of = 0;
template <class T, int N, bool P> constexpr int length_of<Vector<T, N, P>> = N;

// A class counts as a number if it converts to one, as an `integral_constant` does.
template <class T> constexpr bool is_element = !length_of<T> && is_convertible_v<T, float>;
// Those of reflect.h convert to whole vectors.
template <> constexpr bool is_element<layerdiff::Probe> = false;
template <> constexpr bool is_element<layerdiff::Anything> = false;

// An empty array of this gives a vector its alignment. Unlike `alignas`, that lets the compiler assume less of a pointer,
// so the host does not crash on an unaligned vector, which Apple's GPUs load.
template <int Bytes> struct Alignment { typedef char type __attribute__((vector_size(Bytes))); };

template <class T, int N, class Aligned>
struct Fields {
    Aligned none[0];
    T all[N];
    constexpr T& at(int index) { return all[index]; }
};
#define FIELDS(N, ...)                                             \
    template <class T, class Aligned>                              \
    struct Fields<T, N, Aligned> {                                 \
        Aligned none[0];                                           \
        T __VA_ARGS__;                                             \
        constexpr T& at(int index) {                               \
            if (!__builtin_is_constant_evaluated()) return (&x)[index]; \
            auto addresses = [](auto&... each) { return array<T*, N>{&each...}; }; \
            return *addresses(__VA_ARGS__)[index];                 \
        }                                                          \
    };
FIELDS(1, x) FIELDS(2, x, y) FIELDS(3, x, y, z) FIELDS(4, x, y, z, w)
#undef FIELDS

template <class T, int N, bool IsPacked>
using FieldsOf = Fields<T, N, typename Alignment<sizeof(T) * (IsPacked ? 1 : N == 3 ? 4 : N)>::type>;

template <class T, int N, bool IsPacked>
struct Vector : FieldsOf<T, N, IsPacked> {
    using Base = FieldsOf<T, N, IsPacked>;

    Vector() = default;

    template <class U, enable_if_t<is_element<U>, int> = 0>
    constexpr Vector(U value) : Base{} {
        for (int i = 0; i < N; i++) (*this)[i] = T(value);
    }
    // Unlike `float4(1)`, a short list such as `{1}` leaves the other elements zero.
    constexpr Vector(std::initializer_list<T> list) : Base{} {
        if (list.count > N) layerdiff::refuse("a list in braces has more numbers than its vector");
        for (int i = 0; i < list.count; i++) (*this)[i] = list.first[i];
    }
    constexpr Vector(const Vector<T, N, !IsPacked>& other) : Base{} { put(0, other); }
    template <class U, bool P, enable_if_t<!is_same_v<U, T>, int> = 0>
    constexpr explicit Vector(const Vector<U, N, P>& other) : Base{} { put(0, other); }

    template <class... Parts, enable_if_t<(sizeof...(Parts) > 1 && ((length_of<Parts> + is_element<Parts>) + ... + 0) == N), int> = 0>
    constexpr Vector(Parts... parts) : Base{} {
        int next = 0;
        ((next = put(next, parts)), ...);
    }

    constexpr T& operator[](int index) { return this->at(index); }
    constexpr const T& operator[](int index) const { return const_cast<Vector*>(this)->at(index); }

    // Stores a number or a vector from `first` on, and gives the index after it.
    template <class Part>
    constexpr int put(int first, const Part& part) {
        if constexpr (length_of<Part> == 0) (*this)[first++] = T(part);
        else for (int i = 0; i < length_of<Part>; i++) (*this)[first++] = T(part[i]);
        return first;
    }

    template <int... Index>
    using Swizzled = conditional_t<sizeof...(Index) == 1, T, Vector<T, sizeof...(Index), false>>;
    template <int Length, int... Index>
    using IfInside = enable_if_t<((Index < Length) && ...), int>;
    template <int... Index>
    constexpr Swizzled<Index...> gather() const { return Swizzled<Index...>((*this)[Index]...); }
    template <int... Index>
    constexpr void scatter(Vector<T, sizeof...(Index), false> value) {
        int next = 0;
        (((*this)[Index] = value[next++]), ...);
    }

    // A swizzle reads as a constant, so that `v.xy[0] = 1`, which would only change a copy, does not compile.
#define SWIZZLE(name, ...)                                                                     \
    template <int Length = N, IfInside<Length, __VA_ARGS__> = 0>                               \
    constexpr const Swizzled<__VA_ARGS__> get_##name() const { return gather<__VA_ARGS__>(); } \
    template <int Length = N, IfInside<Length, __VA_ARGS__> = 0>                               \
    constexpr void set_##name(Swizzled<__VA_ARGS__> value) { scatter<__VA_ARGS__>(value); }    \
    __declspec(property(get = get_##name, put = set_##name)) Swizzled<__VA_ARGS__> name;
    LAYERDIFF_SWIZZLES(SWIZZLE)
#undef SWIZZLE
};

// The first vector among some operands, if the others are numbers or vectors of its length.
template <class... A> struct FirstVector {};
template <class A, class... Rest> struct FirstVector<A, Rest...> : conditional_t<is_element<A>, FirstVector<Rest...>, FirstVector<>> {};
template <class T, int N, bool P, class... Rest>
struct FirstVector<Vector<T, N, P>, Rest...> : enable_if<((length_of<Rest> == N || is_element<Rest>) && ...), Vector<T, N, false>> {};
template <class... A> using VectorOf = typename FirstVector<A...>::type;

// One element of an operand. A number takes the type of the vector's elements.
template <class T, class A>
constexpr auto element(const A& operand, int index) {
    if constexpr (length_of<A> == 0) return T(operand);
    else return operand[index];
}

// Applies a function to each element. The result has elements of type R, or for `void` of the type that the function gives.
template <class R, class F, class T, int N, class... A>
constexpr auto each(Vector<T, N, false>*, F function, const A&... operands) {
    using Element = conditional_t<is_void_v<R>, decltype(function(element<T>(operands, 0)...)), R>;
    Vector<Element, N, false> result(0);
    for (int i = 0; i < N; i++) result[i] = Element(function(element<T>(operands, i)...));
    return result;
}
}  // namespace host

template <class T, int N> using vec = host::Vector<T, N, false>;
template <class T, int N> using packed_vec = host::Vector<T, N, true>;
template <class T, int N, bool P> struct make_scalar<host::Vector<T, N, P>> { using type = T; };
template <class T> constexpr bool is_vector_v = host::length_of<remove_cv_t<T>> > 0;
template <class T> struct is_vector : bool_constant<is_vector_v<T>> {};
template <class T> struct vec_elements : integral_constant<int, is_vector_v<T> ? host::length_of<remove_cv_t<T>> : 1> {};

namespace host {
#define BINARY(op, Result)                                                            \
    template <class A, class B, class V = VectorOf<A, B>>                             \
    constexpr auto operator op(const A& a, const B& b) {                              \
        return each<Result>((V*)nullptr, [](auto x, auto y) { return x op y; }, a, b); \
    }
#define ARITHMETIC(op)                                                                  \
    BINARY(op, make_scalar_t<V>)                                                        \
    template <class T, int N, bool P, class B, class = VectorOf<Vector<T, N, P>, B>>    \
    constexpr Vector<T, N, P>& operator op##=(Vector<T, N, P>& a, const B& b) { return a = a op b; }
#define UNARY(op, Result)                                                     \
    template <class T, int N, bool P>                                         \
    constexpr auto operator op(const Vector<T, N, P>& a) {                    \
        return each<Result>((vec<T, N>*)nullptr, [](T x) { return op x; }, a); \
    }
#define STEP(op, by)                                                          \
    template <class T, int N, bool P>                                         \
    constexpr auto& operator op(Vector<T, N, P>& a) { return a += by; }       \
    template <class T, int N, bool P>                                         \
    constexpr auto operator op(Vector<T, N, P>& a, int) { auto old = a; return a += by, old; }
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
BINARY(==, bool) BINARY(!=, bool) BINARY(<, bool) BINARY(<=, bool) BINARY(>, bool) BINARY(>=, bool)
BINARY(&&, bool) BINARY(||, bool)
UNARY(+, T) UNARY(-, T) UNARY(~, T) UNARY(!, bool)
STEP(++, 1) STEP(--, -1)
#undef BINARY
#undef ARITHMETIC
#undef UNARY
#undef STEP
}  // namespace host
}  // namespace metal

using metal::vec, metal::packed_vec;

#define VECTOR(T, N) typedef vec<T, N> T##N; typedef packed_vec<T, N> packed_##T##N;
#define VECTORS(T) VECTOR(T, 2) VECTOR(T, 3) VECTOR(T, 4)
VECTORS(bool) VECTORS(char) VECTORS(uchar) VECTORS(short) VECTORS(ushort) VECTORS(int) VECTORS(uint)
VECTORS(long) VECTORS(ulong) VECTORS(half) VECTORS(bfloat) VECTORS(float)
#undef VECTOR
#undef VECTORS

// Lets a function of numbers take vectors too, element by element. Its overloads for numbers must be declared before.
#define LAYERDIFF_ON_VECTORS(name)                                                          \
    template <class... A, class V = ::metal::host::VectorOf<A...>>                          \
    constexpr auto name(A... operands) {                                                    \
        return ::metal::host::each<void>((V*)nullptr, [](auto... x) { return name(x...); }, operands...); \
    }
