// Tells `reflect.h` which numbers CUDA's own types hold.
#pragma once
#include "layerdiff/reflect.h"

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;

namespace layerdiff {

#define LAYERDIFF_NUMBERS(T, scalar, count) \
    template <>                             \
    struct Numbers<T> : NumbersOf<scalar, count> {};
LAYERDIFF_NUMBERS(__half, Scalar::F16, 1)
LAYERDIFF_NUMBERS(__half2, Scalar::F16, 2)
LAYERDIFF_NUMBERS(__nv_bfloat16, Scalar::BF16, 1)
LAYERDIFF_NUMBERS(__nv_bfloat162, Scalar::BF16, 2)
LAYERDIFF_NUMBERS(dim3, Scalar::U32, 3)

#define LAYERDIFF_VECTOR_NUMBERS(name)                                    \
    LAYERDIFF_NUMBERS(name##2, Numbers<decltype(name##2 ::x)>::scalar, 2) \
    LAYERDIFF_NUMBERS(name##3, Numbers<decltype(name##2 ::x)>::scalar, 3) \
    LAYERDIFF_NUMBERS(name##4, Numbers<decltype(name##2 ::x)>::scalar, 4)
LAYERDIFF_VECTOR_NUMBERS(char)
LAYERDIFF_VECTOR_NUMBERS(uchar)
LAYERDIFF_VECTOR_NUMBERS(short)
LAYERDIFF_VECTOR_NUMBERS(ushort)
LAYERDIFF_VECTOR_NUMBERS(int)
LAYERDIFF_VECTOR_NUMBERS(uint)
LAYERDIFF_VECTOR_NUMBERS(longlong)
LAYERDIFF_VECTOR_NUMBERS(ulonglong)
LAYERDIFF_VECTOR_NUMBERS(float)
LAYERDIFF_VECTOR_NUMBERS(double)

}  // namespace layerdiff
