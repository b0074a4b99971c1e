// The part of CUDA C that plain kernels use, for a C++ compiler. With no system headers, it compiles quickly.
#pragma once
#include "layerdiff/runtime.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define blockIdx (layerdiff::this_group().position)
#define threadIdx (layerdiff::this_thread().position)
#define gridDim (layerdiff::this_group().groups)
#define blockDim (layerdiff::this_group().threads)

inline void __syncthreads(unsigned line = __builtin_LINE()) { layerdiff::barrier(line); }

template <class A, class B>
inline auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B>
inline auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// CUDA's fast forms, with the accuracy of the plain ones.
#define __expf __builtin_expf
#define __logf __builtin_logf
inline float __fdividef(float a, float b) { return a / b; }

#define copysignf __builtin_copysignf
#define cosf __builtin_cosf
#define erfcf __builtin_erfcf
#define erff __builtin_erff
#define exp2f __builtin_exp2f
#define expf __builtin_expf
#define expm1f __builtin_expm1f
#define fabsf __builtin_fabsf
#define floorf __builtin_floorf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define log1pf __builtin_log1pf
#define logf __builtin_logf
#define powf __builtin_powf
#define rintf __builtin_rintf
#define sinf __builtin_sinf
#define sqrtf __builtin_sqrtf
#define tanhf __builtin_tanhf
