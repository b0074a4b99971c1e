// Q6_K: blocks of 256, in groups of 16. The first plane has a block's 128 bytes of nibbles, 64 bytes of the two bits
// above those, and 16 signed scales. The second has its f16.
//
// Each 64 bytes of nibbles hold 128 codes, the first 64 in the low nibbles. A span is 16 of those bytes. The top bits
// of those 128 codes are in 32 bytes, where each run of 32 codes takes the next two bits of every byte.

@group(0) @binding(4) var<storage> blocks: array<vec4<u32>>;
@group(0) @binding(5) var<storage> steps: array<u32>;

const SPAN = 4u;
const GAP = 8u;

struct Packed {
    // A byte for each code of the first group, and of the second.
    first: vec4<u32>,
    second: vec4<u32>,
    scales: vec2<f32>,
}

fn load(row: u32, span: u32) -> Packed {
    let index = row * (p.depth / 256u) + span / 8u;
    let half = span / 4u % 2u;
    let nibbles = blocks[13u * index + span % 8u];
    let tops = blocks[13u * index + 8u + 2u * half + span % 2u] >> vec4(span & 2u);
    let scales = bitcast<vec2<i32>>(half_of(blocks[13u * index + 12u], half) << vec2(24u - span % 4u * 8u)) >> vec2(24u);
    let step = widen_from(F16, vec4((steps[index / 2u] >> (index % 2u * 16u)) & 0xFFFFu)).x;
    let first = (nibbles & vec4(0x0F0F0F0Fu)) | ((tops << vec4(4u)) & vec4(0x30303030u));
    let second = ((nibbles >> vec4(4u)) & vec4(0x0F0F0F0Fu)) | (tops & vec4(0x30303030u));
    return Packed(first, second, step * vec2<f32>(scales));
}

fn weights(packed: Packed, i: u32) -> Chunk {
    let codes = of_bytes(half_of(select(packed.first, packed.second, i >= 2u), i), 1.0, -32.0);
    let scale = select(packed.scales.x, packed.scales.y, i >= 2u);
    return Chunk(scale * codes.low, scale * codes.high);
}
