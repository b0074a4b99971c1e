// Blocks of 32 that start with an f16 scale. In Q4_1 and Q5_1 an f16 minimum follows it.

__device__ inline int five_bits(const Block& b, unsigned at, unsigned i) {
    return b.field<1>(at, i) << 4 | b.field<4, 16>(at + 4, i);
}

__device__ inline float q4_0(const Block& b, unsigned i) { return b.f16(0) * (b.field<4, 16>(2, i) - 8); }

__device__ inline float q4_1(const Block& b, unsigned i) {
    return b.f16(0) * b.field<4, 16>(4, i) + b.f16(2);
}

__device__ inline float q5_0(const Block& b, unsigned i) { return b.f16(0) * (five_bits(b, 2, i) - 16); }

__device__ inline float q5_1(const Block& b, unsigned i) { return b.f16(0) * five_bits(b, 4, i) + b.f16(2); }

__device__ inline float q8_0(const Block& b, unsigned i) { return b.f16(0) * b.i8(2 + i); }
