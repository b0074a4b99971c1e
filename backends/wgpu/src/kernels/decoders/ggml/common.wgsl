// ggml's blocks. Each format has a function of its name, which gives values `i` to `i` + 7 of the block that
// starts at byte `block`. The host appends it as `decode_block`, with BLOCK_CHUNKS and BLOCK_BYTES.

@group(0) @binding(4) var<storage> blocks: array<u32>;

// Eight small integers, which floats hold exactly.
alias Codes = mat2x4<f32>;

fn decode(row: u32, chunk: u32) -> Chunk {
    let index = row * chunks_in_row() + chunk;
    return decode_block(index / BLOCK_CHUNKS * BLOCK_BYTES, index % BLOCK_CHUNKS * 8u);
}

fn byte_at(place: u32) -> u32 {
    return (blocks[place / 4u] >> (place % 4u * 8u)) & 0xFFu;
}

// From an even place.
fn u16_at(place: u32) -> u32 {
    return (blocks[place / 4u] >> (place % 4u * 8u)) & 0xFFFFu;
}

fn u32_at(place: u32) -> u32 {
    return bits_from(vec2(blocks[place / 4u], blocks[(place + 3u) / 4u]), place % 4u * 8u);
}

fn f16_at(place: u32) -> f32 {
    return widen(vec4(u16_at(place))).x;
}

fn eight_bytes(place: u32) -> vec2<u32> {
    let words = vec3(blocks[place / 4u], blocks[place / 4u + 1u], blocks[(place + 7u) / 4u]);
    return vec2(bits_from(words.xy, place % 4u * 8u), bits_from(words.yz, place % 4u * 8u));
}

// `bits` bits, from bit `shift` up, of each of eight bytes.
fn fields(place: u32, shift: u32, bits: u32) -> Codes {
    let words = (eight_bytes(place) >> vec2(shift)) & vec2(((1u << bits) - 1u) * 0x01010101u);
    return Codes(vec4<f32>(bytes_of(words.x)), vec4<f32>(bytes_of(words.y)));
}

fn signed_bytes(words: vec2<u32>) -> Codes {
    let tops = vec4(24u, 16u, 8u, 0u);
    let low = bitcast<vec4<i32>>(vec4(words.x) << tops) >> vec4(24u);
    let high = bitcast<vec4<i32>>(vec4(words.y) << tops) >> vec4(24u);
    return Codes(vec4<f32>(low), vec4<f32>(high));
}

// The low eight bits, lowest first.
fn flags(byte: u32) -> Codes {
    let low = vec4(byte) >> vec4(0u, 1u, 2u, 3u);
    return Codes(vec4<f32>(low & vec4(1u)), vec4<f32>((low >> vec4(4u)) & vec4(1u)));
}

// Field `index` of a word whose fields have `bits` bits.
fn field(word: u32, index: u32, bits: u32) -> u32 {
    return (word >> (index * bits)) & ((1u << bits) - 1u);
}

// scale · (code − zero)
fn centred(codes: Codes, zero: f32, scale: f32) -> Chunk {
    return Chunk(scale * (codes[0] - zero), scale * (codes[1] - zero));
}

// scale · code + bias. The product is exact in every format, so it does not matter whether a device fuses.
fn biased(codes: Codes, scale: f32, bias: f32) -> Chunk {
    return Chunk(scale * codes[0] + bias, scale * codes[1] + bias);
}
