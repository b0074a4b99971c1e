// E2M1 codes in the order of their values, an E4M3 scale for each 16, and one scale for the matrix.

struct GlobalScale {
    float value;
    unsigned divides;
};

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    const unsigned index = row * chunks_in_row(p) + chunk;
    const unsigned word = static_cast<const unsigned*>(planes.plane[0])[index];
    const float own = e4m3(static_cast<const unsigned char*>(planes.plane[1])[index / 2]);
    const GlobalScale whole = *static_cast<const GlobalScale*>(planes.plane[2]);
    const float scale = whole.divides ? own / whole.value : own * whole.value;
    Chunk out;
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) out.value[i] = e2m1(word >> 4 * i) * scale;
    return out;
}
