// A thread adds a run of values to one output, in key order. Between runs the sum waits in y.

KERNEL(probabilities, values) {
    const unsigned column = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    const unsigned oldest = first_visible(p, token), newest = p.start + token;
    const unsigned first = max(oldest, p.first), last = min(newest, p.first + p.count - 1);
    if (column >= p.columns || first > last) return;
    const unsigned head = column / p.depth, value_column = head / p.group * p.depth + column % p.depth;
    const float* weights = probabilities + p.a.at(token, head * p.window);
    float& out = y[p.y.at(token, column)];
    float sum = first > oldest ? out : 0.0f;
    for (unsigned position = first; position <= last; position++) {
        sum = fmaf(weights[position - oldest], values[p.b.at(position - p.first, value_column)], sum);
    }
    out = last == newest ? rounded(p, sum) : sum;
}
