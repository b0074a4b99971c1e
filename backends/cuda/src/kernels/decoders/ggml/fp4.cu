// E2M1 codes, with a scale of one byte for each 32 or 16.

__device__ inline float mxfp4(const Block& b, unsigned i) {
    // In ggml the last scale is 2^128, which only a product can hold.
    const unsigned scale = b.u8(0);
    const float code = e2m1(b.field<4, 16>(1, i));
    return scale == 255 ? 2.0f * code * e8m0(254) : code * e8m0(scale);
}

__device__ inline float nvfp4(const Block& b, unsigned i) {
    // ggml ignores the scale's sign bit, and has numbers for the two codes of NaN.
    const unsigned code = b.u8(i / 16);
    const float scale = code == 0x7F ? 0.0f : code == 0xFF ? 480.0f : e4m3(code & 0x7F);
    return scale * e2m1(b.field<4, 8>(4, i));
}
