// Metal's math, common, relational and geometric functions.
//
// Each is worked out in float or double and rounded once. `fast::` is as accurate as `precise::` here. As in Metal, there are
// no overloads for bfloat, which converts to float.

// Each function's name, parameters, arguments and value, where T is float or half.
#define UNARY(F, name, ...) F(name, (T x), (x), __VA_ARGS__)
#define BINARY(F, name, ...) F(name, (T x, T y), (x, y), __VA_ARGS__)
#define TERNARY(F, name, ...) F(name, (T x, T y, T z), (x, y, z), __VA_ARGS__)
#define OF_LIBM(F, name) UNARY(F, name, __builtin_##name##f(x))
#define FUNCTIONS(F)                                                                                     \
    OF_LIBM(F, acos) OF_LIBM(F, acosh) OF_LIBM(F, asin) OF_LIBM(F, asinh) OF_LIBM(F, atan) OF_LIBM(F, atanh) \
    OF_LIBM(F, cos) OF_LIBM(F, cosh) OF_LIBM(F, sin) OF_LIBM(F, sinh) OF_LIBM(F, tan) OF_LIBM(F, tanh)   \
    OF_LIBM(F, exp) OF_LIBM(F, exp2) OF_LIBM(F, log) OF_LIBM(F, log2) OF_LIBM(F, log10) OF_LIBM(F, sqrt) \
    OF_LIBM(F, ceil) OF_LIBM(F, floor) OF_LIBM(F, rint) OF_LIBM(F, round) OF_LIBM(F, trunc) OF_LIBM(F, fabs) \
    UNARY(F, abs, __builtin_fabsf(x))                                                                    \
    UNARY(F, exp10, __builtin_powf(10, x))                                                               \
    UNARY(F, rsqrt, 1 / __builtin_sqrt(float(x)))                                                        \
    UNARY(F, sinpi, host::sinpi(float(x)))                                                               \
    UNARY(F, cospi, host::sinpi(__builtin_fmod(float(x), 2) + 0.5))                                      \
    UNARY(F, tanpi, host::sinpi(float(x)) / host::sinpi(__builtin_fmod(float(x), 2) + 0.5))              \
    UNARY(F, fract, x != x ? x : __builtin_fminf(x - __builtin_floorf(x), 1 - numeric_limits<T>::epsilon() / 2)) \
    UNARY(F, saturate, __builtin_fminf(__builtin_fmaxf(x, 0), 1))                                        \
    UNARY(F, sign, x > 0 ? 1 : x < 0 ? -1 : x == 0 ? float(x) : 0)                                       \
    BINARY(F, atan2, __builtin_atan2f(x, y))                                                             \
    BINARY(F, copysign, __builtin_copysignf(x, y))                                                       \
    BINARY(F, divide, x / y)                                                                             \
    BINARY(F, fdim, __builtin_fdimf(x, y))                                                               \
    BINARY(F, fmax, host::larger(x, y))                                                                  \
    BINARY(F, fmin, host::smaller(x, y))                                                                 \
    BINARY(F, max, host::larger(x, y))                                                                   \
    BINARY(F, min, host::smaller(x, y))                                                                  \
    BINARY(F, fmod, __builtin_fmodf(x, y))                                                               \
    BINARY(F, nextafter, host::next_after(x, y))                                                         \
    BINARY(F, pow, __builtin_powf(x, y))                                                                 \
    BINARY(F, powr, x < 0 ? __builtin_nanf("") : __builtin_powf(x, y))                                   \
    BINARY(F, step, y < x ? 0 : 1)                                                                       \
    TERNARY(F, clamp, host::smaller(host::larger(x, y), z))                                              \
    TERNARY(F, fma, __builtin_fmaf(x, y, z))                                                             \
    TERNARY(F, fmax3, host::larger(host::larger(x, y), z))                                               \
    TERNARY(F, fmin3, host::smaller(host::smaller(x, y), z))                                             \
    TERNARY(F, fmedian3, host::median(x, y, z))                                                          \
    TERNARY(F, max3, host::larger(host::larger(x, y), z))                                                \
    TERNARY(F, min3, host::smaller(host::smaller(x, y), z))                                              \
    TERNARY(F, median3, host::median(x, y, z))                                                           \
    TERNARY(F, mix, x + (float(y) - x) * z)                                                              \
    TERNARY(F, smoothstep, host::smooth((float(z) - x) / (float(y) - x)))                                \
    F(ldexp, (T x, int k), (x, k), __builtin_ldexpf(x, k))

