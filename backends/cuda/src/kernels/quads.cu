// Four values, which take one load or store where their address is a multiple of 16.
struct alignas(16) Quad {
    float at[4];
};

__device__ inline bool is_whole_quad(const float* row, unsigned column, unsigned width) {
    return column + 4 <= width && reinterpret_cast<unsigned long long>(row + column) % 16 == 0;
}

// The values of `row` from `column` on, with zeros from `width` on.
__device__ inline Quad load_quad(const float* row, unsigned column, unsigned width) {
    if (is_whole_quad(row, column, width)) return *reinterpret_cast<const Quad*>(row + column);
    Quad quad;
#pragma unroll
    for (unsigned i = 0; i < 4; i++) quad.at[i] = column + i < width ? row[column + i] : 0.0f;
    return quad;
}

// Writes those of the values that lie before `width`.
__device__ inline void store_quad(float* row, unsigned column, unsigned width, Quad quad) {
    if (is_whole_quad(row, column, width)) {
        *reinterpret_cast<Quad*>(row + column) = quad;
        return;
    }
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        if (column + i < width) row[column + i] = quad.at[i];
    }
}
