// Q2_K and Q3_K: blocks of 256, in groups of 16. A group's scale and minimum are integers, each times an f16.

__device__ inline float q2_k(const Block& b, unsigned i) {
    const unsigned factors = b.u8(i / 16);
    return b.f16(80) * (factors & 15) * b.field<2, 32>(16, i) - b.f16(82) * (factors >> 4);
}

__device__ inline float q3_k(const Block& b, unsigned i) {
    const int scale = b.field<2, 4>(104, i / 16) << 4 | b.field<4, 8>(96, i / 16);
    const int code = b.field<1, 32>(0, i) << 2 | b.field<2, 32>(32, i);
    return b.f16(108) * (scale - 32) * (code - 4);
}
