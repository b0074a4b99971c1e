// A sum over a block, in a fixed order.

__device__ inline float block_sum(float value) {
    __shared__ float of_threads[THREADS], of_eights[8];
    of_threads[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < 8) {
        for (unsigned other = threadIdx.x + 8; other < THREADS; other += 8) value += of_threads[other];
        of_eights[threadIdx.x] = value;
    }
    __syncthreads();
    float whole = of_eights[0];
    for (unsigned other = 1; other < 8; other++) whole += of_eights[other];
    return whole;
}
