// A thread decodes one span of one token's row.

KERNEL(ids, b) {
    const unsigned span = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    // An id before this block of weights wraps around to a row past it.
    const unsigned row = __float_as_uint(ids[p.a.at(token, 0)]) - p.first;
    if (row >= p.count || span >= spans_in_row(p)) return;
    const Packed packed = load(p, planes, spot(p, row, span));
#pragma unroll
    for (unsigned i = 0; i < SPAN; i++) {
        const Chunk decoded = weights(packed, i);
#pragma unroll
        for (unsigned k = 0; k < CHUNK; k++) {
            const unsigned column = chunk_at(span, i) * CHUNK + k;
            if (column < p.columns) y[p.y.at(token, column)] = rounded(p, decoded.value[k]);
        }
    }
}
