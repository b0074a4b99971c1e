// A causal convolution with `depth` taps. A thread computes one value, but the first token's thread takes all the
// tokens that read the state, and then writes the new state.

KERNEL_WITH_MORE(x, weight, c, d, e, f, state) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y, kept = p.depth - 1;
    if (column >= p.columns || (first > 0 && first < kept)) return;
    // The rows of the state come first, and then those of x. At position 0 the state holds anything.
    const auto input = [&](unsigned row) {
        return row >= kept ? x[p.a.at(row - kept, column)] : p.start > 0 ? state[more.z.at(row, column)] : 0.0f;
    };
    for (unsigned token = first; token < (first == 0 ? min(kept, p.tokens) : first + 1); token++) {
        float sum = input(token) * weight[p.b.at(0, column)];
        for (unsigned tap = 1; tap <= kept; tap++) sum = fmaf(input(token + tap), weight[p.b.at(tap, column)], sum);
        y[p.y.at(token, column)] = rounded(p, sum);
    }
    for (unsigned row = 0; first == 0 && row < kept; row++) state[more.z.at(row, column)] = input(p.tokens + row);
}
