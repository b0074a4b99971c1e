// The part of CUDA C that the kernels use, for a C++ compiler. With no headers, it compiles quickly.

struct Index {
    unsigned x, y, z;
};

// `Thread` in grid.rs.
struct Thread {
    Index block, thread;
    const void* fiber;
    void (*barrier)(const void* fiber);
};

// The threads of a block are fibers of one host thread, and blocks run one after another.
static thread_local const Thread* current;
#define __shared__ static thread_local

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define blockIdx (current->block)
#define threadIdx (current->thread)

inline void __syncthreads() {
    const Thread* own = current;
    own->barrier(own->fiber);
    current = own;
}

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

#define copysignf __builtin_copysignf
#define erfcf __builtin_erfcf
#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define log1pf __builtin_log1pf
#define sqrtf __builtin_sqrtf
#define tanhf __builtin_tanhf
