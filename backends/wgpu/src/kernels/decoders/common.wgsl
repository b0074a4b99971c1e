// What the decoders of all weight formats share.
//
// A row is made of chunks, each of 8 consecutive values. A thread loads one span of it at once, and then decodes the
// span's chunks one by one. A decoder defines:
//
//     SPAN                  The chunks in a span, which are 1 or 4.
//     GAP                   How far a span's second pair of chunks is from its first, so 2 if they adjoin.
//     load(row, span)       The span's codes and scales, as a `Packed`.
//     weights(packed, i)    The values in its chunk `i`.
//
// Most decoders define only `fn decode(row: u32, chunk: u32) -> Chunk`, from which `chunks.wgsl` makes the rest.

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

// Bytes 0 to 7 of the words for an even `i`, and bytes 8 to 15 for an odd one.
fn half_of(words: vec4<u32>, i: u32) -> vec2<u32> {
    return select(words.xy, words.zw, i % 2u == 1u);
}

// scale · code + bias, for the codes in eight bytes.
fn of_bytes(codes: vec2<u32>, scale: f32, bias: f32) -> Chunk {
    let low = fma(vec4<f32>(bytes_of(codes.x)), vec4(scale), vec4(bias));
    return Chunk(low, fma(vec4<f32>(bytes_of(codes.y)), vec4(scale), vec4(bias)));
}

// Widens 16-bit values of the stored precision.
fn widen(halves: vec4<u32>) -> vec4<f32> {
    return widen_from(p.stored, halves);
}

// The same for any precision. `unpack2x16float` may flush subnormals.
fn widen_from(stored: u32, halves: vec4<u32>) -> vec4<f32> {
    if stored == BF16 {
        return bitcast<vec4<f32>>(halves << vec4(16u));
    }
    let magnitude = halves & vec4(0x7FFFu);
    let rebias = select(vec4(0x38000000u), vec4(0x70000000u), magnitude >= vec4(0x7C00u));
    let normal = (magnitude << vec4(13u)) + rebias;
    let subnormal = bitcast<vec4<u32>>(vec4<f32>(magnitude) * 0x1p-24f);
    let signs = (halves & vec4(0x8000u)) << vec4(16u);
    return bitcast<vec4<f32>>(signs | select(normal, subnormal, magnitude < vec4(0x400u)));
}
