// What the decoders of all weight formats share.
//
// A row is made of chunks, each of 8 consecutive values. A thread loads one span of it at once, and then decodes the
// span's chunks one by one. A weight is code · scale + bias. A decoder defines:
//
//     SPAN                          The chunks in a span, which are 1 or 4.
//     RUN                           How many of those, one after the other, share a scale and a bias.
//     GAP                           How far a span's second pair of chunks is from its first, so 2 if they adjoin.
//     HAS_SCALE, HAS_BIAS           Whether there are any.
//     load(p, planes, spot)         The span's bits, as a `Packed`. It only loads, so that loads can overlap.
//     codes(packed, i)              The codes of its chunk `i`.
//     factors(packed, i)            The scale and the bias of that chunk.
//
// Most decoders define only `Chunk decode(p, planes, row, chunk)`, from which `chunks.cu` makes the rest.

constexpr unsigned CHUNK = 8;

struct Chunk {
    float value[CHUNK];
};

struct Factors {
    float scale, bias;
    // Any mixture of the bits that were loaded for them.
    unsigned bits;
};

// A span, by its row and its place in that, and by its place among all spans of the planes.
struct Spot {
    unsigned row, span, index;
};

// The alignment makes each copy one 128-bit load.
struct alignas(16) Words {
    unsigned word[4];
};

// The host has its own versions of the functions that are one instruction of PTX.
#ifdef __CUDA_ARCH__
// Widens the low 16 bits.
__device__ inline float widen_f16(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
    return value;
}

// `word & mask | bits`, of which the compiler would make two instructions.
__device__ inline unsigned and_or(unsigned word, unsigned mask, unsigned bits) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}
#endif

__device__ inline unsigned chunks_in_row(const Parameters& p) { return (p.depth + CHUNK - 1) / CHUNK; }

// Widens the low 16 bits.
__device__ inline float widen(Precision stored, unsigned bits) {
    return stored == BF16 ? __uint_as_float(bits << 16) : widen_f16(bits);
}

// One of a plane of scales or biases of the stored precision.
__device__ inline float factor(const Parameters& p, const void* plane, unsigned index) {
    if (p.stored == F32) return static_cast<const float*>(plane)[index];
    return widen(p.stored, static_cast<const unsigned short*>(plane)[index]);
}

// The number in BITS bits from bit `shift` of a word, less `zero`. Those bits lie within one half of the word.
//
// Converting an integer is slow. So the bits stay in place, under the exponent that makes the lowest of them worth 1,
// and an exact subtraction takes the leading 1 away.
template <unsigned BITS>
__device__ inline float code_at(unsigned word, unsigned shift, unsigned zero) {
    const unsigned half = shift < 16 ? word : word >> 16, low = shift % 16;
    const unsigned bits = and_or(half, ((1u << BITS) - 1) << low, (150 - low) << 23);
    return __uint_as_float(bits) - static_cast<float>((1u << (23 - low)) + zero);
}

// The numbers in BITS bits from bit `shift` of each of eight bytes, less `zero`.
template <unsigned BITS>
__device__ inline Chunk codes_in_bytes(unsigned first, unsigned second, unsigned shift, unsigned zero) {
    Chunk out;
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) out.value[i] = code_at<BITS>(i < 4 ? first : second, i % 4 * 8 + shift, zero);
    return out;
}
