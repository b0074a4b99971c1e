// ggml's blocks. Each format has a function of its name, which gives value `i` of a block. The host defines
// FORMAT as that name, with BLOCK_VALUES and BLOCK_BYTES.

struct Block {
    const unsigned char* bytes;
    const signed char* codebook;

    __device__ unsigned u8(unsigned at) const { return bytes[at]; }
    __device__ int i8(unsigned at) const { return static_cast<signed char>(bytes[at]); }
    // Every format that has 16-bit fields keeps them at even addresses.
    __device__ unsigned u16(unsigned at) const {
        return *reinterpret_cast<const unsigned short*>(bytes + at);
    }
    __device__ unsigned u32(unsigned at) const { return u16(at) | u16(at + 2) << 16; }
    __device__ float f16(unsigned at) const { return widen_f16(u16(at)); }

    // Field `i` of those of BITS bits that start at byte `at`. RUN consecutive fields take the same bits of
    // RUN consecutive bytes, and the fields after them take the next bits of those bytes.
    template <unsigned BITS, unsigned RUN = 1>
    __device__ int field(unsigned at, unsigned i) const {
        const unsigned bit = i / RUN * BITS;
        return u8(at + bit / 8 * RUN + i % RUN) >> bit % 8 & ((1 << BITS) - 1);
    }
};

__device__ inline float FORMAT(const Block& b, unsigned i);

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    constexpr unsigned CHUNKS = BLOCK_VALUES / CHUNK;
    const unsigned index = row * chunks_in_row(p) + chunk;
    const Block block = {static_cast<const unsigned char*>(planes.plane[0]) + index / CHUNKS * BLOCK_BYTES,
                         static_cast<const signed char*>(planes.plane[1])};
    Chunk out;
    // Once this is unrolled, what the values share, such as their scale, is computed once.
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) out.value[i] = FORMAT(block, index % CHUNKS * CHUNK | i);
    return out;
}
