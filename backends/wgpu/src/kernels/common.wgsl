// What every kernel starts with. Bindings 1 to 3 are a routine's y, a and b, and 4 to 6 its decoder's planes.

// The operands' places, and then what the host's `Parameters::words` writes. A kernel that gives a field another meaning
// says so at its top.
struct Parameters {
    // The offset and the row stride of each operand.
    y: vec2<u32>,
    a: vec2<u32>,
    b: vec2<u32>,
    // The shape of y.
    tokens: u32,
    columns: u32,
    // The precision of results.
    rounding: u32,
    // Values in a weight row, a norm or a head.
    depth: u32,
    operation: u32,
    // The precision of dense weights, or of scales and biases.
    stored: u32,
    bits: u32,
    // Weights that share a scale, or query heads that share a KV head.
    group: u32,
    // The weight rows or the key positions that are bound.
    first: u32,
    count: u32,
    // The position of token 0.
    start: u32,
    // The most keys that a token sees.
    window: u32,
    heads: u32,
    // An epsilon, a scale or a soft cap.
    factor: f32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

const THREADS = 64u;

const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;

const COPY = 0u;
const ADD = 1u;
const MUL = 2u;
const SILU = 3u;
const GELU = 4u;
const GELU_TANH = 5u;
const SIGMOID = 6u;
const SCALE = 7u;
const SOFT_CAP = 8u;
const SELECT = 9u;
const MUL_ADD = 10u;
const SOFT_STEP = 11u;
const RENORMALISE = 12u;
const MUL_RUNS = 13u;

const SIGN = 0x80000000u;
const INFINITY = 0x7F800000u;

fn at(operand: vec2<u32>, row: u32, column: u32) -> u32 {
    return operand.x + row * operand.y + column;
}

// factor · tanh(x / factor), without Metal's tanh. Near 0 the exponentials cancel, so a series takes over.
fn soft_capped(x: f32) -> f32 {
    let z = min(abs(x / p.factor), 20.0);
    let small = exp(-2.0 * z);
    let s = z * z;
    let series = 1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    return select(sign(x) * p.factor * (1.0 - small) / (1.0 + small), x * series, z < 0.25);
}

// Clears the low bits of a magnitude, to the nearest and ties to even.
fn drop_bits(magnitude: u32, dropped: u32) -> u32 {
    let odd = (magnitude >> dropped) & 1u;
    return ((magnitude + (1u << (dropped - 1u)) - 1u + odd) >> dropped) << dropped;
}

fn nearest_f16(magnitude: u32) -> u32 {
    // From 65,520 up.
    if magnitude >= 0x477FF000u {
        return INFINITY;
    }
    // Below 2^-24 the choice is between that and zero, which takes the tie at 2^-25.
    if magnitude < 0x33800000u {
        return select(0u, 0x33800000u, magnitude > 0x33000000u);
    }
    // Each binade below 2^-14 keeps one bit fewer.
    return drop_bits(magnitude, 126u - min(magnitude >> 23u, 113u));
}

// Rounds to the precision of results. Integer ops keep subnormals and NaN safe from fast-math.
fn rounded(value: f32) -> f32 {
    let bits = bitcast<u32>(value);
    let magnitude = bits & ~SIGN;
    if p.rounding == F32 || magnitude > INFINITY {
        return value;
    }
    let nearest = select(drop_bits(magnitude, 16u), nearest_f16(magnitude), p.rounding == F16);
    return bitcast<f32>((bits & SIGN) | nearest);
}
