// Adds x to the residual, and puts the RMSNorm of that sum in x's place. A block takes one row.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <typename T>
__global__ void add_norm(T* x, T* residual, const T* weight, int width, float eps) {
    extern __shared__ float of_warps[];
    x += blockIdx.x * width;
    residual += blockIdx.x * width;

    float squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        residual[i] = T(float(x[i]) + float(residual[i]));
        squares += float(residual[i]) * float(residual[i]);
    }
    for (int lanes = 16; lanes > 0; lanes /= 2) squares += __shfl_xor_sync(0xFFFFFFFF, squares, lanes);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = squares;
    __syncthreads();
    float total = 0.0f;
    for (int warp = 0; warp < blockDim.x / 32; warp++) total += of_warps[warp];

    const float factor = rsqrtf(total / width + eps);
    for (int i = threadIdx.x; i < width; i += blockDim.x) x[i] = T(float(residual[i]) * factor * float(weight[i]));
}
