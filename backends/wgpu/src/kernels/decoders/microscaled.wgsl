// MLX's floating-point modes, with codes in the order of their values. Each mode has a function of its name,
// which takes the index of a chunk in the whole matrix. The host appends it as `decode_chunk`.

@group(0) @binding(4) var<storage> codes: array<u32>;
@group(0) @binding(5) var<storage> scales: array<u32>;

fn decode(row: u32, chunk: u32) -> Chunk {
    return decode_chunk(row * chunks_in_row() + chunk);
}

fn scale_byte(group: u32) -> u32 {
    return (scales[group / 4u] >> (group % 4u * 8u)) & 0xFFu;
}

// The four nibbles in the low half of a word.
fn nibble_values(word: u32) -> vec4<f32> {
    return e2m1((vec4(word) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u));
}

fn under_e8m0(values: vec4<f32>, scale: u32) -> vec4<f32> {
    return nan_where(times_e8m0(values, scale), vec4(scale == 255u));
}

fn mxfp4(index: u32) -> Chunk {
    let word = codes[index];
    let scale = scale_byte(index / 4u);
    return Chunk(under_e8m0(nibble_values(word), scale), under_e8m0(nibble_values(word >> 16u), scale));
}

fn mxfp8_word(word: u32, scale: u32) -> vec4<f32> {
    return nan_where(under_e8m0(e4m3(bytes_of(word)), scale), is_e4m3_nan(bytes_of(word)));
}

fn mxfp8(index: u32) -> Chunk {
    let scale = scale_byte(index / 4u);
    return Chunk(mxfp8_word(codes[2u * index], scale), mxfp8_word(codes[2u * index + 1u], scale));
}

fn nvfp4(index: u32) -> Chunk {
    let word = codes[index];
    let byte = vec4(scale_byte(index / 2u));
    let scale = nan_where(e4m3(byte), is_e4m3_nan(byte));
    return Chunk(nibble_values(word) * scale, nibble_values(word >> 16u) * scale);
}
