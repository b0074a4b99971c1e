// What `#include <metal_stdlib>` gives the preprocessor. The types and functions are in the other headers, which are put
// before the source once it is translated.
#pragma once

#define __METAL__ 1
#define __METAL_MACOS__ 1
#ifndef __METAL_VERSION__
#define __METAL_VERSION__ 310
#endif
#define __HAVE_BFLOAT__ 1
#define __HAVE_SIMDGROUP_MATRIX__ 1
#define __METAL_FAST_MATH__ 0
#define __METAL_PRECISE_MATH__ 0
#define __METAL_MAYBE_FAST_MATH__ 0

#define METAL_FUNC inline
#define METAL_INTERNAL inline
#define METAL_ALWAYS_INLINE
#define NULL nullptr
// As in a release build, which is how kernels are shipped.
#define assert(...) ((void)0)
#define offsetof(type, member) __builtin_offsetof(type, member)

#define CHAR_BIT 8
#define CHAR_MAX 127
#define CHAR_MIN (-128)
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define INT8_MAX SCHAR_MAX
#define INT8_MIN SCHAR_MIN
#define UINT8_MAX UCHAR_MAX
#define INT16_MAX SHRT_MAX
#define INT16_MIN SHRT_MIN
#define UINT16_MAX USHRT_MAX
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LONG_MAX
#define INT64_MIN LONG_MIN
#define UINT64_MAX ULONG_MAX
#define SIZE_MAX ULONG_MAX

#define INFINITY __builtin_inff()
#define HUGE_VALF INFINITY
#define NAN __builtin_nanf("")
#define MAXFLOAT FLT_MAX
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define FLT_MANT_DIG 24
#define FLT_MAX_EXP 128
#define FLT_MIN_EXP (-125)
#define HUGE_VALH ((half)INFINITY)
#define MAXHALF HALF_MAX
#define HALF_MAX 65504.0h
#define HALF_MIN 0x1p-14h
#define HALF_EPSILON 0x1p-10h
#define HALF_MANT_DIG 11
#define HALF_MAX_EXP 16
#define HALF_MIN_EXP (-13)
#define HUGE_VALBF ((bfloat)INFINITY)
#define MAXBFLOAT BFLT_MAX
#define BFLT_MAX 0x1.fep127bf
#define BFLT_MIN 0x1p-126bf
#define BFLT_EPSILON 0x1p-7bf

#define M_E_F 2.718281828459f
#define M_LOG2E_F 1.442695040889f
#define M_LOG10E_F 0.434294481903f
#define M_LN2_F 0.693147180560f
#define M_LN10_F 2.302585092994f
#define M_PI_F 3.141592653590f
#define M_PI_2_F 1.570796326795f
#define M_PI_4_F 0.785398163397f
#define M_1_PI_F 0.318309886184f
#define M_2_PI_F 0.636619772368f
#define M_2_SQRTPI_F 1.128379167096f
#define M_SQRT2_F 1.414213562373f
#define M_SQRT1_2_F 0.707106781187f
#define M_E_H ((half)M_E_F)
#define M_LOG2E_H ((half)M_LOG2E_F)
#define M_LOG10E_H ((half)M_LOG10E_F)
#define M_LN2_H ((half)M_LN2_F)
#define M_LN10_H ((half)M_LN10_F)
#define M_PI_H ((half)M_PI_F)
#define M_PI_2_H ((half)M_PI_2_F)
#define M_PI_4_H ((half)M_PI_4_F)
#define M_1_PI_H ((half)M_1_PI_F)
#define M_2_PI_H ((half)M_2_PI_F)
#define M_2_SQRTPI_H ((half)M_2_SQRTPI_F)
#define M_SQRT2_H ((half)M_SQRT2_F)
#define M_SQRT1_2_H ((half)M_SQRT1_2_F)
