// A thread multiplies one row of the state by one token's query. The sizes are those of delta_write.cu.

KERNEL(qkv, state) {
    const unsigned row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= p.columns) return;
    const float* query = qkv + p.a.at(0, row / p.count / p.group * p.depth);
    float squares = 0.0f, sum = 0.0f;
    for (unsigned i = 0; i < p.depth; i++) {
        squares = fmaf(query[i], query[i], squares);
        sum = fmaf(state[p.b.at(0, row * p.depth + i)], query[i], sum);
    }
    y[p.y.at(0, row)] = rounded(p, sum / sqrtf((squares + p.factor) * static_cast<float>(p.depth)));
}
