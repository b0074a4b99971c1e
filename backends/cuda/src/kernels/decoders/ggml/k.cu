// Blocks of 256, in groups of 16 or 32. A group's scale and minimum are integers, each times an f16.

__device__ inline float q2_k(const Block& b, unsigned i) {
    const unsigned factors = b.u8(i / 16);
    return b.f16(80) * (factors & 15) * b.field<2, 32>(16, i) - b.f16(82) * (factors >> 4);
}

__device__ inline float q3_k(const Block& b, unsigned i) {
    const int scale = b.field<2, 4>(104, i / 16) << 4 | b.field<4, 8>(96, i / 16);
    const int code = b.field<1, 32>(0, i) << 2 | b.field<2, 32>(32, i);
    return b.f16(108) * (scale - 32) * (code - 4);
}

// A group's scale (0) or minimum (1) in Q4_K and Q5_K. Groups 4 to 7 keep their top two bits above the six
// of groups 0 to 3.
__device__ inline float six_bit_factor(const Block& b, unsigned which, unsigned group) {
    const unsigned byte = b.u8(4 + 4 * which + group % 4);
    const unsigned later = (byte & 0xC0) >> 2 | b.field<4, 4>(12, 4 * which + group % 4);
    return b.f16(2 * which) * (group < 4 ? byte & 63 : later);
}

__device__ inline float q4_k(const Block& b, unsigned i) {
    return six_bit_factor(b, 0, i / 32) * b.field<4, 32>(16, i) - six_bit_factor(b, 1, i / 32);
}

__device__ inline float q5_k(const Block& b, unsigned i) {
    const int code = b.field<1, 32>(16, i) << 4 | b.field<4, 32>(48, i);
    return six_bit_factor(b, 0, i / 32) * code - six_bit_factor(b, 1, i / 32);
}

__device__ inline float q6_k(const Block& b, unsigned i) {
    const int code = b.field<2, 32>(128, i) << 4 | b.field<4, 64>(0, i);
    return b.f16(208) * b.i8(192 + i / 16) * (code - 32);
}
