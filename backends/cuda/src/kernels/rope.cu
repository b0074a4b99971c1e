// A thread rotates one value with its partner in the other half of a head's first `count` values.

KERNEL(x, rotations) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    const unsigned within = column % p.depth, pairs = p.count / 2, pair = within % pairs, own = p.a.at(token, column);
    if (within >= p.count) {
        y[p.y.at(token, column)] = x[own];
        return;
    }
    const float cosine = rotations[p.b.at(token, pair)], sine = rotations[p.b.at(token, pairs + pair)];
    const float partner = within < pairs ? -x[own + pairs] : x[own - pairs];
    y[p.y.at(token, column)] = rounded(p, fmaf(x[own], cosine, partner * sine));
}
