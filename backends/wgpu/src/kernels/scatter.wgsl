// A thread looks for its own column among the `count` ids, so that equal ids cause no race.

@group(0) @binding(2) var<storage> ids: array<f32>;
@group(0) @binding(3) var<storage> values: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    for (var slot = 0u; slot < p.count; slot++) {
        if ids[at(p.a, token, slot)] == f32(column) {
            y[at(p.y, token, column)] = rounded(values[at(p.b, token, slot)]);
        }
    }
}
