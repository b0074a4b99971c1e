// The part of CUDA C that plain kernels use, for a C++ compiler. With no headers, it compiles quickly.

struct Index {
    unsigned x, y, z;
};

// `Thread` in grid.rs.
struct Thread {
    Index block, thread, grid, threads;
    const void* fiber;
    void (*barrier)(const void* fiber, bool is_of_block);
};

// The threads of a block are fibers of one host thread, and blocks run one after another.
static thread_local const Thread* current;
#define __shared__ static thread_local

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define blockIdx (current->block)
#define threadIdx (current->thread)
#define gridDim (current->grid)
#define blockDim (current->threads)

constexpr int warpSize = 32;

inline void wait_for(bool is_of_block) {
    const Thread* own = current;
    own->barrier(own->fiber, is_of_block);
    current = own;
}

inline void __syncthreads() { wait_for(true); }
inline void __syncwarp(unsigned = 0) { wait_for(false); }

// The value of another lane among `width` neighbours, or the thread's own if there is no such lane.
template <class T>
inline T from_lane(T value, unsigned lane, unsigned width) {
    __shared__ T of_threads[1024];
    of_threads[threadIdx.x] = value;
    __syncwarp();
    if (lane < width) value = of_threads[threadIdx.x / width * width + lane];
    __syncwarp();
    return value;
}

#define SHUFFLE(name, lane)                                                    \
    template <class T>                                                         \
    inline T name(unsigned, T value, unsigned n, unsigned width = warpSize) {  \
        return from_lane(value, lane, width);                                  \
    }
SHUFFLE(__shfl_sync, n % width)
SHUFFLE(__shfl_up_sync, threadIdx.x % width - n)
SHUFFLE(__shfl_down_sync, threadIdx.x % width + n)
SHUFFLE(__shfl_xor_sync, threadIdx.x % width ^ n)

template <class A, class B>
inline auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B>
inline auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// CUDA's fast forms, with the accuracy of the plain ones.
#define __expf __builtin_expf
#define __logf __builtin_logf
inline float __fdividef(float a, float b) { return a / b; }

#define copysignf __builtin_copysignf
#define cosf __builtin_cosf
#define erfcf __builtin_erfcf
#define erff __builtin_erff
#define exp2f __builtin_exp2f
#define expf __builtin_expf
#define expm1f __builtin_expm1f
#define fabsf __builtin_fabsf
#define floorf __builtin_floorf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define log1pf __builtin_log1pf
#define logf __builtin_logf
#define powf __builtin_powf
#define rintf __builtin_rintf
#define sinf __builtin_sinf
#define sqrtf __builtin_sqrtf
#define tanhf __builtin_tanhf
