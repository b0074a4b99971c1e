// A thread copies one of the `count` columns of x. An id that names none writes nothing.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> ids: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    let source = ids[at(p.b, token, column)];
    if source >= 0.0 && u32(source) < p.count {
        y[at(p.y, token, column)] = rounded(x[at(p.a, token, u32(source))]);
    }
}
