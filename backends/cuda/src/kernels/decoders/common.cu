// A decoder defines `Chunk decode(p, planes, row, chunk)`: values 8·chunk to 8·chunk + 7 of a row.

constexpr unsigned CHUNK = 8;

struct Chunk {
    float value[CHUNK];
};

__device__ inline unsigned chunks_in_row(const Parameters& p) { return (p.depth + CHUNK - 1) / CHUNK; }

// Widens a 16-bit value of the stored precision.
__device__ inline float widen(const Parameters& p, unsigned bits) {
    if (p.stored == BF16) return __uint_as_float(bits << 16);
    const unsigned moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
    if ((bits & 0x7C00) == 0x7C00) return __uint_as_float(moved | 0x7F800000);
    // The exponent biases differ by 112. An f16 subnormal is an f32 subnormal here, which CUDA keeps.
    return __uint_as_float(moved) * 0x1p112f;
}
