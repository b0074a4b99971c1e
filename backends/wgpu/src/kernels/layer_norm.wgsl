// A group normalises one head, or the whole row, of one token. The mean is taken off before squaring, so that a
// large mean does not cancel the variance.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> weight_and_bias: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = at(p.a, id.y, id.x * p.depth);
    var sum = 0.0;
    for (var i = thread; i < p.depth; i += THREADS) {
        sum += x[first + i];
    }
    let mean = group_sum(sum, thread) / f32(p.depth);
    var squares = 0.0;
    for (var i = thread; i < p.depth; i += THREADS) {
        let centred = x[first + i] - mean;
        squares = fma(centred, centred, squares);
    }
    let deviation = sqrt(group_sum(squares, thread) / f32(p.depth) + p.factor);
    for (var i = thread; i < p.depth; i += THREADS) {
        let weight = weight_and_bias[at(p.b, id.y, i)];
        let bias = weight_and_bias[at(p.b, id.y, p.depth + i)];
        y[at(p.y, id.y, id.x * p.depth + i)] = rounded(fma((x[first + i] - mean) / deviation, weight, bias));
    }
}
