// One 16-bit type and its pair. `halves.h` includes this once for each type. Every operation rounds once.

struct alignas(2) HALF_RAW {
    unsigned short x;
};

struct alignas(4) HALF2_RAW {
    unsigned short x, y;
};

struct alignas(2) HALF {
    unsigned short __x;

    HALF() = default;
    constexpr HALF(HALF_RAW raw) : __x(raw.x) {}
    template <class T, class = std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>>>
    constexpr HALF(T value) : __x(FORMAT::encode(double(value))) {}
    // The two types convert to each other only by a cast.
    template <class T, class = std::enable_if_t<sizeof(T::__x) == 2>, class = void>
    explicit constexpr HALF(T value) : HALF(float(value)) {}

    // These are for arrays in shared memory that are `volatile`.
    HALF(const HALF&) = default;
    HALF& operator=(const HALF&) = default;
    template <class = void>
    HALF(const volatile HALF& other) : __x(other.__x) {}
    template <class = void>
    void operator=(HALF other) volatile { __x = other.__x; }

    constexpr operator float() const { return FORMAT::decode(__x); }
    constexpr operator HALF_RAW() const { return {__x}; }
};

struct alignas(4) HALF2 {
    HALF x, y;

    HALF2() = default;
    constexpr HALF2(HALF x, HALF y) : x(x), y(y) {}
    constexpr HALF2(HALF2_RAW raw) : x(HALF_RAW{raw.x}), y(HALF_RAW{raw.y}) {}
    constexpr operator HALF2_RAW() const { return {x.__x, y.__x}; }
};

inline HALF NAMED(__ushort_as_, )(unsigned short bits) { return HALF_RAW{bits}; }
inline HALF NAMED(__short_as_, )(short bits) { return NAMED(__ushort_as_, )(bits); }
inline unsigned short NAMED(__, _as_ushort)(HALF x) { return x.__x; }
inline short NAMED(__, _as_short)(HALF x) { return x.__x; }

inline float NAMED(__, 2float)(HALF x) { return x; }
inline HALF NAMED(__float2, )(float x) { return x; }
inline HALF NAMED(__float2, _rn)(float x) { return x; }
inline HALF NAMED(__float2, _rz)(float x) { return NAMED(__ushort_as_, )(FORMAT::encode_towards(x, -x)); }
inline HALF NAMED(__float2, _rd)(float x) { return NAMED(__ushort_as_, )(FORMAT::encode_towards(x, -1)); }
inline HALF NAMED(__float2, _ru)(float x) { return NAMED(__ushort_as_, )(FORMAT::encode_towards(x, 1)); }
inline HALF NAMED(__double2, )(double x) { return x; }
inline HALF NAMED(__int2, _rn)(int x) { return x; }
inline HALF NAMED(__uint2, _rn)(unsigned x) { return x; }
inline HALF NAMED(__short2, _rn)(short x) { return x; }
inline HALF NAMED(__ushort2, _rn)(unsigned short x) { return x; }
inline int NAMED(__, 2int_rn)(HALF x) { return __float2int_rn(x); }
inline int NAMED(__, 2int_rz)(HALF x) { return __float2int_rz(x); }
inline int NAMED(__, 2int_rd)(HALF x) { return __float2int_rd(x); }
inline int NAMED(__, 2int_ru)(HALF x) { return __float2int_ru(x); }
inline unsigned NAMED(__, 2uint_rn)(HALF x) { return __float2uint_rn(x); }
inline unsigned NAMED(__, 2uint_rz)(HALF x) { return __float2uint_rz(x); }

inline HALF2 NAMED(make_, 2)(HALF x, HALF y) { return {x, y}; }
inline HALF2 NAMED(__halves2, 2)(HALF x, HALF y) { return {x, y}; }
inline HALF2 NAMED(__floats2, 2_rn)(float x, float y) { return {x, y}; }
inline HALF2 NAMED(__float2, 2_rn)(float x) { return {x, x}; }
inline HALF2 NAMED(__float22, 2_rn)(float2 pair) { return {pair.x, pair.y}; }
inline float2 NAMED(__, 22float2)(HALF2 pair) { return {pair.x, pair.y}; }
inline float __low2float(HALF2 pair) { return pair.x; }
inline float __high2float(HALF2 pair) { return pair.y; }
inline HALF NAMED(__low2, )(HALF2 pair) { return pair.x; }
inline HALF NAMED(__high2, )(HALF2 pair) { return pair.y; }
inline HALF2 NAMED(__low2, 2)(HALF2 pair) { return {pair.x, pair.x}; }
inline HALF2 NAMED(__high2, 2)(HALF2 pair) { return {pair.y, pair.y}; }
inline HALF2 NAMED(__lows2, 2)(HALF2 a, HALF2 b) { return {a.x, b.x}; }
inline HALF2 NAMED(__highs2, 2)(HALF2 a, HALF2 b) { return {a.y, b.y}; }
inline HALF2 __lowhigh2highlow(HALF2 pair) { return {pair.y, pair.x}; }

