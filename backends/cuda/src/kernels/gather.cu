// A thread copies one of the `count` columns of x. An id that names none writes nothing.

KERNEL(x, ids) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    const float source = ids[p.b.at(token, column)];
    if (!(source >= 0.0f && source < p.count)) return;
    y[p.y.at(token, column)] = rounded(p, x[p.a.at(token, static_cast<unsigned>(source))]);
}
