// A thread multiplies one row of the state by one token's query. The sizes are those of state_write.cu.

KERNEL(queries, state) {
    const unsigned row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= p.columns) return;
    const float* query = queries + p.a.at(0, row / p.count / p.group * p.depth);
    float sum = 0.0f;
    for (unsigned i = 0; i < p.depth; i++) sum = fmaf(state[p.b.at(0, row * p.depth + i)], query[i], sum);
    y[p.y.at(0, row)] = rounded(p, sum);
}
