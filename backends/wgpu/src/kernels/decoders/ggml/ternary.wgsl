// The formats for ternary and binary models. A TQ block has 256 codes of 0, 1 or 2, which stand for −1, 0 and 1,
// then an f16 scale.

// Four values from `i` on. Runs of 32, 16 and 4 bytes hold 5, 5 and 4 digits a byte, as a fraction in base 3.
fn four_digits(block: u32, i: u32) -> vec4<f32> {
    // A run's first value, its first byte, and the logarithm of its length.
    let later = select(vec3(160u, 32u, 4u), vec3(240u, 48u, 2u), i >= 240u);
    let run = select(vec3(0u, 0u, 5u), later, i >= 160u);
    let digit = (i - run.x) >> run.z;
    let power = select(field(0x1B090301u, digit, 8u), 81u, digit == 4u);
    let bytes = bytes_of(u32_at(block + run.y + field(i - run.x, 0u, run.z)));
    return vec4<f32>((((bytes * power) & vec4(0xFFu)) * 3u) >> vec4(8u));
}

fn tq1_0(block: u32, i: u32) -> Chunk {
    return centred(Codes(four_digits(block, i), four_digits(block, i + 4u)), 1.0, f16_at(block + 52u));
}

fn tq2_0(block: u32, i: u32) -> Chunk {
    return centred(fields(block + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, 2u), 1.0, f16_at(block + 64u));
}

// An f16 scale, then 128 bits, which stand for −1 and 1.
fn q1_0(block: u32, i: u32) -> Chunk {
    return centred(2.0 * flags(byte_at(block + 2u + i / 8u)), 1.0, f16_at(block));
}

// An f16 scale, then 64 codes of two bits, lowest first, which stand for −1, 0, 1 and 2.
fn q2_0(block: u32, i: u32) -> Chunk {
    let low = vec4(u16_at(block + 2u + i / 4u)) >> vec4(0u, 2u, 4u, 6u);
    let codes = Codes(vec4<f32>(low & vec4(3u)), vec4<f32>((low >> vec4(8u)) & vec4(3u)));
    return centred(codes, 1.0, f16_at(block));
}
