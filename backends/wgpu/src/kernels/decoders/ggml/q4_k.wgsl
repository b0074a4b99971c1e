// Q4_K and Q5_K: blocks of 256, in groups of 32. A block starts with two f16, then three words that hold eight scales
// and eight minimums of six bits. In Q5_K, 32 bytes of fifth bits follow. Then each 32 bytes hold two groups, one in
// the low nibbles and one in the high ones. A span is 16 of those bytes. The host appends FORMAT and BLOCK_BYTES.

@group(0) @binding(4) var<storage> blocks: array<vec4<u32>>;

const Q4_K = 0u;
const Q5_K = 1u;

const SPAN = 4u;
const GAP = 4u;

struct Packed {
    // A byte for each code of the first group, and of the second.
    first: vec4<u32>,
    second: vec4<u32>,
    // The scale and the minimum of the first group, and of the second.
    factors: vec4<f32>,
}

fn load(row: u32, span: u32) -> Packed {
    const LOADS = BLOCK_BYTES / 16u;
    let block = (row * (p.depth / 256u) + span / 8u) * LOADS;
    let head = blocks[block];
    let nibbles = blocks[block + LOADS - 8u + span % 8u];
    let group = span & 6u;

    // Groups 4 to 7 keep their top two bits above the six of groups 0 to 3.
    let later = ((head.yz >> vec2(2u)) & vec2(0x30303030u)) | ((head.ww >> vec2(0u, 4u)) & vec2(0x0F0F0F0Fu));
    let bytes = select(head.yz, later, group >= 4u) >> vec2(group % 4u * 8u);
    let steps = widen_from(F16, vec2(head.x & 0xFFFFu, head.x >> 16u).xyxy);
    let factors = steps * vec4<f32>((bytes.xyxy >> vec4(0u, 0u, 8u, 8u)) & vec4(63u));

    var fifths = vec4(0u);
    if FORMAT == Q5_K {
        fifths = blocks[block + 1u + span % 2u] >> vec4(group);
    }
    let first = (nibbles & vec4(0x0F0F0F0Fu)) | ((fifths << vec4(4u)) & vec4(0x10101010u));
    let second = ((nibbles >> vec4(4u)) & vec4(0x0F0F0F0Fu)) | ((fifths << vec4(3u)) & vec4(0x10101010u));
    return Packed(first, second, factors);
}

fn weights(packed: Packed, i: u32) -> Chunk {
    let factors = select(packed.factors.xy, packed.factors.zw, i >= 2u);
    return of_bytes(half_of(select(packed.first, packed.second, i >= 2u), i), factors.x, -factors.y);
}
