// The 4-bit and 8-bit floats that several formats share. Moved to the low end of an f32's exponents, they
// keep their subnormals, which CUDA does not flush.

__device__ inline float e2m1(unsigned code) {
    return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
}

__device__ inline float not_a_number() { return __uint_as_float(0x7FC00000); }

__device__ inline float e4m3(unsigned code) {
    if ((code & 0x7F) == 0x7F) return not_a_number();
    return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
}

__device__ inline float e8m0(unsigned code) {
    return code == 0 ? 0x1p-127f : code == 255 ? not_a_number() : __uint_as_float(code << 23);
}
