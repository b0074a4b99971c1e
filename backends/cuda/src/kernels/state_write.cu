// A thread updates one row of the state y of a scan or a delta rule, for one token.
// There are `heads` heads of `count` rows of `depth` values, and `group` of them share a key.
// `token` holds the keys, the values, and then each head's strength: beta, or a scan's time step.
// `decays` has `window` values for each head, which is 1 or `depth`: the logarithms of the decays, or a scan's rates.

// What `first` holds for a scan, which adds its value as it is. A delta rule adds what the state lacks of it.
constexpr unsigned SCAN = 0;

KERNEL(token, decays) {
    const unsigned row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= p.heads * p.count) return;
    const unsigned head = row / p.count, keys = p.heads / p.group * p.depth;
    const float* key = token + p.a.at(0, head / p.group * p.depth);
    const float* own_decays = decays + p.b.at(0, head * p.window);
    float* state = y + p.y.at(0, row * p.depth);
    const float strength = token[p.a.at(0, keys + p.heads * p.count + head)];
    const float elapsed = p.first == SCAN ? -strength : 1.0f;
    float recalled = 0.0f;
    for (unsigned i = 0; i < p.depth; i++) {
        // At position 0 the state holds anything.
        state[i] = p.start == 0 ? 0.0f : state[i] * expf(elapsed * own_decays[i % p.window]);
        recalled = fmaf(state[i], key[i], recalled);
    }
    const float written = strength * (token[p.a.at(0, keys + row)] - (p.first == SCAN ? 0.0f : recalled));
    for (unsigned i = 0; i < p.depth; i++) state[i] = fmaf(written, key[i], state[i]);
}
