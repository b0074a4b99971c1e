// A thread copies one value of `a` to y, and one of the `count` columns of `b` to z.

@group(0) @binding(2) var<storage> a: array<f32>;
@group(0) @binding(3) var<storage> b: array<f32>;
@group(0) @binding(8) var<storage, read_write> z: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.columns {
        y[at(p.y, id.y, id.x)] = a[at(p.a, id.y, id.x)];
    }
    if id.x < p.count {
        z[at(more.z, id.y, id.x)] = b[at(p.b, id.y, id.x)];
    }
}
