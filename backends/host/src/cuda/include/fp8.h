// The two 8-bit floats, which are stored and converted but have no arithmetic.
#pragma once

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

inline __nv_fp8_storage_t __nv_cvt_double_to_fp8(double x, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    return kind == __NV_E4M3 ? layerdiff::Format<4, 3, false>::encode(x, saturation) : layerdiff::Format<5, 2>::encode(x, saturation);
}
inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float x, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    return __nv_cvt_double_to_fp8(x, saturation, kind);
}
inline __nv_fp8_storage_t __nv_cvt_halfraw_to_fp8(__half_raw x, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    return __nv_cvt_double_to_fp8(__half(x), saturation, kind);
}
inline __nv_fp8_storage_t __nv_cvt_bfloat16raw_to_fp8(__nv_bfloat16_raw x, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    return __nv_cvt_double_to_fp8(__nv_bfloat16(x), saturation, kind);
}
inline __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    return __nv_cvt_double_to_fp8(pair.x, saturation, kind) | __nv_cvt_double_to_fp8(pair.y, saturation, kind) << 8;
}

inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t x, __nv_fp8_interpretation_t kind) {
    return __half(kind == __NV_E4M3 ? layerdiff::Format<4, 3, false>::decode(x) : layerdiff::Format<5, 2>::decode(x));
}
inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t pair, __nv_fp8_interpretation_t kind) {
    return {__nv_cvt_fp8_to_halfraw(pair, kind).x, __nv_cvt_fp8_to_halfraw(pair >> 8, kind).x};
}

#define LAYERDIFF_FP8(name, kind)                                                                       \
    struct name {                                                                                       \
        __nv_fp8_storage_t __x;                                                                         \
                                                                                                        \
        name() = default;                                                                               \
        template <class T, class = std::enable_if_t<std::is_convertible_v<T, double>>>                  \
        explicit name(T value) : __x(__nv_cvt_double_to_fp8(value, __NV_SATFINITE, kind)) {}            \
        template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>                           \
        explicit operator T() const { return T(float(__half(*this))); }                                 \
        explicit operator __half() const { return __nv_cvt_fp8_to_halfraw(__x, kind); }                 \
        explicit operator __nv_bfloat16() const { return float(*this); }                                \
    };
LAYERDIFF_FP8(__nv_fp8_e4m3, __NV_E4M3)
LAYERDIFF_FP8(__nv_fp8_e5m2, __NV_E5M2)
