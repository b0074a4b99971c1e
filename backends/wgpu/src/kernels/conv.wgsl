// A causal convolution with `depth` taps. A thread computes one value, but the first token's thread takes all the
// tokens that read the state, and then writes the new state.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> weight: array<f32>;
@group(0) @binding(8) var<storage, read_write> state: array<f32>;

// The rows of the state come first, and then those of x. At position 0 the state holds anything.
fn input(row: u32, column: u32) -> f32 {
    if row >= p.depth - 1u {
        return x[at(p.a, row + 1u - p.depth, column)];
    }
    return select(0.0, state[at(more.z, row, column)], p.start > 0u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let first = id.y;
    let kept = p.depth - 1u;
    if column >= p.columns || (first > 0u && first < kept) {
        return;
    }
    for (var token = first; token < select(first + 1u, min(kept, p.tokens), first == 0u); token++) {
        var sum = input(token, column) * weight[at(p.b, 0u, column)];
        for (var tap = 1u; tap <= kept; tap++) {
            sum = fma(input(token + tap, column), weight[at(p.b, tap, column)], sum);
        }
        y[at(p.y, token, column)] = rounded(sum);
    }
    for (var row = 0u; row < select(0u, kept, first == 0u); row++) {
        state[at(more.z, row, column)] = input(p.tokens + row, column);
    }
}
