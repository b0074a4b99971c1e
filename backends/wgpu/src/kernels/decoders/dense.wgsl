// f32, f16 or bf16 values, in rows padded to whole chunks.

@group(0) @binding(4) var<storage> values: array<vec4<u32>>;

fn decode(row: u32, chunk: u32) -> Chunk {
    let index = row * chunks_in_row() + chunk;
    if p.stored == F32 {
        return Chunk(bitcast<vec4<f32>>(values[2u * index]), bitcast<vec4<f32>>(values[2u * index + 1u]));
    }
    let pairs = values[index];
    let shifts = vec4(0u, 16u, 0u, 16u);
    let mask = vec4(0xFFFFu);
    return Chunk(widen((pairs.xxyy >> shifts) & mask), widen((pairs.zzww >> shifts) & mask));
}
