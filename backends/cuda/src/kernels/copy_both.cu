// A thread copies one value of `a` to y, and one of the `count` columns of `b` to z.

KERNEL_WITH_MORE(a, b, c, d, e, f, z) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, row = blockIdx.y;
    if (column < p.columns) y[p.y.at(row, column)] = a[p.a.at(row, column)];
    if (column < p.count) z[more.z.at(row, column)] = b[p.b.at(row, column)];
}