namespace metal {
namespace host {
// These ignore a NaN, as Metal's do.
template <class T> constexpr T larger(T x, T y) { return x < y || x != x ? y : x; }
template <class T> constexpr T smaller(T x, T y) { return y < x || x != x ? y : x; }
template <class T> constexpr T median(T x, T y, T z) { return larger(smaller(x, y), smaller(larger(x, y), z)); }

inline double sinpi(double x) {
    double whole = __builtin_rint(x), value = __builtin_sin((x - whole) * 3.14159265358979323846);
    return __builtin_fmod(whole, 2) == 0 ? value : -value;
}

inline float smooth(float t) { return t = smaller(larger(t, 0.0f), 1.0f), t * t * (3 - 2 * t); }

template <class T>
T next_after(T x, T y) {
    using Bits = conditional_t<sizeof(T) == 2, ushort, uint>;
    if (x != x || y != y) return x + y;
    if (x == y) return y;
    if (x == 0) return y > 0 ? numeric_limits<T>::denorm_min() : -numeric_limits<T>::denorm_min();
    return as_type<T>(Bits(as_type<Bits>(x) + ((x < y) == (x > 0) ? 1 : -1)));
}

// Both sets of overloads are written once, each where T has its meaning.
#define DEFINE(name, parameters, arguments, ...) \
    inline T name parameters { return T(float(__VA_ARGS__)); }
namespace of_float { using T = float; FUNCTIONS(DEFINE) }
namespace of_half { using T = half; FUNCTIONS(DEFINE) }
#undef DEFINE
}  // namespace host

#define IMPORT(name, ...) using host::of_float::name, host::of_half::name;
FUNCTIONS(IMPORT)
#undef IMPORT

#define OF_FLOATS(T)                                                                  \
    inline T frexp(T x, int& exponent) { return __builtin_frexpf(x, &exponent); }     \
    inline T modf(T x, T& whole) { return whole = trunc(x), copysign(__builtin_isinf(float(x)) ? T(0) : x - whole, x); } \
    inline T sincos(T x, T& cosine) { return cosine = cos(x), sin(x); }               \
    inline int ilogb(T x) { return __builtin_ilogbf(x); }                             \
    constexpr bool isnan(T x) { return x != x; }                                      \
    constexpr bool isinf(T x) { return __builtin_isinf(float(x)); }                   \
    constexpr bool isfinite(T x) { return __builtin_isfinite(float(x)); }             \
    inline bool isnormal(T x) { return isfinite(x) && abs(x) >= numeric_limits<T>::min(); } \
    inline bool signbit(T x) { return __builtin_signbit(float(x)); }                  \
    constexpr bool isordered(T x, T y) { return x == x && y == y; }                   \
    constexpr bool isunordered(T x, T y) { return x != x || y != y; }
OF_FLOATS(float) OF_FLOATS(half)
#undef OF_FLOATS

#define WITH_OUTPUT(name)                                            \
    template <class T, class U, int N>                               \
    vec<T, N> name(vec<T, N> x, vec<U, N>& output) {                 \
        for (int i = 0; i < N; i++) x[i] = name(x[i], output[i]);    \
        return x;                                                    \
    }
WITH_OUTPUT(frexp) WITH_OUTPUT(modf) WITH_OUTPUT(sincos)
#undef WITH_OUTPUT

#define SELECT(T) constexpr T select(T if_false, T if_true, bool condition) { return condition ? if_true : if_false; }
SELECT(bool) SELECT(char) SELECT(int8_t) SELECT(uchar) SELECT(short) SELECT(ushort) SELECT(int) SELECT(uint)
SELECT(long) SELECT(ulong) SELECT(half) SELECT(bfloat) SELECT(float)
#undef SELECT
template <class A, class B, class C, class V = host::VectorOf<A, B>>
constexpr V select(A if_false, B if_true, C condition) {
    V result(if_false), other(if_true);
    for (int i = 0; i < host::length_of<V>; i++)
        if (host::element<bool>(condition, i)) result[i] = other[i];
    return result;
}

constexpr bool all(bool x) { return x; }
constexpr bool any(bool x) { return x; }
template <int N>
constexpr bool any(vec<bool, N> x) {
    for (int i = 1; i < N; i++) x[0] |= x[i];
    return x[0];
}
template <int N> constexpr bool all(vec<bool, N> x) { return !any(!x); }

template <class A, class B, class V = host::VectorOf<A, B>>
constexpr make_scalar_t<V> dot(A a, B b) {
    auto x = vec<float, host::length_of<V>>(V(a)), y = vec<float, host::length_of<V>>(V(b));
    float sum = x[0] * y[0];
    for (int i = 1; i < host::length_of<V>; i++) sum += x[i] * y[i];
    return make_scalar_t<V>(sum);
}
template <class A, class V = host::VectorOf<A>> auto length_squared(A a) { return dot(a, a); }
template <class A, class V = host::VectorOf<A>> auto length(A a) { return sqrt(dot(a, a)); }
template <class A, class V = host::VectorOf<A>> V normalize(A a) { return a / length(a); }
template <class A, class B, class V = host::VectorOf<A, B>> auto distance(A a, B b) { return length(a - b); }
template <class A, class B, class V = host::VectorOf<A, B>> auto distance_squared(A a, B b) { return length_squared(a - b); }
template <class V> V faceforward(V normal, V incident, V other) { return dot(other, incident) < 0 ? normal : -normal; }
template <class V> V reflect(V incident, V normal) { return incident - 2 * dot(normal, incident) * normal; }
template <class V>
V refract(V incident, V normal, make_scalar_t<V> eta) {
    auto along = dot(normal, incident), k = 1 - eta * eta * (1 - along * along);
    return k < 0 ? V(0) : eta * incident - (eta * along + sqrt(k)) * normal;
}
template <class T>
vec<T, 3> cross(vec<T, 3> a, vec<T, 3> b) { return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x}; }

