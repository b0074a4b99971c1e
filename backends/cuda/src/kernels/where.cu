// A thread overwrites one value of y, if its condition is not 0.

KERNEL(condition, values) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    if (condition[p.a.at(token, column)] == 0.0f) return;
    y[p.y.at(token, column)] = rounded(p, values[p.b.at(token, column)]);
}
