// RoPE on f16 values, from tables of cosines and sines. A thread turns one pair of one head.

enable f16;

struct Sizes {
    heads: u32,
    pairs: u32,
    x_stride: u32,
    y_stride: u32,
}

@group(0) @binding(0) var<storage> x: array<f16>;
@group(0) @binding(1) var<storage> cosines: array<f32>;
@group(0) @binding(2) var<storage> sines: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f16>;
@group(0) @binding(4) var<uniform> sizes: Sizes;

override THREADS = 64u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= sizes.heads * sizes.pairs {
        return;
    }
    let pair = id.x % sizes.pairs;
    let column = id.x / sizes.pairs * 2u * sizes.pairs + pair;
    let a = f32(x[id.y * sizes.x_stride + column]);
    let b = f32(x[id.y * sizes.x_stride + column + sizes.pairs]);
    let cosine = cosines[id.y * sizes.pairs + pair];
    let sine = sines[id.y * sizes.pairs + pair];
    y[id.y * sizes.y_stride + column] = f16(a * cosine - b * sine);
    y[id.y * sizes.y_stride + column + sizes.pairs] = f16(b * cosine + a * sine);
}
