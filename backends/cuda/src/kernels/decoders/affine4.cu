// MLX's usual quantization: codes of 4 bits, low bits first, and a 16-bit scale and bias for each group. The host
// defines STORED as their precision.

constexpr unsigned SPAN = 4, RUN = 4, GAP = 2;
constexpr bool HAS_SCALE = true, HAS_BIAS = true;

struct Packed {
    unsigned nibbles[4], scale, bias;
};

__device__ inline Packed load(const Parameters& p, const Planes& planes, Spot spot) {
    // A group has 32, 64 or 128 values, so 1, 2 or 4 spans.
    const unsigned group = spot.index >> p.group / 64;
    const Words codes = static_cast<const Words*>(planes.plane[0])[spot.index];
    return {{codes.word[0], codes.word[1], codes.word[2], codes.word[3]},
            static_cast<const unsigned short*>(planes.plane[1])[group],
            static_cast<const unsigned short*>(planes.plane[2])[group]};
}

__device__ inline Chunk codes(const Packed& packed, unsigned i) {
    Chunk out;
#pragma unroll
    for (unsigned k = 0; k < CHUNK; k++) out.value[k] = code_at<4>(packed.nibbles[i], 4 * k, 0);
    return out;
}

__device__ inline Factors factors(const Packed& packed, unsigned) {
    return {widen(STORED, packed.scale), widen(STORED, packed.bias), packed.scale | packed.bias};
}
