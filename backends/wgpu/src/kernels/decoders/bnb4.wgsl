// bitsandbytes' NF4 and FP4: one of 16 levels times the scale of a block of `p.group` values. The matrix is one
// sequence, with the high nibble of a byte first.

@group(0) @binding(4) var<storage> codes: array<u32>;
@group(0) @binding(5) var<storage> scales: array<f32>;
@group(0) @binding(6) var<storage> extras: array<u32>;

// What the words of `extras` hold after the 16 levels. It ends with NESTED_BLOCK if that is 0.
const SKIPPED_VALUES = 16u;
const NESTED_BLOCK = 17u;
const SKIPPED_BLOCKS = 18u;
const NESTED_OFFSET = 19u;
const NESTED_LEVELS = 20u;
const NESTED_CODES = 276u;

fn block_scale(block: u32) -> f32 {
    if extras[NESTED_BLOCK] == 0u {
        return scales[block];
    }
    let code = bytes_of(extras[NESTED_CODES + block / 4u])[block % 4u];
    let scale = scales[(extras[SKIPPED_BLOCKS] + block) / extras[NESTED_BLOCK]];
    return bitcast<f32>(extras[NESTED_LEVELS + code]) * scale + bitcast<f32>(extras[NESTED_OFFSET]);
}

fn decode(row: u32, chunk: u32) -> Chunk {
    let first = extras[SKIPPED_VALUES] + row * p.depth + 8u * chunk;
    var v: array<f32, 8>;
    var scale = 0.0;
    for (var i = 0u; i < min(8u, p.depth - 8u * chunk); i++) {
        let index = first + i;
        if i == 0u || index % p.group == 0u {
            scale = block_scale(index / p.group);
        }
        let code = (codes[index / 8u] >> (((index % 8u) ^ 1u) * 4u)) & 15u;
        v[i] = bitcast<f32>(extras[code]) * scale;
    }
    return Chunk(vec4(v[0], v[1], v[2], v[3]), vec4(v[4], v[5], v[6], v[7]));
}
