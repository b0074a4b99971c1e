// Q4_K and Q5_K: blocks of 256, in groups of 32. A block starts with two f16, then three words that hold eight scales
// and eight minimums of six bits. In Q5_K, 32 bytes of fifth bits follow. Then each 32 bytes hold two groups, one in
// the low nibbles and one in the high ones. A span is 16 of those bytes.

enum Format { q4_k, q5_k };

constexpr unsigned SPAN = 4, RUN = 2, GAP = 4;
constexpr bool HAS_SCALE = true, HAS_BIAS = true;

struct Packed {
    unsigned nibbles[4];
    // The two f16, and a byte for each of the two groups' scales and then for their minimums.
    unsigned steps, six_bits;
    // Bits 4 and 5 of each byte are the fifth bits of the low nibble and of the high one.
    unsigned fifths[FORMAT == q5_k ? 4 : 1];
};

// The scales (0) or the minimums (1) of a group and the next, in the low bits of two bytes. Groups 4 to 7 keep their
// top two bits above the six of groups 0 to 3.
__device__ inline unsigned two_factors(const Words& head, unsigned which, unsigned group) {
    const unsigned first = head.word[1 + which];
    const unsigned later = (first >> 2 & 0x30303030) | (head.word[3] >> 4 * which & 0x0F0F0F0F);
    return (group < 4 ? first : later) >> group % 4 * 8 & 0xFFFF;
}

__device__ inline Packed load(const Parameters& p, const Planes& planes, Spot spot) {
    constexpr unsigned LOADS = BLOCK_BYTES / 16;
    const Words* block = static_cast<const Words*>(planes.plane[0]) + spot.index / 8 * LOADS;
    const Words head = block[0], nibbles = block[LOADS - 8 + spot.index % 8];
    const unsigned group = spot.span & 6;
    Packed out = {{}, head.word[0], two_factors(head, 0, group) | two_factors(head, 1, group) << 16, {}};
#pragma unroll
    for (unsigned i = 0; i < 4; i++) out.nibbles[i] = nibbles.word[i];
    if constexpr (FORMAT == q5_k) {
        const Words fifths = block[1 + spot.span % 2];
#pragma unroll
        for (unsigned i = 0; i < sizeof(out.fifths) / 4; i++) out.fifths[i] = fifths.word[i] >> group << 4;
    }
    return out;
}

__device__ inline Chunk codes(const Packed& packed, unsigned i) {
    const unsigned word = i % 2 * 2, half = i / 2;
    if (FORMAT == q4_k) return codes_in_bytes<4>(packed.nibbles[word], packed.nibbles[word + 1], 4 * half, 0);
    const auto five_bits = [&](unsigned k) {
        return (packed.nibbles[k] >> 4 * half & 0x0F0F0F0F) | (packed.fifths[k] >> half & 0x10101010);
    };
    return codes_in_bytes<5>(five_bits(word), five_bits(word + 1), 0, 0);
}

__device__ inline Factors factors(const Packed& packed, unsigned i) {
    return {widen_f16(packed.steps) * code_at<6>(packed.six_bits, i / 2 * 8, 0),
            -widen_f16(packed.steps >> 16) * code_at<6>(packed.six_bits, 16 + i / 2 * 8, 0), packed.six_bits};
}
