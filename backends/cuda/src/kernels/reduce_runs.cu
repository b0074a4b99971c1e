// A thread joins one run of `depth` columns. `first` is the number of the function.

// In the order of `layerdiff_core::Reduction`.
enum Function : unsigned { SUM, MEAN, LARGEST, SMALLEST };

KERNEL(x, b) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    const float* run = x + p.a.at(token, column * p.depth);
    float value = run[0];
    for (unsigned i = 1; i < p.depth; i++) {
        switch (p.first) {
            case LARGEST: value = fmaxf(value, run[i]); break;
            case SMALLEST: value = fminf(value, run[i]); break;
            default: value += run[i]; break;
        }
    }
    y[p.y.at(token, column)] = rounded(p, p.first == MEAN ? value / p.depth : value);
}
