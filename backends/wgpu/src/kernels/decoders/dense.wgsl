// f32, f16 or bf16 values, in rows padded to whole chunks. The host appends STORED.

@group(0) @binding(4) var<storage> values: array<vec4<u32>>;

const SPAN = 1u;
const GAP = 2u;

alias Packed = Chunk;

fn weights(packed: Packed, i: u32) -> Chunk {
    return packed;
}

fn load(row: u32, span: u32) -> Packed {
    let index = row * chunks_in_row() + span;
    if STORED == F32 {
        return Chunk(bitcast<vec4<f32>>(values[2u * index]), bitcast<vec4<f32>>(values[2u * index + 1u]));
    }
    let pairs = values[index];
    let shifts = vec4(0u, 16u, 0u, 16u);
    let mask = vec4(0xFFFFu);
    return Chunk(widen_from(STORED, (pairs.xxyy >> shifts) & mask), widen_from(STORED, (pairs.zzww >> shifts) & mask));
}
