// f32, f16 or bf16 values, in rows padded to whole chunks.

// The alignment makes each copy one 128-bit load.
struct alignas(16) Words {
    unsigned word[4];
};

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    const Words* values = static_cast<const Words*>(planes.plane[0]);
    const unsigned index = row * chunks_in_row(p) + chunk;
    Chunk out;
    if (p.stored == F32) {
        const Words low = values[2 * index], high = values[2 * index + 1];
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            out.value[i] = __uint_as_float(low.word[i]);
            out.value[4 + i] = __uint_as_float(high.word[i]);
        }
    } else {
        const Words pairs = values[index];
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            out.value[2 * i] = widen(p, pairs.word[i] & 0xFFFF);
            out.value[2 * i + 1] = widen(p, pairs.word[i] >> 16);
        }
    }
    return out;
}
