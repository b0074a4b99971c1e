// A decoder defines `Chunk decode(p, planes, row, chunk)`: values 8·chunk to 8·chunk + 7 of a row.

constexpr unsigned CHUNK = 8;

struct Chunk {
    float value[CHUNK];
};

__device__ inline unsigned chunks_in_row(const Parameters& p) { return (p.depth + CHUNK - 1) / CHUNK; }

__device__ inline float widen_f16(unsigned bits) {
    const unsigned moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
    if ((bits & 0x7C00) == 0x7C00) return __uint_as_float(moved | 0x7F800000);
    // The exponent biases differ by 112. An f16 subnormal is an f32 subnormal here, which CUDA keeps.
    return __uint_as_float(moved) * 0x1p112f;
}

// Widens a 16-bit value of the stored precision.
__device__ inline float widen(const Parameters& p, unsigned bits) {
    return p.stored == BF16 ? __uint_as_float(bits << 16) : widen_f16(bits);
}

// One of a plane of scales or biases of the stored precision.
__device__ inline float factor(const Parameters& p, const void* plane, unsigned index) {
    if (p.stored == F32) return static_cast<const float*>(plane)[index];
    return widen(p, static_cast<const unsigned short*>(plane)[index]);
}
