// A block attends for 16 queries, with an online softmax over tiles of 32 keys. Tiles start at multiples of 32
// positions, so a query's sums do not depend on the others in its block.
//
// Eight threads share a query. Each scores four keys of a tile, and then sums 16 columns of the values.
// `of_heads` has each head's slope, then each head's sink.

constexpr unsigned ROWS = 16, LANES = 8, TILE = 32;
// A tile passes through shared memory 64 columns at a time.
constexpr unsigned SLICE = 64, QUADS = SLICE / 4;
// The padding puts consecutive rows in different banks.
using Slice = Quad[TILE][QUADS + 1];

// One thread's share of a slice of keys or values.
struct Share {
    Quad quads[TILE / LANES];

    // `head` points into the first row that is passed. Keys outside the block's own are not read, and give zeros.
    __device__ Share(const Parameters& p, const Work<ROWS>& work, const float* head, unsigned stride, unsigned tile,
                     unsigned column, unsigned width) {
#pragma unroll
        for (unsigned i = 0; i < TILE / LANES; i++) {
            const unsigned position = tile + threadIdx.x / QUADS + i * LANES;
            const bool is_read = position >= work.from && position < work.to;
            const float* row = head + (is_read ? position - p.first : 0) * stride;
            quads[i] = load_quad(row, column + threadIdx.x % QUADS * 4, is_read ? width : 0);
        }
    }

    __device__ void store(Slice& slice) const {
#pragma unroll
        for (unsigned i = 0; i < TILE / LANES; i++) slice[threadIdx.x / QUADS + i * LANES][threadIdx.x % QUADS] = quads[i];
    }
};

// Adds the weighted values of a slice to this thread's eight columns of it. Quad `k` of `weights` has the keys of lane `k`.
__device__ inline void mix(float (&sums)[8], const Quad* weights, const Slice& slice) {
#pragma unroll 2
    for (unsigned other = 0; other < LANES; other++) {
        const Quad four = weights[other];
#pragma unroll
        for (unsigned key = 0; key < 4; key++) {
            const Quad* row = slice[other + key * LANES] + threadIdx.x % LANES;
            const Quad values[2] = {row[0], row[LANES]};
#pragma unroll
            for (unsigned i = 0; i < 8; i++) sums[i] = fmaf(four.at[key], values[i / 4].at[i % 4], sums[i]);
        }
    }
}

