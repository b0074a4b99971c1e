// The types and constants of the C library that kernels use and NVRTC lacks. It has the functions built in.
#pragma once

// These are the types that <cuda/std/cstdint> chooses under NVRTC, so a file may include both.
#define LAYERDIFF_INTEGERS(name, T)   \
    using name = signed T;            \
    using u##name = unsigned T;       \
    namespace std {                   \
    using ::name;                     \
    using ::u##name;                  \
    }
LAYERDIFF_INTEGERS(int8_t, char)
LAYERDIFF_INTEGERS(int16_t, short)
LAYERDIFF_INTEGERS(int32_t, int)
LAYERDIFF_INTEGERS(int64_t, long long)
LAYERDIFF_INTEGERS(intptr_t, long long)

#ifndef INT_MAX
#define INT_MAX 0x7FFFFFFF
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xFFFFFFFFu
#endif
#ifndef INT32_MAX
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#endif
#ifndef FLT_MAX
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#endif
#ifndef INFINITY
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FFFFFFF)
#endif

#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LN2 0.69314718055994530942
#define M_PI 3.14159265358979323846
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
