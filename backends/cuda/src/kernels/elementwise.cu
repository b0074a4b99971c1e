// A thread computes one value. `b` has `depth` columns, which repeat.

KERNEL(a, b) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (column >= p.columns) return;
    const auto second = [&] { return b[p.b.at(token, column % p.depth)]; };
    float x = a[p.a.at(token, p.operation == SELECT ? static_cast<unsigned>(second()) : column)];
    switch (p.operation) {
        case ADD: x += second(); break;
        case MUL: x *= second(); break;
        case SILU: x *= sigmoid(x); break;
        // 1 + erf and 1 + tanh would cancel for negative x. These equal forms do not.
        case GELU: x *= 0.5f * erfcf(-0.70710678f * x); break;
        case GELU_TANH: x *= sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); break;
        case SIGMOID: x = sigmoid(x); break;
        case SCALE: x *= p.factor; break;
        case SOFT_CAP: x = soft_capped(p, x); break;
        case MUL_ADD: x = fmaf(x, second(), y[p.y.at(token, column)]); break;
        case MUL_RUNS: x *= b[p.b.at(token, column / p.group)]; break;
        default: break;
    }
    y[p.y.at(token, column)] = rounded(p, x);
}
