// A thread decodes one span of one token's row.

@group(0) @binding(2) var<storage> ids: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let span = id.x;
    let token = id.y;
    // An id before this block wraps around to a row past it.
    let row = ids[at(p.a, token, 0u)] - p.first;
    if row >= p.count || span >= spans_in_row() {
        return;
    }
    let packed = load(row, span);
    for (var i = 0u; i < SPAN; i++) {
        let decoded = weights(packed, i);
        let first = 8u * chunk_at(span, i);
        for (var k = 0u; k < min(8u, p.columns - first); k++) {
            y[at(p.y, token, first + k)] = rounded(select(decoded.low, decoded.high, k >= 4u)[k % 4u]);
        }
    }
}
