// A thread masks all heads' scores of one key of one token, unless it is among the token's `count` chosen positions.
// Positions count from `first`, and the chosen ones from 0.

@group(0) @binding(2) var<storage> chosen: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = id.y;
    let position = first_visible(token) + id.x;
    if position > p.start + token {
        return;
    }
    for (var i = 0u; i < p.count; i++) {
        if chosen[at(p.a, token, i)] == f32(p.first + position) {
            return;
        }
    }
    for (var head = 0u; head < p.heads; head++) {
        y[at(p.y, token, head * p.window + id.x)] = MASKED;
    }
}
