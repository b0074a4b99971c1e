// A thread scores one key for one head of one token. A head's scores start at its first visible key.

KERNEL(queries, keys) {
    const unsigned row = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y, head = blockIdx.z;
    const unsigned position = p.first + row, oldest = first_visible(p, token);
    if (row >= p.count || position < oldest || position > p.start + token) return;
    const float* query = queries + p.a.at(token, head * p.depth);
    const float* key = keys + p.b.at(row, head / p.group * p.depth);
    float score = 0.0f;
    for (unsigned i = 0; i < p.depth; i++) score = fmaf(query[i], key[i], score);
    y[p.y.at(token, head * p.window + position - oldest)] = score * p.factor;
}
