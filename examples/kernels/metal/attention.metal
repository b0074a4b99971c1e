// Fused attention with a running softmax. A SIMD group takes one head of one token, and each lane a share of its columns.

#include <metal_stdlib>
using namespace metal;

constant bool has_window [[function_constant(0)]];

struct Sizes {
    uint keys, group, window;
    float scale;
};

// Keys and values are [kv_heads, keys, D]. Queries and results are [tokens, heads, D].
template <int D>
kernel void attention(
    device const half* q,
    device const half* k,
    device const half* v,
    device half* y,
    constant Sizes& sizes,
    uint2 group [[threadgroup_position_in_grid]],
    uint2 groups [[threadgroups_per_grid]],
    uint lane [[thread_index_in_simdgroup]]) {
    constexpr int OWN = D / 32;
    const uint row = (group.y * groups.x + group.x) * D + lane * OWN;
    const uint end = sizes.keys - groups.y + group.y + 1;
    const uint first = has_window && end > sizes.window ? end - sizes.window : 0;

    float largest = -INFINITY, total = 0.0f, sums[OWN] = {};
    for (uint key = first; key < end; key++) {
        const uint at = (group.x / sizes.group * sizes.keys + key) * D + lane * OWN;
        float part = 0.0f;
        for (int i = 0; i < OWN; i++) part += float(q[row + i]) * float(k[at + i]);
        const float score = simd_sum(part) * sizes.scale, top = max(largest, score);
        const float kept = exp(largest - top), weight = exp(score - top);
        total = total * kept + weight;
        for (int i = 0; i < OWN; i++) sums[i] = sums[i] * kept + weight * float(v[at + i]);
        largest = top;
    }
    for (int i = 0; i < OWN; i++) y[row + i] = half(sums[i] / total);
}

template [[host_name("attention_64")]] kernel decltype(attention<64>) attention<64>;
template [[host_name("attention_128")]] kernel decltype(attention<128>) attention<128>;
