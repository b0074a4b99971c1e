// A decoder defines `fn decode(row: u32, chunk: u32) -> Chunk`: values 8·chunk to 8·chunk + 7 of a row.

struct Chunk {
    low: vec4<f32>,
    high: vec4<f32>,
}

fn chunks_in_row() -> u32 {
    return (p.depth + 7u) / 8u;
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
