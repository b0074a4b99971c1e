// Formats whose codes select signed bytes of a codebook: eight in IQ1 and IQ2, four in IQ3 and one in IQ4.

@group(0) @binding(5) var<storage> codebook: array<u32>;

fn entry_of_eight(code: u32) -> Codes {
    return signed_bytes(vec2(codebook[2u * code], codebook[2u * code + 1u]));
}

fn entries_of_four(codes: vec2<u32>) -> Codes {
    return signed_bytes(vec2(codebook[codes.x], codebook[codes.y]));
}

fn with_signs(magnitudes: Codes, signs: u32, scale: f32) -> Chunk {
    let flips = 2.0 * flags(signs);
    return Chunk(scale * magnitudes[0] * (1.0 - flips[0]), scale * magnitudes[1] * (1.0 - flips[1]));
}

// An even number of the eight signs is set, so the last one is not stored.
fn eight_signs(seven: u32) -> u32 {
    return seven | (countOneBits(seven) << 7u);
}

fn nibble_at(place: u32, index: u32) -> u32 {
    return field(byte_at(place + index / 2u), index % 2u, 4u);
}

// The f16 that starts a block, times a group's code and a half.
fn group_scale(block: u32, code: u32) -> f32 {
    return f16_at(block) * (f32(code) + 0.5);
}

// A word of IQ2_XXS and IQ3_XXS has seven signs for each of four chunks, then their scale.
fn with_word(magnitudes: Codes, word: u32, block: u32, i: u32, unit: f32) -> Chunk {
    let signs = eight_signs(field(word, i / 8u % 4u, 7u));
    return with_signs(magnitudes, signs, group_scale(block, word >> 28u) * unit);
}

fn iq1_s(block: u32, i: u32) -> Chunk {
    let word = u16_at(block + 34u + i / 32u * 2u);
    let code = byte_at(block + 2u + i / 8u) + 256u * field(word, i / 8u % 4u, 3u);
    let zero = select(-0.125, 0.125, word >= 0x8000u);
    return centred(entry_of_eight(code), zero, 2.0 * group_scale(block, field(word, 4u, 3u)));
}

fn iq1_m(block: u32, i: u32) -> Chunk {
    let tail = eight_bytes(block + 48u);
    let words = (tail.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xFFFFu);
    // The top nibbles of the four make an f16.
    let step = widen(vec4(dot(words >> vec4(12u), vec4(1u, 0x10u, 0x100u, 0x1000u)))).x;
    let scale = step * f32(2u * field(words[i / 64u], i / 16u % 4u, 3u) + 1u);
    let high = nibble_at(block + 32u, i / 8u);
    let code = byte_at(block + i / 8u) + 256u * (high & 7u);
    return centred(entry_of_eight(code), select(-0.125, 0.125, high >= 8u), scale);
}

fn iq2_xxs(block: u32, i: u32) -> Chunk {
    let words = eight_bytes(block + 2u + i / 32u * 8u);
    return with_word(entry_of_eight(field(words.x, i / 8u % 4u, 8u)), words.y, block, i, 0.25);
}

fn iq2_xs(block: u32, i: u32) -> Chunk {
    let word = u16_at(block + 2u + i / 4u);
    let scale = group_scale(block, nibble_at(block + 66u, i / 16u)) * 0.25;
    return with_signs(entry_of_eight(word % 512u), eight_signs(word / 512u), scale);
}

fn iq2_s(block: u32, i: u32) -> Chunk {
    let code = byte_at(block + 2u + i / 8u) + 256u * field(byte_at(block + 66u + i / 32u), i / 8u % 4u, 2u);
    let scale = group_scale(block, nibble_at(block + 74u, i / 16u)) * 0.25;
    return with_signs(entry_of_eight(code), byte_at(block + 34u + i / 8u), scale);
}

fn iq3_xxs(block: u32, i: u32) -> Chunk {
    let magnitudes = entries_of_four(bytes_of(u16_at(block + 2u + i / 4u)).xy);
    return with_word(magnitudes, u32_at(block + 66u + i / 32u * 4u), block, i, 0.5);
}

fn iq3_s(block: u32, i: u32) -> Chunk {
    let high = field(byte_at(block + 66u + i / 32u), i / 8u % 4u, 2u);
    let codes = bytes_of(u16_at(block + 2u + i / 4u)).xy + 256u * vec2(high & 1u, high >> 1u);
    let scale = 2.0 * group_scale(block, nibble_at(block + 106u, i / 32u));
    return with_signs(entries_of_four(codes), byte_at(block + 74u + i / 8u), scale);
}

// Turns the low nibble of each byte into its level.
fn four_levels(word: u32) -> u32 {
    let codes = bytes_of(word & 0x0F0F0F0Fu);
    let odd = (codes & vec4(4u)) != vec4(0u);
    let lower = select(vec4(codebook[0]), vec4(codebook[1]), odd);
    let upper = select(vec4(codebook[2]), vec4(codebook[3]), odd);
    let levels = select(lower, upper, codes >= vec4(8u)) >> (codes % 4u * 8u);
    return dot(levels & vec4(0xFFu), vec4(1u, 0x100u, 0x10000u, 0x1000000u));
}

fn levels(place: u32, i: u32) -> Codes {
    let words = eight_bytes(place + i / 32u * 16u + i % 16u) >> vec2(i / 16u % 2u * 4u);
    return signed_bytes(vec2(four_levels(words.x), four_levels(words.y)));
}

fn iq4_nl(block: u32, i: u32) -> Chunk {
    return centred(levels(block + 2u, i), 0.0, f16_at(block));
}

fn iq4_xs(block: u32, i: u32) -> Chunk {
    let code = nibble_at(block + 4u, i / 32u) + 16u * field(u16_at(block + 2u), i / 32u, 2u);
    return centred(levels(block + 8u, i), 0.0, f16_at(block) * f32(i32(code) - 32));
}
