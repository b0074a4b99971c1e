// A thread rotates one value with its partner in the other half of the head.

KERNEL(x, rotations) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    const unsigned pairs = p.depth / 2, pair = column % pairs, own = p.a.at(token, column);
    const float cosine = rotations[p.b.at(token, pair)], sine = rotations[p.b.at(token, pairs + pair)];
    const float partner = column % p.depth < pairs ? -x[own + pairs] : x[own - pairs];
    y[p.y.at(token, column)] = rounded(p, fmaf(x[own], cosine, partner * sine));
}
