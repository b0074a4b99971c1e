#include <cuda_runtime.h>

__global__ void with_ptx(int* data) {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    data[0] = lane;
}

extern __shared__ __align__(16) unsigned char bytes[];
__constant__ int TABLE[2] = {10, 20};

template <class T, int N>
__global__ void __launch_bounds__(1024) features(T* __restrict__ data, const int choice) {
    static __shared__ T tile[N], one;
    constexpr unsigned ALL = 0xFFFFFFFF;
    const int t = threadIdx.x;
    T& result = data[blockIdx.x * blockDim.x + t];
    switch (choice) {
        case 0: {
            const dim3 size = blockDim;
            const int group = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
            const int own = t + size.x * (threadIdx.y + size.y * threadIdx.z);
            data[group * size.x * size.y * size.z + own] = 100 * group + __shfl_xor_sync(ALL, own, 1);
            break;
        }
        case 1:  // The threads that have left do not hold the barrier up.
            if (t >= 40) return;
            tile[t] = t;
            result = __syncthreads_count(t % 2) * 100;
            result += tile[39 - t];
            break;
        case 2:  // Shared memory keeps nothing from the last group.
            result = tile[t] & one & reinterpret_cast<T*>(bytes)[t % 16];
            __syncthreads();
            tile[t] = one = reinterpret_cast<T*>(bytes)[t % 16] = 0;
            break;
        case 3:  // A barrier is missing.
            if (t == 0) one = 1;
            result = one;
            break;
        case 4: result = __shfl_sync(ALL, t, 11, 8); break;
        case 5: result = __shfl_up_sync(ALL, t, 3, 16); break;
        case 6: result = __shfl_down_sync(ALL, t, 3, 16); break;
        case 7:  // Two halves of a warp go their own ways, and meet again.
            if (t % 2) result = __reduce_add_sync(0xAAAAAAAA, t);
            else result = __popc(__activemask());
            result += __shfl_xor_sync(ALL, result, 1);
            break;
        case 8: result = __ballot_sync(ALL, t % 32 < 3) + 8 * __any_sync(ALL, t == 40) + 16 * __all_sync(ALL, t < 40); break;
        case 9: result = __match_any_sync(ALL, t / 4); break;
        case 10:
#pragma unroll TWO
            for (int i = 0; i < 2; i++) atomicAdd(data, __ldg(TABLE + i));
            atomicMax(data + 1, t);
            atomicCAS(data + 2, 0, 5);
            break;
        case 11: {  // A quotient by zero that is not used does no harm.
            volatile int narrow = 100 / (t + result);
            volatile long long wide = (1ll << 40) % (t + result);
            result = t ? narrow + wide : 0;
            break;
        }
        case 12: {
            volatile int local[100000];
            local[99999] = local[0] = t;
            __syncthreads();
            result = local[0] + local[99999];
        }
    }
}

struct Sizes {
    bool is_causal;
    struct { short counts[2]; double scale; } inner;
    alignas(16) __half bias;
    float2 range;
    enum : unsigned char { ADD, MUL } operation;
};

struct Pointers {
    int count;
    const float* values;
};

extern "C" __global__ void typed(const __nv_bfloat162* x, float4* y, void* z, Sizes sizes, Pointers pointers, size_t n) {}

void launch(int* data, cudaStream_t stream) {
    dim3 blockDim(64), gridDim(2);
    if (data) features<int, 64><<<gridDim, blockDim, 0, stream>>>(data, 0);
    else with_ptx<<<1, 1>>>(data);
    cudaGetLastError();
}
