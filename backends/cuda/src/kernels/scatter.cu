// A thread looks for its own column among the `count` ids, so that equal ids cause no race.

KERNEL(ids, values) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    for (unsigned slot = 0; slot < p.count; slot++) {
        if (ids[p.a.at(token, slot)] == column) y[p.y.at(token, column)] = rounded(p, values[p.b.at(token, slot)]);
    }
}
