// A thread gives an indexer's score of one group of keys for one token. `count` groups are passed, from `first` on.
// A row of `queries` ends with the weight of each head, and `keys` has the key that stands for each group.

KERNEL(queries, keys) {
    const unsigned row = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (row >= p.count) return;
    float& score = y[p.y.at(token, p.first + row)];
    if (p.first + row >= (p.start + token + 1) / p.group) {
        score = MASKED;
        return;
    }
    const float *query = queries + p.a.at(token, 0), *key = keys + p.b.at(row, 0);
    float sum = 0.0f;
    for (unsigned head = 0; head < p.heads; head++) {
        float product = 0.0f;
        for (unsigned i = 0; i < p.depth; i++) product = fmaf(query[head * p.depth + i], key[i], product);
        sum = fmaf(query[p.heads * p.depth + head], fmaxf(product, 0.0f), sum);
    }
    score = sum;
}
