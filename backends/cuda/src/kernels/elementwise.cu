// A thread computes one value.

// The exponent is never positive, so nothing overflows.
__device__ inline float sigmoid(float x) {
    const float small = expf(-fabsf(x));
    return (x >= 0.0f ? 1.0f : small) / (1.0f + small);
}

KERNEL(a, b) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    float x = a[p.a.at(token, column)];
    switch (p.operation) {
        case COPY: break;
        case ADD: x += b[p.b.at(token, column)]; break;
        case MUL: x *= b[p.b.at(token, column)]; break;
        case SILU: x *= sigmoid(x); break;
        // 1 + erf and 1 + tanh would cancel for negative x. These equal forms do not.
        case GELU: x *= 0.5f * erfcf(-0.70710678f * x); break;
        case GELU_TANH: x *= sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); break;
    }
    y[p.y.at(token, column)] = rounded(p, x);
}
