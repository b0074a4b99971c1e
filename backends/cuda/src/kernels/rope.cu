// A thread rotates one value with its partner. The rotated part of a head is `count` values from column `first` on.
// Partners lie `group` columns apart: side by side, or in the two halves of that part.

KERNEL(x, rotations) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    // Before the rotated part, this wraps around.
    const unsigned within = column % p.depth - p.first, own = p.a.at(token, column);
    if (within >= p.count) {
        y[p.y.at(token, column)] = x[own];
        return;
    }
    const unsigned pair = p.group == 1 ? within / 2 : within % p.group;
    const float cosine = rotations[p.b.at(token, pair)], sine = rotations[p.b.at(token, p.count / 2 + pair)];
    const float partner = within / p.group % 2 == 0 ? -x[own + p.group] : x[own - p.group];
    y[p.y.at(token, column)] = rounded(p, fmaf(x[own], cosine, partner * sine));
}
