// Blocks of 256, in groups of 16 or 32 whose scales are small multiples of an f16. Codes are kept in planes
// of 1, 2 or 4 bits, where 32 consecutive codes take the same bits of 32 consecutive bytes.

fn plane(place: u32, i: u32, bits: u32) -> Codes {
    let bit = i / 32u * bits;
    return fields(place + bit / 8u * 32u + i % 32u, bit % 8u, bits);
}

fn q2_k(block: u32, i: u32) -> Chunk {
    let both = byte_at(block + i / 16u);
    let minimum = f16_at(block + 82u) * f32(both >> 4u);
    return biased(plane(block + 16u, i, 2u), f16_at(block + 80u) * f32(both & 15u), -minimum);
}

fn q3_k(block: u32, i: u32) -> Chunk {
    let group = i / 16u;
    let low = field(byte_at(block + 96u + group % 8u), group / 8u, 4u);
    let high = field(byte_at(block + 104u + group % 4u), group / 4u, 2u);
    let scale = f16_at(block + 108u) * f32(i32(low + 16u * high) - 32);
    return centred(plane(block + 32u, i, 2u) + 4.0 * plane(block, i, 1u), 4.0, scale);
}

// Q4_K and Q5_K start with two f16, then three words that hold eight scales and eight minimums of six bits.
fn with_six_bit_factors(codes: Codes, block: u32, group: u32) -> Chunk {
    let word = block / 4u;
    let head = vec4(blocks[word], blocks[word + 1u], blocks[word + 2u], blocks[word + 3u]);
    let bytes = (head.yzw >> vec3(group % 4u * 8u)) & vec3(0xFFu);
    let later = ((bytes.xy >> vec2(6u)) << vec2(4u)) | vec2(bytes.z & 15u, bytes.z >> 4u);
    let steps = widen(vec2(head.x & 0xFFFFu, head.x >> 16u).xyxy).xy;
    let factors = steps * vec2<f32>(select(bytes.xy & vec2(63u), later, group >= 4u));
    return biased(codes, factors.x, -factors.y);
}

fn q4_k(block: u32, i: u32) -> Chunk {
    return with_six_bit_factors(plane(block + 16u, i, 4u), block, i / 32u);
}

fn q5_k(block: u32, i: u32) -> Chunk {
    return with_six_bit_factors(plane(block + 48u, i, 4u) + 16.0 * plane(block + 16u, i, 1u), block, i / 32u);
}

fn q6_k(block: u32, i: u32) -> Chunk {
    // Its nibbles alone come in runs of 64.
    let low = fields(block + i / 128u * 64u + i % 64u, i / 64u % 2u * 4u, 4u);
    let scale = f16_at(block + 208u) * f32(i32(byte_at(block + 192u + i / 16u) ^ 128u) - 128);
    return centred(low + 16.0 * plane(block + 128u, i, 2u), 32.0, scale);
}
