// Blocks of 32, each of which is a span. The first plane has their 16 or 32 bytes of codes. The second has what comes
// before those: an f16 scale, in Q4_1 and Q5_1 an f16 minimum, and in Q5_0 and Q5_1 the codes' fifth bits. The host
// appends FORMAT and BLOCK_BYTES.

@group(0) @binding(4) var<storage> codes: array<vec4<u32>>;
@group(0) @binding(5) var<storage> heads: array<u32>;

const Q4_0 = 0u;
const Q4_1 = 1u;
const Q5_0 = 2u;
const Q5_1 = 3u;
const Q8_0 = 4u;
const HAS_MINIMUM = FORMAT == Q4_1 || FORMAT == Q5_1;
const HAS_FIFTHS = FORMAT == Q5_0 || FORMAT == Q5_1;
// The code of 0 where there is no minimum. Q8_0's codes are made unsigned.
const ZERO = select(select(8.0, 16.0, HAS_FIFTHS), 128.0, FORMAT == Q8_0);

const SPAN = 4u;
const GAP = 2u;

struct Packed {
    // A byte for each of the first 16 codes, and for each of the rest.
    first: vec4<u32>,
    second: vec4<u32>,
    scale: f32,
    bias: f32,
}

// The 16-bit field `i` of a block's head.
fn head(block: u32, i: u32) -> u32 {
    let index = block * (BLOCK_BYTES % 16u / 2u) + i;
    return (heads[index / 2u] >> (index % 2u * 16u)) & 0xFFFFu;
}

// Puts each of 16 bits in bit 4 of a byte.
fn fifths(bits: u32) -> vec4<u32> {
    return (((vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)) * 0x02040810u) & vec4(0x10101010u);
}

fn load(row: u32, span: u32) -> Packed {
    let block = row * (p.depth / 32u) + span;
    let scale = widen_from(F16, vec4(head(block, 0u))).x;
    // Both products in scale · code − scale · ZERO are exact.
    var bias = -ZERO * scale;
    if HAS_MINIMUM {
        bias = widen_from(F16, vec4(head(block, 1u))).x;
    }
    if FORMAT == Q8_0 {
        return Packed(codes[2u * block] ^ vec4(0x80808080u), codes[2u * block + 1u] ^ vec4(0x80808080u), scale, bias);
    }
    // The low nibbles are the first 16 codes, and the high ones the rest.
    let nibbles = codes[block];
    let first = nibbles & vec4(0x0F0F0F0Fu);
    let second = (nibbles >> vec4(4u)) & vec4(0x0F0F0F0Fu);
    if HAS_FIFTHS {
        let field = 1u + u32(HAS_MINIMUM);
        return Packed(first | fifths(head(block, field)), second | fifths(head(block, field + 1u)), scale, bias);
    }
    return Packed(first, second, scale, bias);
}

fn weights(packed: Packed, i: u32) -> Chunk {
    return of_bytes(half_of(select(packed.first, packed.second, i >= 2u), i), packed.scale, packed.bias);
}
