// A thread computes one value. `first` is the number of the function.

@group(0) @binding(2) var<storage> a: array<f32>;
@group(0) @binding(3) var<storage> b: array<f32>;

// In the order of `layerdiff_core::Binary`.
const PLUS = 0u;
const MINUS = 1u;
const TIMES = 2u;
const OVER = 3u;
const SMALLER = 4u;
const LARGER = 5u;
const POWER = 6u;
const GREATER = 7u;
const GREATER_EQUAL = 8u;
const EQUAL = 9u;

// WGSL's pow takes no negative base, and need not take 0.
fn power(base: f32, exponent: f32) -> f32 {
    if base == 0.0 && exponent >= 0.0 {
        return f32(exponent == 0.0);
    }
    let is_whole = exponent == floor(exponent);
    let magnitude = exp(max(exponent * logarithm(select(base, abs(base), is_whole)), -200.0));
    return select(magnitude, -magnitude, base < 0.0 && fract(exponent * 0.5) != 0.0);
}

fn apply(left: f32, right: f32) -> f32 {
    var value = left;
    switch p.first {
        case PLUS: { value = left + right; }
        case MINUS: { value = left - right; }
        case TIMES: { value = left * right; }
        case OVER: { value = left / right; }
        case SMALLER: { value = min(left, right); }
        case LARGER: { value = max(left, right); }
        case POWER: { value = power(left, right); }
        case GREATER: { value = f32(left > right); }
        case GREATER_EQUAL: { value = f32(left >= right); }
        case EQUAL: { value = f32(left == right); }
        default: {}
    }
    return value;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    y[at(p.y, token, column)] = rounded(apply(a[at(p.a, token, column)], b[at(p.b, token, column)]));
}
