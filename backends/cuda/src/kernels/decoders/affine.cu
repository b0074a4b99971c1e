// MLX's affine quantization: code · scale + bias, with the codes in one stream, low bits first.

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    const unsigned index = row * chunks_in_row(p) + chunk;
    // Eight codes take `bits` bytes. The next word is read only if they reach it, as it may not exist.
    const unsigned byte = index * p.bits;
    const unsigned* words = static_cast<const unsigned*>(planes.plane[0]) + byte / 4;
    const unsigned long long next = byte % 4 + p.bits > 4 ? words[1] : 0;
    const unsigned long long stream = (next << 32 | words[0]) >> (byte % 4 * 8);

    const unsigned group = index / (p.group / CHUNK);
    const float scale = factor(p, planes.plane[1], group), bias = factor(p, planes.plane[2], group);
    Chunk out;
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) {
        const unsigned code = static_cast<unsigned>(stream >> (i * p.bits)) & ((1u << p.bits) - 1);
        out.value[i] = fmaf(static_cast<float>(code), scale, bias);
    }
    return out;
}
