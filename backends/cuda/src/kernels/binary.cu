// A thread computes one value. `first` is the number of the function.

// In the order of `layerdiff_core::Binary`.
enum Function : unsigned { PLUS, MINUS, TIMES, OVER, SMALLER, LARGER, POWER, GREATER, GREATER_EQUAL, EQUAL };

__device__ inline float apply(unsigned function, float a, float b) {
    switch (function) {
        case PLUS: return a + b;
        case MINUS: return a - b;
        case TIMES: return a * b;
        case OVER: return a / b;
        case SMALLER: return fminf(a, b);
        case LARGER: return fmaxf(a, b);
        case POWER: return powf(a, b);
        case GREATER: return a > b;
        case GREATER_EQUAL: return a >= b;
        case EQUAL: return a == b;
        default: return a;
    }
}

KERNEL(a, b) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    y[p.y.at(token, column)] = rounded(p, apply(p.first, a[p.a.at(token, column)], b[p.b.at(token, column)]));
}