#define ON_VECTORS(name, ...) LAYERDIFF_ON_VECTORS(name)
FUNCTIONS(ON_VECTORS)
ON_VECTORS(ilogb) ON_VECTORS(isnan) ON_VECTORS(isinf) ON_VECTORS(isfinite) ON_VECTORS(isnormal) ON_VECTORS(signbit)
ON_VECTORS(isordered) ON_VECTORS(isunordered)
#undef ON_VECTORS

#define IMPORT(name, ...) using metal::name;
#define ALL_OF_THEM                                                                                         \
    FUNCTIONS(IMPORT) IMPORT(frexp) IMPORT(modf) IMPORT(sincos) IMPORT(ilogb) IMPORT(length) IMPORT(length_squared) \
    IMPORT(normalize) IMPORT(distance) IMPORT(distance_squared)
namespace fast { ALL_OF_THEM }
namespace precise { ALL_OF_THEM }
#undef ALL_OF_THEM
#undef IMPORT
}  // namespace metal

// The compiler's own names for these functions, on which MLX builds its overloads for bfloat. The last argument is a mode.
#define BUILTIN(name, parameters, arguments, ...)                           \
    template <class T> T __metal_##name(UNPACK parameters, int = 0) { return metal::name arguments; }
#define UNPACK(...) __VA_ARGS__
FUNCTIONS(BUILTIN)
inline float __metal_frexp(float x, int* exponent) { return metal::frexp(x, *exponent); }
#undef BUILTIN
#undef UNPACK
#undef FUNCTIONS
#undef OF_LIBM
#undef UNARY
#undef BINARY
#undef TERNARY
