// `bfloat`, and the limits of every scalar type.

namespace metal {
namespace host {

// It converts as in Metal: by itself from an integer and to a float, and otherwise with a cast.
struct bfloat {
    ushort bits;

    bfloat() = default;
    template <class T, enable_if_t<is_integral_v<T>, int> = 0>
    constexpr bfloat(T value) : bits(rounded(float(value))) {}
    template <class T, enable_if_t<!is_integral_v<T> && !is_same_v<T, bfloat>, long> = 0, enable_if_t<is_convertible_v<T, float>, int> = 0>
    constexpr explicit bfloat(T value) : bits(rounded(value)) {}
    template <class T, enable_if_t<is_any<T, float, half>, int> = 0>
    constexpr bfloat& operator=(T value) { return bits = rounded(value), *this; }

    template <class T, enable_if_t<is_same_v<T, float>, int> = 0>
    constexpr operator T() const { return as_type<float>(uint(bits) << 16); }
    template <class T, enable_if_t<is_integral_v<T> || is_same_v<T, half>, long> = 0>
    constexpr explicit operator T() const { return T(float(*this)); }

    constexpr bfloat operator-() const { return as_type<bfloat>(ushort(bits ^ 0x8000)); }
    constexpr bfloat operator+() const { return *this; }

    // To the nearest, and from halfway to even. A NaN stays one.
    static constexpr ushort rounded(float value) {
        uint all = as_type<uint>(value);
        return value != value ? all >> 16 | 0x40 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    }
};

template <class T> constexpr bool is_number = is_arithmetic_v<T> || is_enum_v<T>;

// The type of an operation that has a bfloat on either side.
template <class A, class B>
using WithBfloat = enable_if_t<is_number<A> && is_number<B> && (is_any<A, bfloat> || is_any<B, bfloat>),
                               conditional_t<is_any<A, float, half> || is_any<B, float, half>, float, bfloat>>;

#define COMPARISON(op)                                      \
    template <class A, class B, class R = WithBfloat<A, B>> \
    constexpr bool operator op(A a, B b) { return float(R(a)) op float(R(b)); }
#define ARITHMETIC(op)                                                         \
    template <class A, class B, class R = WithBfloat<A, B>>                    \
    constexpr R operator op(A a, B b) { return R(float(R(a)) op float(R(b))); } \
    template <class A, class B, class = WithBfloat<A, B>>                      \
    constexpr A& operator op##=(A& a, B b) { return a = A(a op b); }
COMPARISON(==) COMPARISON(!=) COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=)
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/)
#undef COMPARISON
#undef ARITHMETIC

template <class T>
struct IntegerLimits {
    static constexpr bool is_specialized = true, is_integer = true, is_signed = is_signed_v<T>;
    static constexpr bool has_infinity = false, has_quiet_NaN = false;
    static constexpr int radix = 2, digits = is_same_v<T, bool> ? 1 : 8 * sizeof(T) - is_signed;
    static constexpr T max() { return T(~0ul >> (64 - digits)); }
    static constexpr T min() { return is_signed ? T(-max() - 1) : T(0); }
    static constexpr T lowest() { return min(); }
    static constexpr T epsilon() { return 0; }
    static constexpr T infinity() { return 0; }
    static constexpr T quiet_NaN() { return 0; }
};

template <class T, class Bits, int Digits>
struct FloatLimits {
    static constexpr bool is_specialized = true, is_integer = false, is_signed = true;
    static constexpr bool has_infinity = true, has_quiet_NaN = true;
    static constexpr int radix = 2, digits = Digits;
    static constexpr int max_exponent = 1 << (8 * sizeof(T) - Digits - 1), min_exponent = 3 - max_exponent;
    static constexpr T of(int exponent, int fraction) { return as_type<T>(Bits((exponent << (Digits - 1)) + fraction)); }
    static constexpr T max() { return of(2 * max_exponent - 1, -1); }
    static constexpr T min() { return of(1, 0); }
    static constexpr T lowest() { return -max(); }
    static constexpr T denorm_min() { return of(0, 1); }
    static constexpr T epsilon() { return of(max_exponent - Digits, 0); }
    static constexpr T infinity() { return of(2 * max_exponent - 1, 0); }
    static constexpr T quiet_NaN() { return of(2 * max_exponent - 1, 1 << (Digits - 2)); }
};

template <class T>
struct NoLimits {
    static constexpr bool is_specialized = false, is_integer = false, is_signed = false;
    static constexpr bool has_infinity = false, has_quiet_NaN = false;
    static constexpr T max() { return T(); }
    static constexpr T min() { return T(); }
    static constexpr T lowest() { return T(); }
    static constexpr T infinity() { return T(); }
    static constexpr T quiet_NaN() { return T(); }
};
}  // namespace host

using host::bfloat;

template <class T> struct numeric_limits : conditional_t<is_integral_v<T>, host::IntegerLimits<T>, host::NoLimits<T>> {};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
template <> struct numeric_limits<float> : host::FloatLimits<float, uint, 24> {};
template <> struct numeric_limits<half> : host::FloatLimits<half, ushort, 11> {};
template <> struct numeric_limits<bfloat> : host::FloatLimits<bfloat, ushort, 8> {};
}  // namespace metal

using metal::bfloat;
