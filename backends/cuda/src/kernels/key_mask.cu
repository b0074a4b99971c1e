// A thread masks all heads' scores of one key of one token, unless it is among the token's `count` chosen positions.
// Positions count from `first`, and the chosen ones from 0.

KERNEL(chosen, b) {
    const unsigned slot = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    const unsigned position = first_visible(p, token) + slot;
    if (position > p.start + token) return;
    for (unsigned i = 0; i < p.count; i++) {
        if (chosen[p.a.at(token, i)] == static_cast<float>(p.first + position)) return;
    }
    for (unsigned head = 0; head < p.heads; head++) y[p.y.at(token, head * p.window + slot)] = MASKED;
}
