// Attention on tensor cores, for 16-bit activations and heads of at most `HEAD` values. A block attends for 64 queries,
// and each of its warps for 16, with an online softmax over tiles of 32 keys. The weights are rounded to 16 bits before
// they meet the values, and all sums are in f32.
//
// `tiles` is what `pack_keys.cu` wrote. `of_heads` has each head's slope, then each head's sink.

constexpr unsigned ROWS = THREADS / 2, TILE = 32, STEPS = HEAD / 16;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

// One lane's share of the second factors of two products.
struct alignas(16) Factors {
    unsigned of[2][2];
};

struct Tile {
    Factors keys[STEPS][2][32], values[2][STEPS][32];
};

__device__ inline void start_copy_of(Tile& to, const float* from) {
#pragma unroll
    for (unsigned i = 0; i < sizeof(Tile) / 16 / THREADS; i++) {
        start_copy(reinterpret_cast<Quad*>(&to) + i * THREADS + threadIdx.x, from + 4 * (i * THREADS + threadIdx.x));
    }
    end_batch();
}

// The exponential, with results below 2^-126 flushed to zero.
__device__ inline float weight_of(float x) {
#ifdef __CUDA_ARCH__
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
#else
    const float power = exp2f(x * 1.44269504f);
    return power < 0x1p-126f ? 0.0f : power;
#endif
}

// Four lanes share a query, and each lane has two queries.
struct Query {
    bool is_active;
    unsigned token, head, oldest, newest;
    float slope, largest, total;
};

KERNEL_WITH_MORE(queries, tiles, of_heads, d, e, f, partials) {
    __shared__ Tile stages[2];
    const Work<ROWS> work(p, more);
    if (work.from >= work.to) return;
    const unsigned lane = threadIdx.x % 32, quarter = lane % 4, width = value_dim(p);
    const auto packed = [&](unsigned tile) {
        return tiles + p.b.at(tile - p.first / TILE, work.kv_head * (sizeof(Tile) / 4));
    };
    start_copy_of(stages[work.from / TILE % 2], packed(work.from / TILE));

    Query own[2];
    // The lane has four consecutive columns of each 16. `sums[step][i / 2][2 * r + i % 2]` is column `i` of query `r`.
    unsigned q[STEPS][4];
    float sums[STEPS][2][4];
#pragma unroll
    for (unsigned r = 0; r < 2; r++) {
        const unsigned row = work.first_row() + threadIdx.x / 32 * 16 + 8 * r + lane / 4;
        const bool is_active = row < p.tokens * p.group, resumes = is_active && work.resumes;
        const unsigned index = min(row, p.tokens * p.group - 1);
        const unsigned token = index / p.group, head = work.kv_head * p.group + index % p.group;
        const float* kept = partials + partial(p, more, more.z, token, head, 0);
        own[r] = {is_active, token, head, oldest_key(p, more, token), p.start + token, of_heads[more.c.at(token, head)],
                  resumes ? kept[width] : MASKED, resumes ? kept[width + 1] : 0.0f};
#pragma unroll
        for (unsigned step = 0; step < STEPS; step++) {
            const Quad query = load_quad(queries + p.a.at(token, head * p.depth), 16 * step + 4 * quarter, p.depth);
            q[step][r] = narrow_pair<ACTIVATIONS == BF16>(query.at[0], query.at[1]);
            q[step][2 + r] = narrow_pair<ACTIVATIONS == BF16>(query.at[2], query.at[3]);
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                const unsigned column = 16 * step + 4 * quarter + i;
                sums[step][i / 2][2 * r + i % 2] = resumes && column < width ? kept[column] : 0.0f;
            }
        }
    }
    const bool is_plain = p.operation != SOFT_CAP && own[0].slope == 0.0f && own[1].slope == 0.0f;

    for (unsigned tile = work.from / TILE; tile * TILE < work.to; tile++) {
        // Past this barrier the tile has arrived, and no warp still reads the other stage.
        wait_for_batches<0>();
        __syncthreads();
        if ((tile + 1) * TILE < work.to) start_copy_of(stages[(tile + 1) % 2], packed(tile + 1));
        const Tile& stage = stages[tile % 2];

        // `scores[i / 2][2 * r + i % 2]` is the lane's key `i` for query `r`.
        float scores[4][4] = {};
#pragma unroll
        for (unsigned i = 0; i < 2 * STEPS; i++) {
            const Factors keys = stage.keys[i / 2][i % 2][lane];
            mma<ACTIVATIONS == BF16>(scores[i % 2 * 2], q[i / 2], keys.of[0]);
            mma<ACTIVATIONS == BF16>(scores[i % 2 * 2 + 1], q[i / 2], keys.of[1]);
        }
#pragma unroll
        for (unsigned i = 0; i < 16; i++) scores[i / 4][i % 4] *= more.scale;
        // Both queries see all keys of most tiles.
        if (!is_plain || tile * TILE < own[1].oldest || tile * TILE + TILE - 1 > own[0].newest) {
#pragma unroll
            for (unsigned i = 0; i < 16; i++) {
                const Query& query = own[i / 2 % 2];
                const unsigned position = tile * TILE + i / 4 * 8 + 2 * quarter + i % 2;
                float score = scores[i / 4][i % 4];
                if (p.operation == SOFT_CAP) score = soft_capped(p, score);
                score -= query.slope * static_cast<float>(query.newest - position);
                scores[i / 4][i % 4] = position >= query.oldest && position <= query.newest ? score : MASKED;
            }
        }

        unsigned weights[2][4];
        float factors[2];
#pragma unroll
        for (unsigned r = 0; r < 2; r++) {
            float largest = own[r].largest, added = 0.0f;
#pragma unroll
            for (unsigned i = 0; i < 8; i++) largest = fmaxf(largest, scores[i / 2][2 * r + i % 2]);
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
            // Until a query has seen a key, its masked scores must not be taken off themselves.
            const float base = largest == MASKED ? 0.0f : largest;
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                const float low = weight_of(scores[i][2 * r] - base), high = weight_of(scores[i][2 * r + 1] - base);
                weights[i / 2][i % 2 * 2 + r] = narrow_pair<ACTIVATIONS == BF16>(low, high);
                added += low + high;
            }
            added += __shfl_xor_sync(ALL_LANES, added, 1);
            added += __shfl_xor_sync(ALL_LANES, added, 2);
            factors[r] = largest == own[r].largest ? 1.0f : weight_of(own[r].largest - largest);
            own[r].total = fmaf(own[r].total, factors[r], added);
            own[r].largest = largest;
        }
