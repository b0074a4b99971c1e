// Atomics and fences. One thread runs at a time, so these are plain operations.
#pragma once

// They are no templates, so that a file's own overloads and conversions of the value work as they do in CUDA.
#define LAYERDIFF_ATOMIC_AS(name, T, result) \
    inline T name(T* address, T value) {     \
        const T old = *address;              \
        *address = result;                   \
        return old;                          \
    }
#define LAYERDIFF_ATOMIC(name, T, result)        \
    LAYERDIFF_ATOMIC_AS(name, T, result)         \
    LAYERDIFF_ATOMIC_AS(name##_block, T, result) \
    LAYERDIFF_ATOMIC_AS(name##_system, T, result)
#define LAYERDIFF_COMPARE_AND_SWAP(T)                     \
    inline T atomicCAS(T* address, T expected, T value) { \
        const T old = *address;                           \
        if (old == expected) *address = value;            \
        return old;                                       \
    }
#define LAYERDIFF_INTEGER_ATOMICS(T)                \
    LAYERDIFF_ATOMIC(atomicAdd, T, old + value)     \
    LAYERDIFF_ATOMIC(atomicSub, T, old - value)     \
    LAYERDIFF_ATOMIC(atomicExch, T, value)          \
    LAYERDIFF_ATOMIC(atomicMin, T, min(old, value)) \
    LAYERDIFF_ATOMIC(atomicMax, T, max(old, value)) \
    LAYERDIFF_ATOMIC(atomicAnd, T, old & value)     \
    LAYERDIFF_ATOMIC(atomicOr, T, old | value)      \
    LAYERDIFF_ATOMIC(atomicXor, T, old ^ value)     \
    LAYERDIFF_COMPARE_AND_SWAP(T)

LAYERDIFF_INTEGER_ATOMICS(int)
LAYERDIFF_INTEGER_ATOMICS(unsigned)
LAYERDIFF_INTEGER_ATOMICS(unsigned long long)
LAYERDIFF_ATOMIC(atomicMin, long long, min(old, value))
LAYERDIFF_ATOMIC(atomicMax, long long, max(old, value))
LAYERDIFF_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
LAYERDIFF_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
LAYERDIFF_ATOMIC(atomicExch, float, value)
LAYERDIFF_ATOMIC(atomicAdd, float, old + value)
// A file may bring its own where the architecture has none.
#if __CUDA_ARCH__ >= 600
LAYERDIFF_ATOMIC(atomicAdd, double, old + value)
LAYERDIFF_ATOMIC(atomicAdd, __half2, old + value)
#endif
#if __CUDA_ARCH__ >= 700
LAYERDIFF_ATOMIC(atomicAdd, __half, old + value)
LAYERDIFF_COMPARE_AND_SWAP(unsigned short)
#endif
#if __CUDA_ARCH__ >= 800
LAYERDIFF_ATOMIC(atomicAdd, __nv_bfloat16, old + value)
LAYERDIFF_ATOMIC(atomicAdd, __nv_bfloat162, old + value)
#endif

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) {}
