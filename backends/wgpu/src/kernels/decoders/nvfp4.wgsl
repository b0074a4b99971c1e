// E2M1 codes in the order of their values, an E4M3 scale for each 16, and one scale for the matrix.

struct GlobalScale {
    value: f32,
    divides: u32,
}

@group(0) @binding(4) var<storage> codes: array<u32>;
@group(0) @binding(5) var<storage> scales: array<u32>;
@group(0) @binding(6) var<storage> whole: GlobalScale;

fn decode(row: u32, chunk: u32) -> Chunk {
    let index = row * chunks_in_row() + chunk;
    let byte = vec4(bytes_of(scales[index / 8u])[index / 2u % 4u]);
    let own = e4m3(byte);
    let scale = nan_where(select(own * whole.value, own / whole.value, whole.divides == 1u), is_e4m3_nan(byte));
    let word = vec4(codes[index]);
    let shifts = vec4(0u, 4u, 8u, 12u);
    return Chunk(e2m1((word >> shifts) & vec4(15u)) * scale, e2m1((word >> (shifts + 16u)) & vec4(15u)) * scale);
}