// Each of these defines a function of the type and one of its pair, from an expression in `float`s. Those have over
// twice the digits, so a sum, product, quotient or root that is rounded again is still correctly rounded.
#define LAYERDIFF_UNARY(name, pair_name, result) \
    inline HALF name(HALF value) { const float x = value; return result; } \
    inline HALF2 pair_name(HALF2 pair) { return {name(pair.x), name(pair.y)}; }
#define LAYERDIFF_BINARY(name, pair_name, result) \
    inline HALF name(HALF left, HALF right) { const float a = left, b = right; return result; } \
    inline HALF2 pair_name(HALF2 a, HALF2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define LAYERDIFF_ARITHMETIC(name, pair_name, sign) \
    LAYERDIFF_BINARY(name, pair_name, a sign b) \
    LAYERDIFF_BINARY(name##_rn, pair_name##_rn, a sign b) \
    LAYERDIFF_BINARY(name##_sat, pair_name##_sat, __saturatef(a sign b)) \
    LAYERDIFF_BINARY(operator sign, operator sign, a sign b) \
    inline HALF& operator sign##=(HALF& a, HALF b) { return a = a sign b; } \
    inline HALF2& operator sign##=(HALF2& a, HALF2 b) { return a = a sign b; }
#define LAYERDIFF_COMPARISON(name, sign) \
    inline bool __h##name(HALF a, HALF b) { return float(a) sign float(b) && !isunordered(float(a), float(b)); } \
    inline bool operator sign(HALF a, HALF b) { return float(a) sign float(b); } \
    inline HALF2 __h##name##2(HALF2 a, HALF2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; } \
    inline bool __hb##name##2(HALF2 a, HALF2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
    inline bool operator sign(HALF2 a, HALF2 b) { return a.x sign b.x && a.y sign b.y; } \
    inline unsigned __h##name##2_mask(HALF2 a, HALF2 b) { \
        return __h##name(a.x, b.x) * 0xFFFFu | __h##name(a.y, b.y) * 0xFFFF0000u; \
    }

LAYERDIFF_ARITHMETIC(__hadd, __hadd2, +)
LAYERDIFF_ARITHMETIC(__hsub, __hsub2, -)
LAYERDIFF_ARITHMETIC(__hmul, __hmul2, *)
LAYERDIFF_ARITHMETIC(__hdiv, __h2div, /)
LAYERDIFF_BINARY(__hmax, __hmax2, fmaxf(a, b))
LAYERDIFF_BINARY(__hmin, __hmin2, fminf(a, b))
#if __CUDA_ARCH__ >= 800
LAYERDIFF_BINARY(__hmax_nan, __hmax2_nan, isunordered(a, b) ? NAN : fmaxf(a, b))
LAYERDIFF_BINARY(__hmin_nan, __hmin2_nan, isunordered(a, b) ? NAN : fminf(a, b))
#endif
LAYERDIFF_COMPARISON(eq, ==)
LAYERDIFF_COMPARISON(ne, !=)
LAYERDIFF_COMPARISON(lt, <)
LAYERDIFF_COMPARISON(le, <=)
LAYERDIFF_COMPARISON(gt, >)
LAYERDIFF_COMPARISON(ge, >=)
LAYERDIFF_UNARY(operator+, operator+, x)
LAYERDIFF_UNARY(operator-, operator-, -x)
LAYERDIFF_UNARY(__hneg, __hneg2, -x)
LAYERDIFF_UNARY(__habs, __habs2, fabsf(x))
LAYERDIFF_UNARY(hceil, h2ceil, ceilf(x))
LAYERDIFF_UNARY(hfloor, h2floor, floorf(x))
LAYERDIFF_UNARY(hrint, h2rint, rintf(x))
LAYERDIFF_UNARY(htrunc, h2trunc, truncf(x))
LAYERDIFF_UNARY(hrcp, h2rcp, 1.0f / x)
LAYERDIFF_UNARY(hsqrt, h2sqrt, sqrtf(x))
LAYERDIFF_UNARY(hrsqrt, h2rsqrt, rsqrtf(x))
LAYERDIFF_UNARY(hexp, h2exp, expf(x))
LAYERDIFF_UNARY(hexp2, h2exp2, exp2f(x))
LAYERDIFF_UNARY(hexp10, h2exp10, __exp10f(x))
LAYERDIFF_UNARY(hlog, h2log, logf(x))
LAYERDIFF_UNARY(hlog2, h2log2, log2f(x))
LAYERDIFF_UNARY(hlog10, h2log10, log10f(x))
LAYERDIFF_UNARY(hsin, h2sin, sinf(x))
LAYERDIFF_UNARY(hcos, h2cos, cosf(x))
LAYERDIFF_UNARY(htanh, h2tanh, tanhf(x))

inline HALF __hfma(HALF a, HALF b, HALF c) { return layerdiff::fused(a, b, c); }
inline HALF2 __hfma2(HALF2 a, HALF2 b, HALF2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
inline bool __hisnan(HALF x) { return isnan(float(x)); }
inline int __hisinf(HALF x) { return isinf(float(x)) ? (float(x) < 0 ? -1 : 1) : 0; }
