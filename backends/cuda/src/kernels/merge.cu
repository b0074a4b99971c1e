// A block joins the partial results of one token's splits, for 16 columns of one head. Four threads share a column,
// and each takes every fourth split. `of_heads` has each head's slope, then each head's sink.

constexpr unsigned COLUMNS = 16, PHASES = THREADS / COLUMNS;

KERNEL_WITH_MORE(partials, of_heads, c, d, e, f, z) {
    __shared__ float maxima[THREADS], totals[THREADS], sums[THREADS];
    const unsigned token = blockIdx.y, head = blockIdx.z, width = value_dim(p);
    const unsigned own = blockIdx.x * COLUMNS + threadIdx.x % COLUMNS, column = min(own, width - 1);
    const unsigned first = oldest_key(p, more, token) / more.split, splits = (p.start + token) / more.split + 1 - first;
    const float* all = partials + partial(p, more, p.a, token, head, first);
    const unsigned size = width + 2 * column_blocks(p);

    float largest = MASKED, total = 0.0f, sum = 0.0f;
#pragma unroll 8
    for (unsigned i = threadIdx.x / COLUMNS; i < splits; i += PHASES) largest = fmaxf(largest, all[i * size + width]);
#pragma unroll 8
    for (unsigned i = threadIdx.x / COLUMNS; i < splits; i += PHASES) {
        const float factor = rescaling(all[i * size + width], largest);
        total = fmaf(all[i * size + width + 1], factor, total);
        sum = fmaf(all[i * size + column], factor, sum);
    }
    maxima[threadIdx.x] = largest;
    totals[threadIdx.x] = total;
    sums[threadIdx.x] = sum;
    __syncthreads();

    if (threadIdx.x >= COLUMNS || own >= width) return;
    for (unsigned other = threadIdx.x; other < THREADS; other += COLUMNS) largest = fmaxf(largest, maxima[other]);
    total = sum = 0.0f;
    for (unsigned other = threadIdx.x; other < THREADS; other += COLUMNS) {
        const float factor = rescaling(maxima[other], largest);
        total = fmaf(totals[other], factor, total);
        sum = fmaf(sums[other], factor, sum);
    }
    const float sink = of_heads[p.b.at(token, p.heads + head)];
    y[p.y.at(token, head * width + column)] = rounded(p, sum * normaliser(largest, total, sink));
}
