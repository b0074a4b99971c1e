// RMSNorm with a tree of sums. Test it with: layerdiff ops --kernel rms_norm=examples/kernels/rms_norm.wgsl
//
// layerdiff declares `p`, `y`, `at` and `rounded`, and launches a group for each head of each token.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> weight: array<f32>;

var<workgroup> sums: array<f32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = group.y;
    let head = group.x * p.depth;
    sums[thread] = 0.0;
    for (var i = thread; i < p.depth; i += 128u) {
        let value = x[at(p.a, token, head + i)];
        sums[thread] += value * value;
    }
    for (var half = 64u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if thread < half {
            sums[thread] += sums[thread + half];
        }
    }
    workgroupBarrier();
    let factor = inverseSqrt(sums[0] / f32(p.depth) + p.factor);
    for (var i = thread; i < p.depth; i += 128u) {
        y[at(p.y, token, head + i)] = rounded(x[at(p.a, token, head + i)] * factor * weight[at(p.b, token, i)]);
    }
}
