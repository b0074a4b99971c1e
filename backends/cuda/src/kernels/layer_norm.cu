// A block normalises one head, or the whole row, of one token. The mean is taken off before squaring, so that a
// large mean does not cancel the variance.

KERNEL(x, weight_and_bias) {
    const unsigned token = blockIdx.y, head = blockIdx.x * p.depth;
    const float* in = x + p.a.at(token, head);
    const float* weight = weight_and_bias + p.b.at(token, 0);
    float sum = 0.0f, squares = 0.0f;
    for (unsigned i = threadIdx.x; i < p.depth; i += THREADS) sum += in[i];
    const float mean = block_sum(sum) / static_cast<float>(p.depth);
    for (unsigned i = threadIdx.x; i < p.depth; i += THREADS) squares = fmaf(in[i] - mean, in[i] - mean, squares);
    const float deviation = sqrtf(block_sum(squares) / static_cast<float>(p.depth) + p.factor);
    for (unsigned i = threadIdx.x; i < p.depth; i += THREADS) {
        y[p.y.at(token, head + i)] = rounded(p, fmaf((in[i] - mean) / deviation, weight[i], weight[p.depth + i]));
    }
}
