// The part of CUDA that our own kernels use, and that the rest builds on. With no system headers, it compiles quickly.
#pragma once
#include "layerdiff/runtime.h"

// Only what the entry point reaches is compiled. GCC is told so by `-fwhole-program`.
#if defined(__clang__)
#define __global__ __attribute__((internal_linkage))
#define __device__ __attribute__((internal_linkage))
#else
#define __global__
#define __device__
#endif
#define __forceinline__ inline
#define __launch_bounds__(...)

using uint3 = layerdiff::Index;

// These are no macros, since host code often has variables of the same names.
static constexpr const uint3& threadIdx = layerdiff::state.position;
static constexpr const uint3& blockIdx = layerdiff::state.group.position;
static constexpr const uint3& blockDim = layerdiff::state.group.threads;
static constexpr const uint3& gridDim = layerdiff::state.group.groups;
constexpr int warpSize = layerdiff::LANES;

inline void __syncthreads(unsigned line = __builtin_LINE()) { layerdiff::barrier(line); }

#define LAYERDIFF_MIN_MAX(T, A, B) \
    inline T min(A a, B b) { return a < b ? a : b; } \
    inline T max(A a, B b) { return a > b ? a : b; }
#define LAYERDIFF_MIN_MAX_OF_WIDTH(T)                    \
    LAYERDIFF_MIN_MAX(T, T, T)                           \
    LAYERDIFF_MIN_MAX(unsigned T, unsigned T, T)         \
    LAYERDIFF_MIN_MAX(unsigned T, T, unsigned T)         \
    LAYERDIFF_MIN_MAX(unsigned T, unsigned T, unsigned T)
LAYERDIFF_MIN_MAX_OF_WIDTH(int)
LAYERDIFF_MIN_MAX_OF_WIDTH(long)
LAYERDIFF_MIN_MAX_OF_WIDTH(long long)
inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }

inline float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
