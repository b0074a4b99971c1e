// A thread updates one row of the state y for one token. `gates` holds each head's beta, then each head's decay.
// There are `heads` value heads of `count` rows of `depth` values, and `group` of them share a key head.

KERNEL(qkv, gates) {
    const unsigned row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= p.heads * p.count) return;
    const unsigned head = row / p.count, keys = p.heads / p.group * p.depth;
    const float* key = qkv + p.a.at(0, keys + head / p.group * p.depth);
    float* state = y + p.y.at(0, row * p.depth);
    const float beta = gates[p.b.at(0, head)], decay = gates[p.b.at(0, p.heads + head)];
    float squares = 0.0f, recalled = 0.0f;
    for (unsigned i = 0; i < p.depth; i++) {
        // At position 0 the state holds anything.
        state[i] = p.start == 0 ? 0.0f : state[i] * decay;
        squares = fmaf(key[i], key[i], squares);
        recalled = fmaf(state[i], key[i], recalled);
    }
    const float size = sqrtf(squares + p.factor);
    const float correction = (qkv[p.a.at(0, 2 * keys + row)] - recalled / size) * beta / size;
    for (unsigned i = 0; i < p.depth; i++) state[i] = fmaf(correction, key[i], state[i]);
}
