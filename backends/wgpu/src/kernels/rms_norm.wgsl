// A group normalises one head, or the whole row, of one token.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> weight: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    let head = id.x * p.depth;
    var squares = 0.0;
    for (var i = thread; i < p.depth; i += THREADS) {
        let value = x[at(p.a, token, head + i)];
        squares = fma(value, value, squares);
    }
    let rms = sqrt(group_sum(squares, thread) / f32(p.depth) + p.factor);
    for (var i = thread; i < p.depth; i += THREADS) {
        y[at(p.y, token, head + i)] = rounded(x[at(p.a, token, head + i)] / rms * weight[at(p.b, token, i)]);
    }
}
