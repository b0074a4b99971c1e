// The functions of `float` and `double` that CUDA adds to <math.h>.
#pragma once

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_PI_F 3.14159265358979323846f
#define CUDART_PI 3.14159265358979323846

inline double min(double a, double b) { return fmin(a, b); }
inline double min(float a, double b) { return fmin(a, b); }
inline double min(double a, float b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline double max(float a, double b) { return fmax(a, b); }
inline double max(double a, float b) { return fmax(a, b); }

inline double rsqrt(double x) { return 1.0 / sqrt(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double normcdf(double x) { return 0.5 * erfc(-x * M_SQRT1_2); }
inline float normcdff(float x) { return normcdf(x); }
inline float sinpif(float x) { return sin(CUDART_PI * remainder(x, 2.0)); }
inline float cospif(float x) { return cos(CUDART_PI * remainder(x, 2.0)); }
inline float fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0.0f), 1.0f); }

namespace layerdiff {
inline void sine_and_cosine(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline float power_of_ten(float x) { return pow(10.0, x); }
}  // namespace layerdiff

// CUDA's fast forms have the accuracy of the plain ones here. They are macros, as a C library may use their names.
#define __cosf ::cosf
#define __expf ::expf
#define __exp10f ::layerdiff::power_of_ten
#define __fdividef ::fdividef
#define __log10f ::log10f
#define __log2f ::log2f
#define __logf ::logf
#define __powf ::powf
#define __sincosf ::layerdiff::sine_and_cosine
#define __sinf ::sinf
#define __tanf ::tanf
#define __tanhf ::tanhf
#ifndef __GLIBC__
#define sincosf ::layerdiff::sine_and_cosine
#define exp10f ::layerdiff::power_of_ten
#endif

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrt(double(x)); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

namespace layerdiff {

// A GPU's conversion of a whole number to an integer, which saturates and takes NaN to 0.
template <class T>
inline T saturated(double whole) {
    using Limits = std::numeric_limits<T>;
    if (whole != whole) return 0;
    return whole <= double(Limits::min()) ? Limits::min() : whole >= double(Limits::max()) ? Limits::max() : T(whole);
}

// A binary format that is narrower than `float`. Its largest exponent is for infinity and NaN if `IS_IEEE`, and otherwise
// only the pattern of all ones is NaN.
template <unsigned EXPONENT_BITS, unsigned FRACTION_BITS, bool IS_IEEE = true>
struct Format {
    static constexpr unsigned SIGN = 1u << (EXPONENT_BITS + FRACTION_BITS), NOT_A_NUMBER = SIGN - 1;
    static constexpr unsigned OVERFLOWED = IS_IEEE ? SIGN - (1u << FRACTION_BITS) : NOT_A_NUMBER;
    static constexpr int BIAS = (1 << (EXPONENT_BITS - 1)) - 1;

    static constexpr float decode(unsigned bits) {
        if (EXPONENT_BITS == 8) return __builtin_bit_cast(float, bits << (23 - FRACTION_BITS));
        const unsigned magnitude = bits & ~SIGN;
        unsigned wide = (magnitude << (23 - FRACTION_BITS)) + (unsigned(127 - BIAS) << 23);
        if (magnitude >= OVERFLOWED) wide = IS_IEEE && magnitude == OVERFLOWED ? 0x7F800000 : 0x7FFFFFFF;
        if (magnitude < 1u << FRACTION_BITS) {
            const float step = __builtin_bit_cast(float, unsigned(128 - BIAS - FRACTION_BITS) << 23);
            wide = __builtin_bit_cast(unsigned, magnitude * step);
        }
        return __builtin_bit_cast(float, wide | (bits & SIGN ? 0x80000000 : 0));
    }

    // Rounds once, to the nearest and ties to even.
    static constexpr unsigned encode(double value, bool saturates = false) {
        if (value != value) return NOT_A_NUMBER;
        const uint64_t bits = __builtin_bit_cast(uint64_t, value), one = 1;
        const unsigned sign = bits >> 63 ? SIGN : 0;
        const int exponent = int(bits >> 52 & 0x7FF) - 1023 + BIAS;
        const int dropped = 52 - FRACTION_BITS + (exponent < 1 ? 1 - exponent : 0);
        if (dropped > 53) return sign;
        const uint64_t digits = (bits & ((one << 52) - 1)) | one << 52;
        const uint64_t kept = (digits + (one << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
        // The leading one of a normal number adds 1 to the exponent.
        const uint64_t magnitude = kept + (exponent < 1 ? 0 : uint64_t(exponent - 1) << FRACTION_BITS);
        return sign | (magnitude < OVERFLOWED ? magnitude : OVERFLOWED - saturates);
    }

    // Rounds down if `direction` is negative, and otherwise up.
    static constexpr unsigned encode_towards(float value, float direction) {
        const unsigned nearest = encode(value);
        const bool has_overshot = direction < 0 ? decode(nearest) > value : decode(nearest) < value;
        return !has_overshot ? nearest : (direction < 0) == (value < 0) ? nearest + 1 : nearest - 1;
    }
};

// `a * b + c`, where the product is exact. An inexact sum gets an odd last digit, so that rounding it again to a narrow
// format gives what one rounding would.
inline double fused(double a, double b, double c) {
    const double product = a * b, sum = product + c, part = sum - product;
    const double error = (product - (sum - part)) + (c - part);
    if (!(fabs(error) > 0) || __double_as_longlong(sum) & 1) return sum;
    return nextafter(sum, error * CUDART_INF);
}

}  // namespace layerdiff

// Defines `prefix_rn`, `prefix_rz`, `prefix_rd` and `prefix_ru`, which round a `From` to a `To`.
#define LAYERDIFF_TO_INTEGER(prefix, From, To)                                            \
    inline To prefix##_rn(From x) { return layerdiff::saturated<To>(rint(double(x))); }   \
    inline To prefix##_rz(From x) { return layerdiff::saturated<To>(trunc(double(x))); }  \
    inline To prefix##_rd(From x) { return layerdiff::saturated<To>(floor(double(x))); }  \
    inline To prefix##_ru(From x) { return layerdiff::saturated<To>(ceil(double(x))); }
LAYERDIFF_TO_INTEGER(__float2int, float, int)
LAYERDIFF_TO_INTEGER(__float2uint, float, unsigned)
LAYERDIFF_TO_INTEGER(__float2ll, float, long long)
LAYERDIFF_TO_INTEGER(__float2ull, float, unsigned long long)
LAYERDIFF_TO_INTEGER(__double2int, double, int)
LAYERDIFF_TO_INTEGER(__double2ll, double, long long)

inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __ll2float_rn(long long x) { return x; }
inline float __double2float_rn(double x) { return x; }
