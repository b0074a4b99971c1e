// Sums and maxima over a block, in a fixed order.

template <bool LARGEST>
__device__ inline float combine(float a, float b) {
    return LARGEST ? fmaxf(a, b) : a + b;
}

template <bool LARGEST>
__device__ inline float reduce(float value) {
    __shared__ float of_threads[THREADS], of_eights[8];
    of_threads[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < 8) {
        for (unsigned other = threadIdx.x + 8; other < THREADS; other += 8) {
            value = combine<LARGEST>(value, of_threads[other]);
        }
        of_eights[threadIdx.x] = value;
    }
    __syncthreads();
    float whole = of_eights[0];
    for (unsigned other = 1; other < 8; other++) whole = combine<LARGEST>(whole, of_eights[other]);
    return whole;
}

__device__ inline float block_sum(float value) { return reduce<false>(value); }

__device__ inline float block_max(float value) { return reduce<true>(value); }
