// Blocks of 32. The low nibbles of 16 bytes are the first 16 codes, and the high nibbles the rest.

fn nibbles(place: u32, i: u32) -> Codes {
    return fields(place + i % 16u, i / 16u * 4u, 4u);
}

// Four bytes of fifth bits, then the nibbles.
fn five_bits(place: u32, i: u32) -> Codes {
    return nibbles(place + 4u, i) + 16.0 * flags(byte_at(place + i / 8u));
}

fn q4_0(block: u32, i: u32) -> Chunk {
    return centred(nibbles(block + 2u, i), 8.0, f16_at(block));
}

fn q4_1(block: u32, i: u32) -> Chunk {
    return biased(nibbles(block + 4u, i), f16_at(block), f16_at(block + 2u));
}

fn q5_0(block: u32, i: u32) -> Chunk {
    return centred(five_bits(block + 2u, i), 16.0, f16_at(block));
}

fn q5_1(block: u32, i: u32) -> Chunk {
    return biased(five_bits(block + 4u, i), f16_at(block), f16_at(block + 2u));
}

fn q8_0(block: u32, i: u32) -> Chunk {
    return centred(signed_bytes(eight_bytes(block + 2u + i)), 0.0, f16_at(block));
}
