// RMSNorm with SIMD-group sums. A threadgroup normalises one row, and a thread takes four values at a time.

#include <metal_stdlib>
using namespace metal;

template <typename T>
kernel void rms_norm(
    device const vec<T, 4>* x [[buffer(0)]],
    device const vec<T, 4>* weight [[buffer(1)]],
    device vec<T, 4>* y [[buffer(2)]],
    constant uint& width [[buffer(3)]],
    constant float& eps [[buffer(4)]],
    uint row [[threadgroup_position_in_grid]],
    uint index [[thread_position_in_threadgroup]],
    uint threads [[threads_per_threadgroup]],
    uint lane [[thread_index_in_simdgroup]],
    uint simdgroup [[simdgroup_index_in_threadgroup]]) {
    threadgroup float of_simdgroups[32];
    const uint vectors = width / 4;
    x += row * vectors;
    y += row * vectors;

    float sum = 0.0f;
    for (uint i = index; i < vectors; i += threads) {
        const float4 values = float4(x[i]);
        sum += dot(values, values);
    }
    sum = simd_sum(sum);
    if (lane == 0) of_simdgroups[simdgroup] = sum;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    sum = simd_sum(lane < threads / 32 ? of_simdgroups[lane] : 0.0f);

    const float factor = rsqrt(sum / float(width) + eps);
    for (uint i = index; i < vectors; i += threads) {
        y[i] = vec<T, 4>(float4(x[i]) * factor * float4(weight[i]));
    }
}

template [[host_name("rms_norm_f32")]] kernel decltype(rms_norm<float>) rms_norm<float>;
template [[host_name("rms_norm_f16")]] kernel decltype(rms_norm<half>) rms_norm<half>;
template [[host_name("rms_norm_bf16")]] kernel decltype(rms_norm<bfloat>) rms_norm<bfloat>;
