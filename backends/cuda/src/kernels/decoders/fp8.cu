// E4M3 codes in rows padded to whole chunks. A row has a scale for every `p.group` values.

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    const unsigned tiles = (p.depth + p.group - 1) / p.group;
    const float scale = factor(p, planes.plane[1], row * tiles + chunk * CHUNK / p.group);
    const unsigned index = row * chunks_in_row(p) + chunk;
    const auto codes = static_cast<const unsigned long long*>(planes.plane[0])[index];
    Chunk out;
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) out.value[i] = e4m3(static_cast<unsigned>(codes >> 8 * i)) * scale;
    return out;
}
