// A thread overwrites one value of y, if its condition is not 0.

@group(0) @binding(2) var<storage> condition: array<f32>;
@group(0) @binding(3) var<storage> values: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    if condition[at(p.a, token, column)] != 0.0 {
        y[at(p.y, token, column)] = rounded(values[at(p.b, token, column)]);
    }
}
