// Blocks of 32, each of which is a span. The first plane has their 16 or 32 bytes of codes. The second has what comes
// before those: an f16 scale, in Q4_1 and Q5_1 an f16 minimum, and in Q5_0 and Q5_1 the codes' fifth bits.

enum Format { q4_0, q4_1, q5_0, q5_1, q8_0 };

constexpr unsigned SPAN = 4, RUN = 4, GAP = 2;
constexpr bool HAS_SCALE = true, HAS_BIAS = FORMAT == q4_1 || FORMAT == q5_1;
constexpr unsigned LOADS = BLOCK_BYTES / 16, HALVES = BLOCK_BYTES % 16 / 2;

struct Packed {
    unsigned codes[4 * LOADS], head[HALVES];
};

__device__ inline Packed load(const Parameters& p, const Planes& planes, Spot spot) {
    const unsigned block = spot.index;
    Packed out;
#pragma unroll
    for (unsigned i = 0; i < LOADS; i++) {
        const Words codes = (static_cast<const Words*>(planes.plane[0]) + block * LOADS)[i];
#pragma unroll
        for (unsigned k = 0; k < 4; k++) out.codes[4 * i + k] = codes.word[k];
    }
#pragma unroll
    for (unsigned i = 0; i < HALVES; i++) {
        out.head[i] = (static_cast<const unsigned short*>(planes.plane[1]) + block * HALVES)[i];
    }
    return out;
}

// The nibbles from bit `shift` of four bytes, each under one of the low four bits of `fifths`.
__device__ inline unsigned five_bits(unsigned word, unsigned shift, unsigned fifths) {
    return (word >> shift & 0x0F0F0F0F) | ((fifths & 15) * 0x02040810 & 0x10101010);
}

__device__ inline Chunk codes(const Packed& packed, unsigned i) {
    const unsigned word = 2 * i % (4 * LOADS), first = packed.codes[word], second = packed.codes[word + 1];
    if (FORMAT == q8_0) return codes_in_bytes<8>(first ^ 0x80808080, second ^ 0x80808080, 0, 128);
    // The low nibbles are the first 16 codes, and the high ones the rest.
    const unsigned shift = i / 2 * 4;
    if (FORMAT == q4_0 || FORMAT == q4_1) return codes_in_bytes<4>(first, second, shift, HAS_BIAS ? 0 : 8);
    const unsigned fifths = packed.head[(1 + HAS_BIAS + i / 2) % HALVES] >> i % 2 * 8;
    return codes_in_bytes<5>(five_bits(first, shift, fifths), five_bits(second, shift, fifths >> 4), 0, HAS_BIAS ? 0 : 16);
}

__device__ inline Factors factors(const Packed& packed, unsigned) {
    return {widen_f16(packed.head[0]), widen_f16(packed.head[HAS_BIAS]), packed.head[0]};
}
