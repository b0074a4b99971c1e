// A thread computes one value. `first` is the number of the function.

// In the order of `layerdiff_core::Unary`.
enum Function : unsigned {
    NEG, ABS, SQUARE, SQRT, RSQRT, RECIPROCAL, EXP, EXPM1, LOG, LOG1P, TANH, SIN, COS, ERF, RELU, SOFTPLUS, FLOOR,
    SIGNUM, LOGISTIC
};

__device__ inline float apply(unsigned function, float x) {
    // The exponent is never positive, so nothing overflows.
    const auto small = [&] { return expf(-fabsf(x)); };
    switch (function) {
        case NEG: return -x;
        case ABS: return fabsf(x);
        case SQUARE: return x * x;
        case SQRT: return sqrtf(x);
        case RSQRT: return rsqrtf(x);
        case RECIPROCAL: return 1.0f / x;
        case EXP: return expf(x);
        case EXPM1: return expm1f(x);
        case LOG: return logarithm(x);
        case LOG1P: return log_one_plus(x);
        case TANH: return tanhf(x);
        case SIN: return sinf(x);
        case COS: return cosf(x);
        case ERF: return erff(x);
        case RELU: return x < 0.0f ? 0.0f : x;
        case SOFTPLUS: return fmaxf(x, 0.0f) + log_one_plus(small());
        case FLOOR: return floorf(x);
        case SIGNUM: return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x;
        case LOGISTIC: return (x >= 0.0f ? 1.0f : small()) / (1.0f + small());
        default: return x;
    }
}

KERNEL(a, b) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    y[p.y.at(token, column)] = rounded(p, apply(p.first, a[p.a.at(token, column)]));
}
