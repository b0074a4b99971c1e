// The instructions of sm_80 and later that the kernels for tensor cores need. The host's `own_ptx.h` has a version of each.

#ifdef __CUDA_ARCH__
// Rounds two values to 16 bits, to the nearest and ties to even. The first takes the low half.
template <bool AS_BF16>
__device__ inline unsigned narrow_pair(float low, float high) {
    unsigned pair;
    if constexpr (AS_BF16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

#define MMA(type)                                                                   \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "     \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// C += A · B, which all lanes of a warp must call together. A is 16 by 16, and B and C are 16 by 8. Lane 4g + q holds:
//
//     a[i]    Columns 2q and 2q + 1 of A, from column 8 · (i / 2) on, in row g + 8 · (i % 2).
//     b[i]    Rows 2q and 2q + 1 of B, from row 8i on, in column g.
//     c[i]    Column 2q + i % 2 of C, in row g + 8 · (i / 2).
template <bool AS_BF16>
__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    if constexpr (AS_BF16) {
        MMA("bf16");
    } else {
        MMA("f16");
    }
}

// Starts to copy 16 aligned bytes from global to shared memory.
__device__ inline void start_copy(void* to, const void* from) {
    const unsigned shared = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(__cvta_generic_to_global(from)) : "memory");
}

// Makes a batch of the copies that this thread has started since the last batch, even if there are none.
__device__ inline void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the latest LEFT.
template <unsigned LEFT>
__device__ inline void wait_for_batches() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}
#endif

// `narrow_pair`, to the type of the launch's results.
__device__ inline unsigned rounded_pair(const Parameters& p, float low, float high) {
    return p.rounding == BF16 ? narrow_pair<true>(low, high) : narrow_pair<false>(low, high);
}
