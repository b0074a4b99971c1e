// MLX's usual quantization: codes of 4 bits, low bits first, and a 16-bit scale and bias for each group. The host
// appends STORED as their precision.

@group(0) @binding(4) var<storage> codes: array<vec4<u32>>;
@group(0) @binding(5) var<storage> scales: array<u32>;
@group(0) @binding(6) var<storage> biases: array<u32>;

const SPAN = 4u;
const GAP = 2u;

struct Packed {
    nibbles: vec4<u32>,
    // The scale and the bias.
    factors: vec2<f32>,
}

fn load(row: u32, span: u32) -> Packed {
    let index = row * (p.depth / 32u) + span;
    // A group has 32, 64 or 128 values, so 1, 2 or 4 spans.
    let group = index >> (p.group / 64u);
    let halves = (vec2(scales[group / 2u], biases[group / 2u]) >> vec2(group % 2u * 16u)) & vec2(0xFFFFu);
    return Packed(codes[index], widen_from(STORED, halves.xyxy).xy);
}

fn weights(packed: Packed, i: u32) -> Chunk {
    let pair = half_of(packed.nibbles, i / 2u);
    let word = select(pair.x, pair.y, i % 2u == 1u);
    // The low nibbles are the even values.
    let w = of_bytes(vec2(word, word >> 4u) & vec2(0x0F0F0F0Fu), packed.factors.x, packed.factors.y);
    return Chunk(vec4(w.low.x, w.high.x, w.low.y, w.high.y), vec4(w.low.z, w.high.z, w.low.w, w.high.w));
}
