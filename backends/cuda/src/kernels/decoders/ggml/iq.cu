// Formats whose codes select entries of a codebook: of eight values in IQ1 and IQ2, four in IQ3, one in IQ4.

// The scale of a group, from the f16 that starts the block.
__device__ inline float odd_steps(const Block& b, unsigned code) { return b.f16(0) * (2 * code + 1); }

// Whether value `i` is negative, from the low seven bits. The eighth sign is their parity.
__device__ inline bool is_negative(unsigned signs, unsigned i) {
    signs &= 127;
    const unsigned parity = 0x6996 >> ((signs ^ signs >> 4) & 15) & 1;
    return (signs | parity << 7) >> i % 8 & 1;
}

__device__ inline float negated_if(bool condition, float value) { return condition ? -value : value; }

// In IQ2_XXS and IQ3_XXS, 32 values share a word of 4 × 7 signs and a scale.
__device__ inline float under_word(const Block& b, unsigned word, unsigned i, float magnitude) {
    return negated_if(is_negative(word >> i / 8 % 4 * 7, i), odd_steps(b, word >> 28) * magnitude);
}

__device__ inline float iq1_s(const Block& b, unsigned i) {
    const unsigned word = b.u16(34 + i / 32 * 2);
    const unsigned code = (word >> i / 8 % 4 * 3 & 7) << 8 | b.u8(2 + i / 8);
    return odd_steps(b, word >> 12 & 7) * (b.codebook[8 * code + i % 8] + negated_if(word >> 15, 0.125f));
}

__device__ inline float iq1_m(const Block& b, unsigned i) {
    // Its f16 is cut into the top nibbles of the four words of scales.
    const unsigned step = b.u8(49) >> 4 | (b.u8(51) & 0xF0) | (b.u8(53) & 0xF0) << 4 | (b.u8(55) & 0xF0) << 8;
    const unsigned scale = b.u16(48 + i / 64 * 2) >> i / 16 % 4 * 3 & 7, high = b.field<4>(32, i / 8);
    const unsigned code = (high & 7) << 8 | b.u8(i / 8);
    return widen_f16(step) * (2 * scale + 1) * (b.codebook[8 * code + i % 8] + negated_if(high >> 3, 0.125f));
}

__device__ inline float iq2_xxs(const Block& b, unsigned i) {
    const unsigned group = 2 + i / 32 * 8;
    return under_word(b, b.u32(group + 4), i, 0.125f * b.codebook[8 * b.u8(group + i / 8 % 4) + i % 8]);
}

__device__ inline float iq2_xs(const Block& b, unsigned i) {
    const unsigned word = b.u16(2 + i / 8 * 2);
    const float scale = 0.125f * odd_steps(b, b.field<4>(66, i / 16));
    return negated_if(is_negative(word >> 9, i), scale * b.codebook[8 * (word & 511) + i % 8]);
}

__device__ inline float iq2_s(const Block& b, unsigned i) {
    const unsigned code = b.field<2>(66, i / 8) << 8 | b.u8(2 + i / 8);
    const float scale = 0.125f * odd_steps(b, b.field<4>(74, i / 16));
    return negated_if(b.field<1>(34, i), scale * b.codebook[8 * code + i % 8]);
}

__device__ inline float iq3_xxs(const Block& b, unsigned i) {
    return under_word(b, b.u32(66 + i / 32 * 4), i, 0.25f * b.codebook[4 * b.u8(2 + i / 4) + i % 4]);
}

__device__ inline float iq3_s(const Block& b, unsigned i) {
    const unsigned code = b.field<1>(66, i / 4) << 8 | b.u8(2 + i / 4);
    const float scale = odd_steps(b, b.field<4>(106, i / 32));
    return negated_if(b.field<1>(74, i), scale * b.codebook[4 * code + i % 4]);
}

__device__ inline float iq4_nl(const Block& b, unsigned i) {
    return b.f16(0) * b.codebook[b.field<4, 16>(2, i)];
}

__device__ inline float iq4_xs(const Block& b, unsigned i) {
    const int scale = b.field<2>(2, i / 32) << 4 | b.field<4>(4, i / 32);
    return b.f16(0) * (scale - 32) * b.codebook[b.field<4, 16>(8, i)];
}
