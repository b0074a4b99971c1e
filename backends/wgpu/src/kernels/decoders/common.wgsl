// A decoder defines `fn decode(row: u32, chunk: u32) -> Chunk`: values 8·chunk to 8·chunk + 7 of a row.

struct Chunk {
    low: vec4<f32>,
    high: vec4<f32>,
}

fn chunks_in_row() -> u32 {
    return (p.depth + 7u) / 8u;
}

// The 32 bits from bit `shift` of two words, for a shift of up to 32. WGSL takes shifts modulo 32.
fn bits_from(words: vec2<u32>, shift: u32) -> u32 {
    let joined = (words.x >> shift) | (words.y << (32u - shift));
    return select(select(joined, words.x, shift == 0u), words.y, shift == 32u);
}

fn bytes_of(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xFFu);
}

// Widens 16-bit values of the stored precision. `unpack2x16float` may flush subnormals.
fn widen(halves: vec4<u32>) -> vec4<f32> {
    if p.stored == BF16 {
        return bitcast<vec4<f32>>(halves << vec4(16u));
    }
    let magnitude = halves & vec4(0x7FFFu);
    let rebias = select(vec4(0x38000000u), vec4(0x70000000u), magnitude >= vec4(0x7C00u));
    let normal = (magnitude << vec4(13u)) + rebias;
    let subnormal = bitcast<vec4<u32>>(vec4<f32>(magnitude) * 0x1p-24f);
    let signs = (halves & vec4(0x8000u)) << vec4(16u);
    return bitcast<vec4<f32>>(signs | select(normal, subnormal, magnitude < vec4(0x400u)));
}
