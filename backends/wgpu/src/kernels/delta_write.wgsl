// A thread updates one row of the state y for one token.
// There are `heads` value heads of `count` rows of `depth` values, and `group` of them share a key head.

@group(0) @binding(2) var<storage> qkv: array<f32>;
// Each head's beta, then each head's decay.
@group(0) @binding(3) var<storage> gates: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.x;
    if row >= p.heads * p.count {
        return;
    }
    let head = row / p.count;
    let keys = p.heads / p.group * p.depth;
    let key = at(p.a, 0u, keys + head / p.group * p.depth);
    let state = at(p.y, 0u, row * p.depth);
    let decay = gates[at(p.b, 0u, p.heads + head)];
    var squares = 0.0;
    var recalled = 0.0;
    for (var i = 0u; i < p.depth; i++) {
        // At position 0 the state holds anything.
        y[state + i] = select(y[state + i] * decay, 0.0, p.start == 0u);
        squares = fma(qkv[key + i], qkv[key + i], squares);
        recalled = fma(y[state + i], qkv[key + i], recalled);
    }
    let size = sqrt(squares + p.factor);
    let correction = (qkv[at(p.a, 0u, 2u * keys + row)] - recalled / size) * gates[at(p.b, 0u, head)] / size;
    for (var i = 0u; i < p.depth; i++) {
        y[state + i] = fma(correction, qkv[key + i], y[state + i]);
    }
}
