// E4M3 codes in rows padded to whole chunks. A row has a scale for every `p.group` values.

@group(0) @binding(4) var<storage> codes: array<vec2<u32>>;
@group(0) @binding(5) var<storage> scales: array<u32>;

fn tile_scale(index: u32) -> f32 {
    if p.stored == F32 {
        return bitcast<f32>(scales[index]);
    }
    return widen(vec4((scales[index / 2u] >> (index % 2u * 16u)) & 0xFFFFu)).x;
}

fn four_values(word: u32, scale: f32) -> vec4<f32> {
    let bytes = bytes_of(word);
    return nan_where(e4m3(bytes) * scale, is_e4m3_nan(bytes));
}

fn decode(row: u32, chunk: u32) -> Chunk {
    let words = codes[row * chunks_in_row() + chunk];
    let scale = tile_scale(row * ((p.depth + p.group - 1u) / p.group) + 8u * chunk / p.group);
    return Chunk(four_values(words.x, scale), four_values(words.y, scale));
}
