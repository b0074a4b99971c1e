#include <cstdio>

__device__ int descend(volatile int* above) {
    volatile int frame[4096];
    frame[0] = *above + 1;
    return frame[0] < 0 ? 0 : descend(frame) + frame[0];
}

__global__ void faults(int* data, int choice) {
    __shared__ int first[64], second[64];
    extern __shared__ int dynamic[];
    const int t = threadIdx.x, zero = data[0];
    const bool is_culprit = blockIdx.x == 1 && t == 5;
    if (choice == 0 && is_culprit) data[1128] = 1;
    if (choice == 1 && is_culprit) data[-1] = 1;
    if (choice == 2 && is_culprit) first[64 + zero] = 1;
    if (choice == 3 && is_culprit) second[zero - 1000] = 1;
    if (choice == 4 && is_culprit) dynamic[16] = 1;
    if (choice == 5 && is_culprit) assert(zero == 1);
    if (choice == 6 && is_culprit) __trap();
    if (choice == 7 && is_culprit) data[0] = descend(data);
    if (choice == 8 && is_culprit) data[0] = reinterpret_cast<int4*>(data + 1)->x;
    if (choice == 9 && is_culprit) while (zero == 0) {}
    if (choice == 10) {
        if (t < 32) __syncthreads();
        __syncthreads();
    }
    if (choice == 11 && is_culprit) printf("%d\n", data[1] = 7);
}
