// A product with a Q8_0 matrix in two launches. The first sums each part of a row, and the second adds the parts.

#include <cuda_fp16.h>

struct Block {
    __half scale;
    signed char codes[32];
};

// A warp takes every gridDim.y-th block of one row, and a lane one weight of each.
extern "C" __global__ void parts(const Block* weight, const float* x, float* sums, int blocks) {
    float sum = 0.0f;
    for (int i = blockIdx.y; i < blocks; i += gridDim.y) {
        const Block& block = weight[blockIdx.x * blocks + i];
        sum += __half2float(block.scale) * block.codes[threadIdx.x] * x[i * 32 + threadIdx.x];
    }
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(0xFFFFFFFF, sum, lanes);
    if (threadIdx.x == 0) sums[blockIdx.x * gridDim.y + blockIdx.y] = sum;
}

extern "C" __global__ void join(const float2* sums, const float* bias, float* y, int rows) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) y[row] = sums[row].x + sums[row].y + (bias ? bias[row] : 0.0f);
}
