// MLX's floating-point modes. Each has a function of its name, which gives value `i` of chunk `index` of the
// whole matrix. The host defines FORMAT as that name.

struct Matrix {
    const unsigned* words;
    const unsigned char* scales;
};

__device__ inline float mxfp4(const Matrix& w, unsigned index, unsigned i) {
    return e2m1(w.words[index] >> 4 * i) * e8m0(w.scales[index / 4]);
}

__device__ inline float mxfp8(const Matrix& w, unsigned index, unsigned i) {
    return e4m3(w.words[2 * index + i / 4] >> i % 4 * 8) * e8m0(w.scales[index / 4]);
}

__device__ inline float nvfp4(const Matrix& w, unsigned index, unsigned i) {
    return e2m1(w.words[index] >> 4 * i) * e4m3(w.scales[index / 2]);
}

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    const Matrix matrix = {static_cast<const unsigned*>(planes.plane[0]),
                           static_cast<const unsigned char*>(planes.plane[1])};
    Chunk out;
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) out.value[i] = FORMAT(matrix, row * chunks_in_row(p) + chunk, i);
    return out;
}
