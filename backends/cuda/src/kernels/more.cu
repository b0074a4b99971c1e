// What a kernel gets that has more than two inputs, or a second output.

// In the order in which the host's `Parameters::more_words` writes them.
struct More {
    Place z, c, d, e, f;
    unsigned chunk;      // A token sees only the keys of its own run of this many positions.
    unsigned split;      // The positions whose keys one block takes.
    unsigned distances;  // The position biases of a head.
    unsigned chosen;     // The positions in a token's list of keys.
    float scale;         // Of attention's scores.
    float least, most;   // The limits of a scan's time step.
};

// As `KERNEL`, for a kernel that also names the inputs c to f and the output z.
#define KERNEL_WITH_MORE(a, b, c, d, e, f, z)                                                                 \
    extern "C" __global__ void __launch_bounds__(THREADS)                                                     \
        run(const Parameters p, const Planes planes, float* __restrict__ y, const float* __restrict__ a,      \
            const float* __restrict__ b, const More more, float* __restrict__ z, const float* __restrict__ c, \
            const float* __restrict__ d, const float* __restrict__ e, const float* __restrict__ f)
