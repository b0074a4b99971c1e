// What attention's kernels share: which keys a token sees, and where a softmax waits that has seen only some.

// The most columns of a head's result that one block computes.
constexpr unsigned BLOCK_COLUMNS = 128;
// The `split` of a launch whose blocks take all keys, and write y themselves.
constexpr unsigned UNSPLIT = 0xFFFFFFFF;

// The position of the first key that a token sees.
__device__ inline unsigned oldest_key(const Parameters& p, const More& more, unsigned token) {
    const unsigned position = p.start + token;
    return max(max(position + 1, p.window) - p.window, position - position % more.chunk);
}

__device__ inline unsigned value_dim(const Parameters& p) { return p.columns / p.heads; }

__device__ inline unsigned column_blocks(const Parameters& p) { return (value_dim(p) - 1) / BLOCK_COLUMNS + 1; }

// The index of a head's partial result over one split of the keys. That has the weighted sums of the values, and then
// for each block of columns the largest score and the total of the weights, which are relative to that score.
__device__ inline unsigned partial(
    const Parameters& p, const More& more, Place place, unsigned token, unsigned head, unsigned split) {
    const unsigned first = oldest_key(p, more, 0) / more.split;
    const unsigned splits = (p.start + p.tokens - 1) / more.split + 1 - first;
    return place.at(token, (head * splits + split - first) * (value_dim(p) + 2 * column_blocks(p)));
}

// What a weight that is relative to the score `from` is multiplied by to be relative to the larger score `to`.
__device__ inline float rescaling(float from, float to) { return from == to ? 1.0f : expf(from - to); }

// What turns weighted sums into results. With no key and no sink it is finite, and the sums are zero.
__device__ inline float normaliser(float largest, float total, float sink) {
    const float overall = fmaxf(largest, sink), own = rescaling(largest, overall);
    return own / fmaf(total, own, rescaling(sink, overall));
}

// The work of one block: `ROWS` queries of one KV head, counted token by token, and the keys of one split that are
// passed. A query is one head of one token.
template <unsigned ROWS>
struct Work {
    unsigned kv_head, first_column, split;
    unsigned from, to;  // The positions of its keys.
    bool resumes;       // Whether an earlier launch has left partial results.
    bool finishes;      // Whether it writes y.

    __device__ Work(const Parameters& p, const More& more) {
        kv_head = blockIdx.z / column_blocks(p);
        first_column = blockIdx.z % column_blocks(p) * BLOCK_COLUMNS;
        split = p.first / more.split + blockIdx.x;
        const unsigned last_token = min((first_row() + ROWS - 1) / p.group, p.tokens - 1);
        const unsigned oldest = max(oldest_key(p, more, first_row() / p.group), split * more.split);
        const unsigned end = min(p.start + last_token + 1, (split + 1) * more.split);
        from = max(oldest, p.first);
        to = min(end, p.first + p.count);
        resumes = oldest < from;
        finishes = more.split == UNSPLIT && to == end;
    }

    // The latest queries have the most keys, so their blocks start first.
    __device__ static unsigned first_row() { return (gridDim.y - 1 - blockIdx.y) * ROWS; }

    // Where a partial result has this block's largest score, which its total follows.
    __device__ unsigned softmax_at(const Parameters& p) const { return value_dim(p) + first_column / BLOCK_COLUMNS * 2; }
};
