// A thread updates one row of the state y of a scan or a delta rule, for one token.
// There are `heads` heads of `count` rows of `depth` values, and `group` of them share a key.

// The keys, the values, and then each head's strength: beta, or a scan's time step.
@group(0) @binding(2) var<storage> token: array<f32>;
// `window` values for each head, which is 1 or `depth`: the logarithms of the decays, or a scan's rates.
@group(0) @binding(3) var<storage> decays: array<f32>;

// What `first` holds for a scan, which adds its value as it is. A delta rule adds what the state lacks of it.
const SCAN = 0u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.x;
    if row >= p.heads * p.count {
        return;
    }
    let head = row / p.count;
    let keys = p.heads / p.group * p.depth;
    let key = at(p.a, 0u, head / p.group * p.depth);
    let state = at(p.y, 0u, row * p.depth);
    let strength = token[at(p.a, 0u, keys + p.heads * p.count + head)];
    let time = select(1.0, -strength, p.first == SCAN);
    var recalled = 0.0;
    for (var i = 0u; i < p.depth; i++) {
        let decay = exp(max(time * decays[at(p.b, 0u, head * p.window + i % p.window)], -200.0));
        // At position 0 the state holds anything.
        y[state + i] = select(y[state + i] * decay, 0.0, p.start == 0u);
        recalled = fma(y[state + i], token[key + i], recalled);
    }
    let written = strength * (token[at(p.a, 0u, keys + row)] - select(recalled, 0.0, p.first == SCAN));
    for (var i = 0u; i < p.depth; i++) {
        y[state + i] = fma(written, token[key + i], y[state + i]);
    }
}