KERNEL_WITH_MORE(queries, keys, values, of_heads, biases, chosen, partials) {
    __shared__ Slice slice;
    __shared__ Quad query_slice[ROWS][QUADS + 1], weights[THREADS];
    __shared__ float maxima[THREADS];
    __shared__ unsigned listed[THREADS];

    const Work<ROWS> work(p, more);
    if (work.from >= work.to) return;
    const unsigned row = threadIdx.x / LANES, lane = threadIdx.x % LANES, first_lane = row * LANES;
    // A thread past the last query helps to load, and waits at the barriers.
    const bool is_active = work.first_row() + row < p.tokens * p.group;
    const unsigned query = is_active ? work.first_row() + row : 0, width = value_dim(p);
    const unsigned token = query / p.group, head = work.kv_head * p.group + query % p.group;
    const unsigned oldest = oldest_key(p, more, token), newest = p.start + token;
    const float slope = of_heads[more.d.at(token, head)];
    const float* own_query = queries + p.a.at(token, head * p.depth);
    const float* own_keys = keys + p.b.at(0, work.kv_head * p.depth);
    const float* own_values = values + more.c.at(0, work.kv_head * width);
    float* kept = partials + partial(p, more, more.z, token, head, work.split);
    const auto column_of = [&](unsigned i) { return work.first_column + i / 4 * 4 * LANES + 4 * lane + i % 4; };

    const bool resumes = is_active && work.resumes;
    float largest = resumes ? kept[work.softmax_at(p)] : MASKED, total = resumes ? kept[work.softmax_at(p) + 1] : 0.0f;
    float sums[2][8];
#pragma unroll
    for (unsigned i = 0; i < 16; i++) sums[i / 8][i % 8] = resumes && column_of(i) < width ? kept[column_of(i)] : 0.0f;

    for (unsigned tile = work.from / TILE * TILE; tile < work.to; tile += TILE) {
        // The values are on their way while the keys are scored.
        const Share low(p, work, own_values, more.c.stride, tile, work.first_column, width);
        const Share high(p, work, own_values, more.c.stride, tile, work.first_column + SLICE, width);
        // A bit for each key of the tile that this thread finds in its share of the token's list.
        unsigned found = 0;
        for (unsigned i = lane; is_active && i < more.chosen; i += LANES) {
            const float position = chosen[more.f.at(token, i)], within = position - static_cast<float>(tile);
            if (within >= 0.0f && within < TILE && position == floorf(position)) found |= 1u << static_cast<unsigned>(within);
        }
        listed[threadIdx.x] = found;

        float scores[4] = {};
        for (unsigned column = 0; column < p.depth; column += SLICE) {
            const Share share(p, work, own_keys, p.b.stride, tile, column, p.depth);
            const Quad first = load_quad(own_query, column + 4 * lane, is_active ? p.depth : 0);
            const Quad second = load_quad(own_query, column + 4 * (LANES + lane), is_active ? p.depth : 0);
            __syncthreads();
            share.store(slice);
            query_slice[row][lane] = first;
            query_slice[row][LANES + lane] = second;
            __syncthreads();
            const unsigned quads = is_active ? min(QUADS, (p.depth - column + 3) / 4) : 0;
#pragma unroll 4
            for (unsigned quad = 0; quad < quads; quad++) {
                const Quad q = query_slice[row][quad];
#pragma unroll
                for (unsigned key = 0; key < 4; key++) {
                    const Quad k = slice[lane + key * LANES][quad];
#pragma unroll
                    for (unsigned i = 0; i < 4; i++) scores[key] = fmaf(q.at[i], k.at[i], scores[key]);
                }
            }
        }

        unsigned allowed = more.chosen == 0 ? ~0u : 0;
        for (unsigned other = 0; more.chosen > 0 && other < LANES; other++) allowed |= listed[first_lane + other];
        float own_largest = largest;
#pragma unroll
        for (unsigned key = 0; key < 4; key++) {
            const unsigned within = lane + key * LANES, position = tile + within, distance = newest - position;
            float score = MASKED;
            if (is_active && position >= oldest && position <= newest && allowed >> within & 1) {
                score = scores[key] * more.scale;
                if (p.operation == SOFT_CAP) score = soft_capped(p, score);
                score -= slope * static_cast<float>(distance);
                if (distance < more.distances) score += biases[more.e.at(token, head * more.distances + distance)];
            }
            scores[key] = score;
            own_largest = fmaxf(own_largest, score);
        }
        maxima[threadIdx.x] = own_largest;
        __syncthreads();

        const float before = largest;
        for (unsigned other = 0; other < LANES; other++) largest = fmaxf(largest, maxima[first_lane + other]);
        Quad four;
#pragma unroll
        for (unsigned key = 0; key < 4; key++) four.at[key] = scores[key] == MASKED ? 0.0f : expf(scores[key] - largest);
        weights[threadIdx.x] = four;
        low.store(slice);
        __syncthreads();

        if (is_active) {
            const float factor = rescaling(before, largest);
            float added = 0.0f;
            for (unsigned other = 0; other < LANES; other++) {
                const Quad each = weights[first_lane + other];
                added += (each.at[0] + each.at[1]) + (each.at[2] + each.at[3]);
            }
            total = fmaf(total, factor, added);
#pragma unroll
            for (unsigned i = 0; i < 16; i++) sums[i / 8][i % 8] *= factor;
            mix(sums[0], weights + first_lane, slice);
        }
        if (work.first_column + SLICE < width) {
            __syncthreads();
            high.store(slice);
            __syncthreads();
            if (is_active) mix(sums[1], weights + first_lane, slice);
        }
    }

    if (!is_active) return;
    const float factor = normaliser(largest, total, of_heads[more.d.at(token, p.heads + head)]);
#pragma unroll
    for (unsigned i = 0; i < 16; i++) {
        if (column_of(i) >= width) continue;
        if (work.finishes) {
            y[p.y.at(token, head * width + column_of(i))] = rounded(p, sums[i / 8][i % 8] * factor);
        } else {
            kept[column_of(i)] = sums[i / 8][i % 8];
        }
    }
    if (!work.finishes && lane == 0) {
        kept[work.softmax_at(p)] = largest;
        kept[work.softmax_at(p) + 1] = total;
    }
}
