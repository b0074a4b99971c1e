// MLX's affine quantization: code · scale + bias, with the codes in one stream, low bits first.

@group(0) @binding(4) var<storage> codes: array<u32>;
@group(0) @binding(5) var<storage> scales: array<u32>;
@group(0) @binding(6) var<storage> biases: array<u32>;

fn four_codes(stream: u32) -> vec4<f32> {
    return vec4<f32>((vec4(stream) >> (vec4(0u, 1u, 2u, 3u) * p.bits)) & vec4((1u << p.bits) - 1u));
}

fn scale_and_bias(group: u32) -> vec2<f32> {
    let index = select(group / 2u, group, p.stored == F32);
    let words = vec2(scales[index], biases[index]);
    if p.stored == F32 {
        return bitcast<vec2<f32>>(words);
    }
    return widen((words.xyxy >> vec4(group % 2u * 16u)) & vec4(0xFFFFu)).xy;
}

fn decode(row: u32, chunk: u32) -> Chunk {
    let index = row * chunks_in_row() + chunk;
    // Eight codes take `bits` bytes, which lie in at most two words.
    let byte = index * p.bits;
    let words = vec2(codes[byte / 4u], codes[(byte + p.bits - 1u) / 4u]);
    let shift = byte % 4u * 8u;
    let stream = vec2(bits_from(words, shift), words.y >> shift);
    let factors = scale_and_bias(index >> (firstTrailingBit(p.group) - 3u));
    return Chunk(
        fma(four_codes(stream.x), factors.xxxx, factors.yyyy),
        fma(four_codes(bits_from(stream, 4u * p.bits)), factors.xxxx, factors.yyyy),
    );
}
