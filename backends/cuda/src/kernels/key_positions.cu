// A thread writes one of a token's chosen positions: those of at most `count` whole groups, then the rest, then -1.
// `best_groups` is read only by the tokens that have more groups than they may choose.

KERNEL(best_groups, b) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    const unsigned groups = (p.start + token + 1) / p.group, passed_over = groups - min(groups, p.count);
    unsigned position = passed_over * p.group + column;
    if (passed_over > 0 && column < p.count * p.group) {
        position = static_cast<unsigned>(best_groups[p.a.at(token, column / p.group)]) * p.group + column % p.group;
    }
    y[p.y.at(token, column)] = position <= p.start + token ? static_cast<float>(position) : -1.0f;
}
