// f32, f16 or bf16 values, in rows padded to whole chunks. The host defines STORED.

#define DENSE

constexpr unsigned SPAN = 1, RUN = 1, GAP = 2;
constexpr bool HAS_SCALE = false, HAS_BIAS = false;
constexpr unsigned LOADS = STORED == F32 ? 2 : 1;

struct Packed {
    Words values[LOADS];
};

__device__ inline Packed load(const Parameters& p, const Planes& planes, Spot spot) {
    return static_cast<const Packed*>(planes.plane[0])[spot.index];
}

__device__ inline Chunk codes(const Packed& packed, unsigned) {
    Chunk out;
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) {
        const unsigned index = i * LOADS / 2, word = packed.values[index / 4].word[index % 4];
        out.value[i] = STORED == F32 ? __uint_as_float(word) : widen(STORED, word >> i % 2 * 16);
    }
    return out;
}

__device__ inline Factors factors(const Packed&, unsigned) { return {}; }
