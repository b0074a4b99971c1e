// The formats for ternary and binary models. A TQ block has 256 values of −1, 0 or 1, and ends with an f16 scale.

// A byte over 256 is a fraction whose digits in base 3 are codes. There are runs of 32, 16 and 4 bytes.
__device__ inline float tq1_0(const Block& b, unsigned i) {
    const unsigned at = i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4;
    const unsigned place = i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4;
    const unsigned power = (place & 1 ? 3 : 1) * (place & 2 ? 9 : 1) * (place & 4 ? 81 : 1);
    const int digit = b.u8(at) * power % 256 * 3 / 256;
    return b.f16(52) * (digit - 1);
}

__device__ inline float tq2_0(const Block& b, unsigned i) { return b.f16(64) * (b.field<2, 32>(0, i) - 1); }

// These two start with their scale. Q1_0 has 128 signs, and Q2_0 has 64 values from −1 to 2.
__device__ inline float q1_0(const Block& b, unsigned i) { return b.field<1>(2, i) ? b.f16(0) : -b.f16(0); }

__device__ inline float q2_0(const Block& b, unsigned i) { return b.f16(0) * (b.field<2>(2, i) - 1); }
