// RMSNorm with warp shuffles. Test it with: layerdiff ops --kernel rms_norm=examples/kernels/rms_norm.cu
//
// layerdiff declares `KERNEL`, `p`, `y` and `rounded`, and launches 64 threads for each head of each token.

KERNEL(x, weight) {
    __shared__ float of_warps[2];
    const unsigned token = blockIdx.y, head = blockIdx.x * p.depth;
    const float* in = x + p.a.at(token, head);
    float sum = 0.0f;
    for (unsigned i = threadIdx.x; i < p.depth; i += blockDim.x) sum += in[i] * in[i];
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(0xFFFFFFFF, sum, lanes);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    const float factor = rsqrtf((of_warps[0] + of_warps[1]) / p.depth + p.factor);
    for (unsigned i = threadIdx.x; i < p.depth; i += blockDim.x) {
        y[p.y.at(token, head + i)] = rounded(p, in[i] * factor * weight[p.b.at(token, i)]);
    }
}
