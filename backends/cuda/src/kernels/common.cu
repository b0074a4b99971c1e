// What every kernel starts with. NVRTC finds no headers, so there are none.

// Where a tensor lies behind its pointer, counted in values.
struct Place {
    unsigned offset, stride;

    __device__ unsigned at(unsigned row, unsigned column) const { return offset + row * stride + column; }
};

enum Precision : unsigned { F32, F16, BF16 };
enum Operation : unsigned {
    COPY, ADD, MUL, SILU, GELU, GELU_TANH, SIGMOID, SCALE, SOFT_CAP, SELECT, MUL_ADD, SOFT_STEP, RENORMALISE, MUL_RUNS
};

// The operands' places, and then what the host's `Parameters::words` writes. A kernel that gives a field another meaning
// says so at its top.
struct Parameters {
    Place y, a, b;
    unsigned tokens, columns;  // The shape of y.
    Precision rounding;        // Of results.
    unsigned depth;            // Values in a weight row, a norm or a head.
    Operation operation;
    Precision stored;  // Of dense weights, or of scales and biases.
    unsigned bits;
    unsigned group;         // Weights that share a scale, or query heads that share a KV head.
    unsigned first, count;  // The weight rows or the key positions that are passed.
    unsigned start;         // The position of token 0.
    unsigned window;        // The most keys that a token sees.
    unsigned heads;
    float factor;  // An epsilon, a scale or a soft cap.
};

// The packed weights, as a decoder knows them.
struct Planes {
    const void* plane[3];
};

constexpr unsigned THREADS = 64;

// Every kernel has this name and signature. It names its operands a and b, and ignores what it does not need.
#define KERNEL(a, b)                                                                                     \
    extern "C" __global__ void __launch_bounds__(THREADS)                                                \
        run(const Parameters p, const Planes planes, float* __restrict__ y, const float* __restrict__ a, \
            const float* __restrict__ b)

__device__ inline float soft_capped(const Parameters& p, float x) { return p.factor * tanhf(x / p.factor); }

// Clears the low bits of a magnitude, to the nearest and ties to even.
__device__ inline unsigned drop_bits(unsigned magnitude, unsigned dropped) {
    const unsigned below_half = (1u << (dropped - 1)) - 1;
    return (magnitude + below_half + (magnitude >> dropped & 1)) >> dropped << dropped;
}

__device__ inline float nearest_f16(float magnitude) {
    if (magnitude >= 65520.0f) return __uint_as_float(0x7F800000);
    // Subnormals are 2^-24 apart, as are f32 numbers from 0.5 to 1, so the addition rounds.
    if (magnitude < 0x1p-14f) return magnitude + 0.5f - 0.5f;
    return __uint_as_float(drop_bits(__float_as_uint(magnitude), 13));
}

__device__ inline float rounded(const Parameters& p, float value) {
    if (p.rounding == F32 || value != value) return value;
    const float magnitude = fabsf(value);
    if (p.rounding == F16) return copysignf(nearest_f16(magnitude), value);
    return copysignf(__uint_as_float(drop_bits(__float_as_uint(magnitude), 16)), value);
}
