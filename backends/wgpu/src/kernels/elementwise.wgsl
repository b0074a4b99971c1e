// A thread computes one value. `b` has `depth` columns, which repeat.

@group(0) @binding(2) var<storage> a: array<f32>;
@group(0) @binding(3) var<storage> b: array<f32>;

// WGSL has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which gives Φ within 7.5e-8.
fn normal_cdf(x: f32) -> f32 {
    let z = min(abs(x), 20.0) * 0.70710678;
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let inner = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    let series = t * (0.254829592 + t * (-0.284496736 + t * inner));
    let tail = 0.5 * series * exp(-z * z);
    return select(tail, 1.0 - tail, x >= 0.0);
}

// (1 + tanh u) / 2 is σ(2u), which avoids Metal's tanh: that gives 0, then NaN, for large arguments.
fn tanh_cdf(x: f32) -> f32 {
    let z = clamp(x, -20.0, 20.0);
    return sigmoid(1.5957691216 * (z + 0.044715 * z * z * z));
}

fn second(token: u32, column: u32) -> f32 {
    return b[at(p.b, token, column % p.depth)];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    var source = column;
    if p.operation == SELECT {
        source = u32(second(token, column));
    }
    var value = a[at(p.a, token, source)];
    switch p.operation {
        case ADD: { value += second(token, column); }
        case MUL: { value *= second(token, column); }
        case SILU: { value *= sigmoid(value); }
        case GELU: { value *= normal_cdf(value); }
        case GELU_TANH: { value *= tanh_cdf(value); }
        case SIGMOID: { value = sigmoid(value); }
        case SCALE: { value *= p.factor; }
        case SOFT_CAP: { value = soft_capped(value); }
        case MUL_ADD: { value = fma(value, second(token, column), y[at(p.y, token, column)]); }
        case MUL_RUNS: { value *= b[at(p.b, token, column / p.group)]; }
        case COPY, SELECT, default: {}
    }
    y[at(p.y, token, column)] = rounded(value);
}
