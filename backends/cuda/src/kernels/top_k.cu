// A thread ranks one of the `count` experts for one token, and writes its index if it is among the best.

// Orders all bit patterns, NaN included, so that every rank is taken exactly once.
__device__ inline unsigned key(float logit) {
    const unsigned bits = __float_as_uint(logit);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

KERNEL(logits, b) {
    const unsigned expert = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (expert >= p.count) return;
    const float* row = logits + p.a.at(token, 0);
    const unsigned own = key(row[expert]);
    unsigned rank = 0;
    for (unsigned other = 0; other < p.count; other++) {
        rank += key(row[other]) > own || (key(row[other]) == own && other < expert);
    }
    if (rank < p.columns) y[p.y.at(token, rank)] = static_cast<float>(expert);
}
