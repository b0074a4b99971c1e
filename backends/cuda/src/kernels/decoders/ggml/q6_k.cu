// Q6_K: blocks of 256, in groups of 16. The first plane has a block's 128 bytes of nibbles, 64 bytes of the two bits
// above those, and 16 signed scales. The second has its f16.
//
// Each 64 bytes of nibbles hold 128 codes, the first 64 in the low nibbles. A span is 16 of those bytes. The top bits
// of those 128 codes are in 32 bytes, where each run of 32 codes takes the next two bits of every byte.

constexpr unsigned SPAN = 4, RUN = 2, GAP = 8;
constexpr bool HAS_SCALE = true, HAS_BIAS = false;

struct Packed {
    Words nibbles, tops;
    // Where the top bits of the low nibbles are in their bytes.
    unsigned shift;
    unsigned step;
    int scales[2];
};

__device__ inline Packed load(const Parameters& p, const Planes& planes, Spot spot) {
    const unsigned index = spot.index / 8, span = spot.span, half = span / 4 % 2;
    const Words* block = static_cast<const Words*>(planes.plane[0]) + index * 13;
    const signed char* scales = reinterpret_cast<const signed char*>(block + 12) + 8 * half + span % 4;
    return {block[span % 8], block[8 + 2 * half + span % 2], span & 2,
            static_cast<const unsigned short*>(planes.plane[1])[index], {scales[0], scales[4]}};
}

// Four codes, one in each byte.
__device__ inline unsigned six_bits(const Packed& packed, unsigned word, unsigned half) {
    const unsigned tops = packed.tops.word[word] >> packed.shift << (4 - 4 * half);
    return (packed.nibbles.word[word] >> 4 * half & 0x0F0F0F0F) | (tops & 0x30303030);
}

__device__ inline Chunk codes(const Packed& packed, unsigned i) {
    return codes_in_bytes<6>(six_bits(packed, i % 2 * 2, i / 2), six_bits(packed, i % 2 * 2 + 1, i / 2), 0, 32);
}

__device__ inline Factors factors(const Packed& packed, unsigned i) {
    return {widen_f16(packed.step) * packed.scales[i / 2], 0.0f, packed.step | packed.scales[0]};
}
