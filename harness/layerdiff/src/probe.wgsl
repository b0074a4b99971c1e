// Takes the place of the kernel of `scale`, whose factor then picks one of the adapter's own functions.

@group(0) @binding(2) var<storage> a: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= p.columns {
        return;
    }
    let x = a[at(p.a, id.y, id.x)];
    // The same value, where the compiler cannot see that it is.
    let again = a[at(p.a, id.y, id.x) + p.start];
    var value = 0.0;
    switch u32(p.factor) {
        case 0u: { value = sin(x); }
        case 1u: { value = cos(x); }
        case 2u: { value = exp(x); }
        case 3u: { value = tanh(x); }
        case 4u: { value = x + again; }
        case 5u: { value = unpack2x16float(u32(x)).x; }
        case 6u: { value = select(0.0, 1.0, x != x); }
        case 7u: { value = x * 0.0; }
        case 8u: { value = max(x, 1.0); }
        default: { value = pow(x, 2.0); }
    }
    y[at(p.y, id.y, id.x)] = value;
}
