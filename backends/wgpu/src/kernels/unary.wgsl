// A thread computes one value. `first` is the number of the function.

@group(0) @binding(2) var<storage> a: array<f32>;

// In the order of `layerdiff_core::Unary`.
const NEG = 0u;
const ABS = 1u;
const SQUARE = 2u;
const SQRT = 3u;
const RSQRT = 4u;
const RECIPROCAL = 5u;
const EXP = 6u;
const EXPM1 = 7u;
const LOG = 8u;
const LOG1P = 9u;
const TANH = 10u;
const SIN = 11u;
const COS = 12u;
const ERF = 13u;
const RELU = 14u;
const SOFTPLUS = 15u;
const FLOOR = 16u;
const SIGNUM = 17u;
const LOGISTIC = 18u;

// Near 0 the subtraction cancels, so a series takes over.
fn exp_minus_one(x: f32) -> f32 {
    if abs(x) >= 0.5 {
        return exp(max(x, -200.0)) - 1.0;
    }
    var series = 1.0;
    for (var n = 9; n > 1; n--) {
        series = fma(series, x / f32(n), 1.0);
    }
    return x * series;
}

// Metal's tanh gives 0, then NaN, for large arguments.
fn hyperbolic_tangent(x: f32) -> f32 {
    let below_zero = exp_minus_one(-2.0 * min(abs(x), 20.0));
    return sign(x) * -below_zero / (2.0 + below_zero);
}

// An angle in whole turns, brought to between -1/2 and 1/2.
fn in_turns(x: f32) -> f32 {
    let turns = x * 0.159154943092;
    return turns - round(turns);
}

// The sine of up to a quarter turn. WGSL promises only 11 bits of its own.
fn sine(turns: f32) -> f32 {
    let x = turns * 6.28318530718;
    var series = 1.0;
    for (var n = 12; n > 0; n -= 2) {
        series = fma(series, -x * x / f32(n * (n + 1)), 1.0);
    }
    return x * series;
}

// Taylor's series up to 1, and then formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
fn error_function(x: f32) -> f32 {
    let z = min(abs(x), 10.0);
    if z < 1.0 {
        var series = 0.0;
        for (var n = 11; n >= 0; n--) {
            series = fma(series, -z * z / f32(n + 1), 1.0 / f32(2 * n + 1));
        }
        return 1.1283791671 * x * series;
    }
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let inner = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    return sign(x) * (1.0 - t * (0.254829592 + t * (-0.284496736 + t * inner)) * exp(-z * z));
}

fn apply(x: f32) -> f32 {
    // The exponent is never positive, so nothing overflows.
    let small = exp(-min(abs(x), 200.0));
    let turns = in_turns(x);
    var value = x;
    switch p.first {
        case NEG: { value = -x; }
        case ABS: { value = abs(x); }
        case SQUARE: { value = x * x; }
        case SQRT: { value = sqrt(x); }
        case RSQRT: { value = inverseSqrt(x); }
        case RECIPROCAL: { value = 1.0 / x; }
        case EXP: { value = exp(max(x, -200.0)); }
        case EXPM1: { value = exp_minus_one(x); }
        case LOG: { value = logarithm(x); }
        case LOG1P: { value = log_one_plus(x); }
        case TANH: { value = hyperbolic_tangent(x); }
        case SIN: { value = sine(select(turns, sign(turns) * 0.5 - turns, abs(turns) > 0.25)); }
        case COS: { value = sine(0.25 - abs(turns)); }
        case ERF: { value = error_function(x); }
        case RELU: { value = max(x, 0.0); }
        case SOFTPLUS: { value = max(x, 0.0) + log_one_plus(small); }
        case FLOOR: { value = floor(x); }
        case SIGNUM: { value = sign(x); }
        case LOGISTIC: { value = select(small, 1.0, x >= 0.0) / (1.0 + small); }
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
    y[at(p.y, token, column)] = rounded(apply(a[at(p.a, token, column)]));
}