#pragma unroll
        for (unsigned i = 0; i < 8 * STEPS; i++) sums[i / 8][i / 4 % 2][i % 4] *= factors[i / 2 % 2];
#pragma unroll
        for (unsigned i = 0; i < 2 * STEPS; i++) {
            const Factors values = stage.values[i / STEPS][i % STEPS][lane];
            mma<ACTIVATIONS == BF16>(sums[i % STEPS][0], weights[i / STEPS], values.of[0]);
            mma<ACTIVATIONS == BF16>(sums[i % STEPS][1], weights[i / STEPS], values.of[1]);
        }
    }

    // All lanes have read the partial results that one of them now overwrites.
    __syncthreads();
#pragma unroll
    for (unsigned r = 0; r < 2; r++) {
        const Query& query = own[r];
        if (!query.is_active) continue;
        float* kept = partials + partial(p, more, more.z, query.token, query.head, 0);
        float* out = work.finishes ? y + p.y.at(query.token, query.head * width) : kept;
        const float factor = normaliser(query.largest, query.total, of_heads[more.c.at(query.token, p.heads + query.head)]);
#pragma unroll
        for (unsigned step = 0; step < STEPS; step++) {
            Quad quad;
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                const float sum = sums[step][i / 2][2 * r + i % 2];
                quad.at[i] = work.finishes ? rounded(p, sum * factor) : sum;
            }
            store_quad(out, 16 * step + 4 * quarter, width, quad);
        }
        if (!work.finishes && quarter == 0) {
            kept[width] = query.largest;
            kept[width + 1] = query.total;
        }
    }
}
