// Puts one of the adapter's own functions of each value in that value's place.

struct Choice {
    function: u32,
    zero: u32,
}

@group(0) @binding(0) var<uniform> choice: Choice;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let x = values[id.x];
    // The same value, where the compiler cannot see that it is.
    let again = values[id.x + choice.zero];
    var value = 0.0;
    switch choice.function {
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
    values[id.x] = value;
}
