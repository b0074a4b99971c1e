// Entry points, their parameters and function constants.
#include <metal_stdlib>
using namespace metal;

constant bool has_bias [[function_constant(0)]];
constant short factor [[function_constant(1)]];
constant float shift [[function_constant(2)]];
constant bool lacks_bias = !has_bias;

struct Sizes { ushort width; uint2 rest; };

template <typename T, int N>
[[kernel]] void scale(
    device T* y [[buffer(2)]],
    constant Sizes& sizes,
    const device packed_half3* bias [[buffer(5), function_constant(has_bias)]],
    constant float& other [[function_constant(lacks_bias)]],
    threadgroup T* second [[threadgroup(1)]],
    threadgroup T* first [[threadgroup(0)]],
    uint2 at [[thread_position_in_grid]],
    ushort2 threads [[threads_per_threadgroup]]) {
    first[0] = N * factor + (is_function_constant_defined(shift) ? shift : 0);
    second[3] = has_bias ? bias->x : other;
    y[at.y * sizes.width + at.x] = first[0] + second[3] + 10 * threads.x + 100 * threads.y;
}

typedef decltype(scale<float, 1>) scale_t;
template [[host_name("scale_" "one")]] kernel scale_t scale<float, 1>;
template [[host_name("scale_two")]] [[kernel]] decltype(scale<float, 2>) scale<float, 2>;

kernel void broken(device float* y) {
    *y = undeclared;
}

kernel void sample(device float* y, texture2d<float> image) {}

kernel void swizzle(device float2* y) {
    y->x = y->xyz.x;
}
