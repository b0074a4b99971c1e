// bitsandbytes' NF4 and FP4: one of 16 levels times the scale of a block of `p.group` values. The matrix is one
// sequence, with the high nibble of a byte first.

// The third plane. It ends with `nested_block` if that is 0, and else goes on with a code for each block.
struct Extras {
    float levels[16];
    unsigned skipped_values, nested_block, skipped_blocks;
    float nested_offset, nested_levels[256];
};

__device__ inline float block_scale(const Extras* extras, const float* scales, unsigned block) {
    if (extras->nested_block == 0) return scales[block];
    const float level = extras->nested_levels[reinterpret_cast<const unsigned char*>(extras + 1)[block]];
    return level * scales[(extras->skipped_blocks + block) / extras->nested_block] + extras->nested_offset;
}

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    const Extras* extras = static_cast<const Extras*>(planes.plane[2]);
    Chunk out = {};
    float scale = 0.0f;
    for (unsigned i = 0; i < CHUNK && chunk * CHUNK + i < p.depth; i++) {
        const unsigned index = extras->skipped_values + row * p.depth + chunk * CHUNK + i;
        if (i == 0 || index % p.group == 0) {
            scale = block_scale(extras, static_cast<const float*>(planes.plane[1]), index / p.group);
        }
        const unsigned byte = static_cast<const unsigned char*>(planes.plane[0])[index / 2];
        out.value[i] = extras->levels[index % 2 ? byte & 15 : byte >> 4] * scale;
    }
    return out;
}
