// CUDA's integer intrinsics, and those that treat a word as four bytes or two halves.
#pragma once

inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128_t(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }

inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (unsigned bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> (shift & 31);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

namespace layerdiff {

template <class Part>
constexpr int part_of(unsigned word, unsigned index) { return Part(word >> 8 * sizeof(Part) * index); }

template <class Part, class Function>
inline unsigned each_part(unsigned a, unsigned b, Function function) {
    unsigned result = 0;
    for (unsigned i = 0; i < 4 / sizeof(Part); i++) {
        const auto part = std::make_unsigned_t<Part>(function(part_of<Part>(a, i), part_of<Part>(b, i)));
        result |= unsigned(part) << 8 * sizeof(Part) * i;
    }
    return result;
}

template <class Part>
inline int clamped(int x) { return min(max(x, int(std::numeric_limits<Part>::min())), int(std::numeric_limits<Part>::max())); }

// The dot product of all parts of `a` with as many bytes of `b`, from `first`.
template <class Part, class Byte>
inline int dot(unsigned a, unsigned b, unsigned first = 0) {
    int sum = 0;
    for (unsigned i = 0; i < 4 / sizeof(Part); i++) sum += part_of<Part>(a, i) * part_of<Byte>(b, first + i);
    return sum;
}

}  // namespace layerdiff

#define LAYERDIFF_DOTS(T, Bytes, Byte, Short)                                                                   \
    inline T __dp4a(T a, T b, T c) { return c + layerdiff::dot<Byte, Byte>(a, b); }                             \
    inline T __dp4a(Bytes a, Bytes b, T c) { return __dp4a(__builtin_bit_cast(T, a), __builtin_bit_cast(T, b), c); } \
    inline T __dp2a_lo(T a, T b, T c) { return c + layerdiff::dot<Short, Byte>(a, b); }                         \
    inline T __dp2a_hi(T a, T b, T c) { return c + layerdiff::dot<Short, Byte>(a, b, 2); }
LAYERDIFF_DOTS(int, char4, int8_t, int16_t)
LAYERDIFF_DOTS(unsigned, uchar4, uint8_t, uint16_t)

#define LAYERDIFF_PARTWISE_OF(name, T, result)                                  \
    inline unsigned name(unsigned left, unsigned right) {                       \
        using Part = T;                                                         \
        return layerdiff::each_part<Part>(left, right, [](int a, int b) { return result; }); \
    }
// Defines `name4` on bytes and `name2` on halves. `sign` is `int` or `uint`.
#define LAYERDIFF_PARTWISE(name, sign, result)          \
    LAYERDIFF_PARTWISE_OF(name##4, sign##8_t, result)   \
    LAYERDIFF_PARTWISE_OF(name##2, sign##16_t, result)
#define LAYERDIFF_PARTWISE_BOTH(name, result)   \
    LAYERDIFF_PARTWISE(name##s, int, result)    \
    LAYERDIFF_PARTWISE(name##u, uint, result)
LAYERDIFF_PARTWISE(__vadd, uint, a + b)
LAYERDIFF_PARTWISE(__vsub, uint, a - b)
LAYERDIFF_PARTWISE(__vaddss, int, layerdiff::clamped<Part>(a + b))
LAYERDIFF_PARTWISE(__vsubss, int, layerdiff::clamped<Part>(a - b))
LAYERDIFF_PARTWISE(__vaddus, uint, layerdiff::clamped<Part>(a + b))
LAYERDIFF_PARTWISE(__vsubus, uint, layerdiff::clamped<Part>(a - b))
LAYERDIFF_PARTWISE_BOTH(__vmax, max(a, b))
LAYERDIFF_PARTWISE_BOTH(__vmin, min(a, b))
LAYERDIFF_PARTWISE_BOTH(__vabsdiff, abs(a - b))
// `__vcmp` sets every bit of a part where the comparison holds, and `__vset` only the lowest.
LAYERDIFF_PARTWISE(__vcmpeq, uint, -(a == b))
LAYERDIFF_PARTWISE(__vcmpne, uint, -(a != b))
LAYERDIFF_PARTWISE(__vseteq, uint, a == b)
LAYERDIFF_PARTWISE(__vsetne, uint, a != b)
LAYERDIFF_PARTWISE_BOTH(__vcmpge, -(a >= b))
LAYERDIFF_PARTWISE_BOTH(__vcmpgt, -(a > b))
LAYERDIFF_PARTWISE_BOTH(__vcmple, -(a <= b))
LAYERDIFF_PARTWISE_BOTH(__vcmplt, -(a < b))

inline unsigned __vneg4(unsigned x) { return __vsub4(0, x); }
inline unsigned __vneg2(unsigned x) { return __vsub2(0, x); }
inline unsigned __vabs4(unsigned x) { return __vabsdiffs4(x, 0); }
inline unsigned __vabs2(unsigned x) { return __vabsdiffs2(x, 0); }
