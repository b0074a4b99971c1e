// E2M1 codes under a scale of one byte. The low nibbles of a group's bytes come before the high ones.

fn fp4_codes(place: u32, shift: u32) -> Codes {
    let words = (eight_bytes(place) >> vec2(shift)) & vec2(0x0F0F0F0Fu);
    return Codes(e2m1(bytes_of(words.x)), e2m1(bytes_of(words.y)));
}

fn mxfp4(block: u32, i: u32) -> Chunk {
    let codes = fp4_codes(block + 1u + i % 16u, i / 16u * 4u);
    let scale = byte_at(block);
    return Chunk(times_e8m0(codes[0], scale), times_e8m0(codes[1], scale));
}

fn nvfp4(block: u32, i: u32) -> Chunk {
    let byte = byte_at(block + i / 16u);
    // ggml ignores the scale's sign, and reads NaN as zero.
    let scale = select(e4m3(vec4(byte & 0x7Fu)).x, 0.0, byte == 0x7Fu);
    return centred(fp4_codes(block + 4u + i / 16u * 8u, i / 8u % 2u * 4u), 0.0, scale);
}
