// A thread decodes one chunk of one token's row.

KERNEL(ids, b) {
    const unsigned chunk = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    // An id before this block of weights wraps around to a row past it.
    const unsigned row = __float_as_uint(ids[p.a.at(token, 0)]) - p.first;
    if (row >= p.count || chunk >= chunks_in_row(p)) return;
    const Chunk decoded = decode(p, planes, row, chunk);
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) {
        const unsigned column = chunk * CHUNK + i;
        if (column < p.columns) y[p.y.at(token, column)] = rounded(p, decoded.value[i]);
    }
}
