// Q2_K and Q3_K: blocks of 256, in groups of 16 whose scales are small multiples of an f16. Codes are kept in planes
// of 1 or 2 bits, where 32 consecutive codes take the same bits of 32 consecutive bytes.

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
