// A block normalises one head, or the whole row, of one token.

KERNEL(x, weight) {
    const unsigned token = blockIdx.y, head = blockIdx.x * p.depth;
    const float* in = x + p.a.at(token, head);
    float squares = 0.0f;
    for (unsigned i = threadIdx.x; i < p.depth; i += THREADS) squares = fmaf(in[i], in[i], squares);
    const float rms = sqrtf(block_sum(squares) / static_cast<float>(p.depth) + p.factor);
    for (unsigned i = threadIdx.x; i < p.depth; i += THREADS) {
        y[p.y.at(token, head + i)] = rounded(p, in[i] / rms * weight[p.b.at(token, i)]);
    }
}
