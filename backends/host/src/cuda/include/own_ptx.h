// The functions that our own kernels define as one instruction of PTX, written from NVIDIA's description of each.

inline unsigned and_or(unsigned word, unsigned mask, unsigned bits) { return (word & mask) | bits; }

inline float widen_f16(unsigned bits) {
    const unsigned moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
    if ((bits & 0x7C00) == 0x7C00) return __uint_as_float(moved | 0x7F800000);
    // The exponent biases differ by 112, and an f16 subnormal is an f32 subnormal here.
    return __uint_as_float(moved) * 0x1p112f;
}

namespace layerdiff {

template <bool AS_BF16>
inline unsigned narrow(float value) {
    const unsigned sign = __float_as_uint(value) >> 16 & 0x8000, bits = __float_as_uint(value) & 0x7FFFFFFF;
    const auto nearest = [](unsigned all, unsigned dropped) {
        return (all + (1u << (dropped - 1)) - 1 + (all >> dropped & 1)) >> dropped;
    };
    if (value != value) return 0x7FFF;
    if (AS_BF16) return sign | nearest(bits, 16);
    if (__builtin_fabsf(value) >= 65520.0f) return sign | 0x7C00;
    if (__builtin_fabsf(value) < 0x1p-14f) return sign | static_cast<unsigned>(__builtin_rintf(__builtin_fabsf(value) * 0x1p24f));
    return sign | nearest(bits - (112 << 23), 13);
}

// One lane's fragments of `mma.sync.aligned.m16n8k16.row.col`. The names are those of the PTX ISA's section "Matrix
// Fragments for mma.m16n8k16 with floating point type".
template <bool AS_BF16>
struct Fragments {
    float* c;
    const unsigned *a, *b;

    static float element(const unsigned* pairs, unsigned i) {
        const unsigned bits = pairs[i / 2] >> i % 2 * 16;
        return AS_BF16 ? __uint_as_float(bits << 16) : widen_f16(bits);
    }

    static void combine(Fragments* const* lanes, unsigned active) {
        // With a lane missing, the result is undefined.
        if (active != ALL_LANES) {
            LAYERDIFF_EACH_LANE(lane, active) __builtin_memset(lanes[lane]->c, POISON, 4 * sizeof(float));
            return;
        }
        float a[16][16], b[16][8], product[16][8] = {};
        for (unsigned lane = 0; lane < LANES; lane++) {
            const unsigned group_id = lane >> 2, id_in_group = lane % 4;
            for (unsigned i = 0; i < 8; i++) {
                const unsigned row = i < 2 || (4 <= i && i < 6) ? group_id : group_id + 8;
                a[row][id_in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(lanes[lane]->a, i);
            }
            for (unsigned i = 0; i < 4; i++) b[id_in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group_id] = element(lanes[lane]->b, i);
        }
        for (unsigned k = 0; k < 16; k++) {
            for (unsigned row = 0; row < 16; row++) {
                for (unsigned column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
            }
        }
        for (unsigned lane = 0; lane < LANES; lane++) {
            const unsigned group_id = lane >> 2, id_in_group = lane % 4;
            for (unsigned i = 0; i < 4; i++) lanes[lane]->c[i] += product[i < 2 ? group_id : group_id + 8][id_in_group * 2 + (i & 1)];
        }
    }
};

// A thread's copies that have started. Each poisons its target at once and ends as late as it may, so that reading
// before it is waited for shows, and so does starting it while others still read.
struct Copies {
    static constexpr unsigned CAPACITY = 32;
    struct {
        void* to;
        const void* from;
        unsigned batch;
    } all[CAPACITY];
    unsigned started, ended, batches;
};

inline Copies& own_copies() {
    static Copies of_threads[1024];
    return of_threads[this_thread().index];
}

}  // namespace layerdiff

template <bool AS_BF16>
inline unsigned narrow_pair(float low, float high) {
    return layerdiff::narrow<AS_BF16>(low) | layerdiff::narrow<AS_BF16>(high) << 16;
}

template <bool AS_BF16>
inline void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2], unsigned line = __builtin_LINE()) {
    layerdiff::Fragments<AS_BF16> own{c, a, b};
    layerdiff::collective<layerdiff::Fragments<AS_BF16>::combine>(own, line);
}

inline void start_copy(void* to, const void* from) {
    layerdiff::Copies& own = layerdiff::own_copies();
    if ((reinterpret_cast<layerdiff::Size>(to) | reinterpret_cast<layerdiff::Size>(from)) % 16) {
        layerdiff::abort_launch("a copy is not aligned to 16 bytes");
    }
    if (own.started - own.ended == own.CAPACITY) layerdiff::refuse("a thread has too many copies under way");
    own.all[own.started++ % own.CAPACITY] = {to, from, own.batches};
    __builtin_memset(to, layerdiff::POISON, 16);
}

inline void end_batch() { layerdiff::own_copies().batches++; }

template <unsigned LEFT>
inline void wait_for_batches() {
    for (layerdiff::Copies& own = layerdiff::own_copies(); own.ended != own.started; own.ended++) {
        const auto& copy = own.all[own.ended % own.CAPACITY];
        if (own.batches - copy.batch <= LEFT) break;
        __builtin_memcpy(copy.to, copy.from, 16);
    }
}
