// Metal's integer functions. They come before math.h, which lets `abs`, `min` and the like take vectors.

namespace metal {

#define OF_INTEGERS(T)                                                                      \
    constexpr T abs(T x) { return x < 0 ? T(-x) : x; }                                      \
    constexpr T max(T x, T y) { return x < y ? y : x; }                                     \
    constexpr T min(T x, T y) { return y < x ? y : x; }                                     \
    constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }                \
    constexpr T max3(T x, T y, T z) { return max(max(x, y), z); }                           \
    constexpr T min3(T x, T y, T z) { return min(min(x, y), z); }                           \
    constexpr T median3(T x, T y, T z) { return max(min(x, y), min(max(x, y), z)); }        \
    constexpr make_unsigned_t<T> absdiff(T x, T y) { return max(x, y) - min(x, y); }        \
    constexpr T addsat(T x, T y) { return host::saturated<T>(__int128(x) + y); }            \
    constexpr T subsat(T x, T y) { return host::saturated<T>(__int128(x) - y); }            \
    constexpr T madsat(T x, T y, T z) { return host::saturated<T>(host::Wide<T>(x) * y + z); } \
    constexpr T hadd(T x, T y) { return (__int128(x) + y) >> 1; }                           \
    constexpr T rhadd(T x, T y) { return (__int128(x) + y + 1) >> 1; }                      \
    constexpr T mulhi(T x, T y) { return host::Wide<T>(x) * y >> 8 * sizeof(T); }           \
    constexpr T madhi(T x, T y, T z) { return mulhi(x, y) + z; }                            \
    constexpr T mul24(T x, T y) { return x * y; }                                           \
    constexpr T mad24(T x, T y, T z) { return x * y + z; }                                  \
    constexpr T popcount(T x) { return __builtin_popcountl(host::bits(x)); }                \
    constexpr T clz(T x) { return 8 * sizeof(T) - (x ? 64 - __builtin_clzl(host::bits(x)) : 0); } \
    constexpr T ctz(T x) { return x ? __builtin_ctzl(x) : 8 * sizeof(T); }                  \
    constexpr T reverse_bits(T x) { return __builtin_bitreverse64(x) >> (64 - 8 * sizeof(T)); } \
    constexpr T rotate(T x, T by) {                                                         \
        return host::bits(x) << host::bits(by) % (8 * sizeof(T)) | host::bits(x) >> -host::bits(by) % (8 * sizeof(T)); \
    }                                                                                       \
    constexpr T extract_bits(T x, uint first, uint count) {                                 \
        return count ? T(T(host::bits(x) << (8 * sizeof(T) - first - count)) >> (8 * sizeof(T) - count)) : T(0); \
    }                                                                                       \
    constexpr T insert_bits(T x, T part, uint first, uint count) {                          \
        return count ? x ^ ((x ^ host::bits(part) << first) & ~0ul >> (64 - count) << first) : x; \
    }

namespace host {
template <class T> using Wide = conditional_t<is_signed_v<T>, __int128, unsigned __int128>;
template <class T> constexpr ulong bits(T x) { return make_unsigned_t<T>(x); }

template <class T, class W>
constexpr T saturated(W x) {
    return x < W(numeric_limits<T>::min()) ? numeric_limits<T>::min() : x > W(numeric_limits<T>::max()) ? numeric_limits<T>::max() : T(x);
}
}  // namespace host

OF_INTEGERS(char) OF_INTEGERS(int8_t) OF_INTEGERS(uchar) OF_INTEGERS(short) OF_INTEGERS(ushort)
OF_INTEGERS(int) OF_INTEGERS(uint) OF_INTEGERS(long) OF_INTEGERS(ulong)
#undef OF_INTEGERS

#define F LAYERDIFF_ON_VECTORS
F(absdiff) F(addsat) F(subsat) F(madsat) F(hadd) F(rhadd) F(mulhi) F(madhi) F(mul24) F(mad24)
F(popcount) F(clz) F(ctz) F(reverse_bits) F(rotate) F(extract_bits) F(insert_bits)
#undef F
}  // namespace metal
