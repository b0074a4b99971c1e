// A thread decodes one chunk of one token's row.

@group(0) @binding(2) var<storage> ids: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let chunk = id.x;
    let token = id.y;
    // An id before this block wraps around to a row past it.
    let row = ids[at(p.a, token, 0u)] - p.first;
    if row >= p.count || chunk >= chunks_in_row() {
        return;
    }
    let decoded = decode(row, chunk);
    for (var i = 0u; i < min(8u, p.columns - 8u * chunk); i++) {
        y[at(p.y, token, 8u * chunk + i)] = rounded(select(decoded.low, decoded.high, i >= 4u)[i % 4u]);
    }
}
