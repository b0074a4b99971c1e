// A thread weighs one chosen expert of one token. Renormalising is a softmax over the chosen experts alone.

KERNEL(logits, ids) {
    const unsigned slot = blockIdx.x * THREADS + threadIdx.x, token = blockIdx.y;
    if (slot >= p.columns) return;
    const float* row = logits + p.a.at(token, 0);
    const auto chosen = [&](unsigned i) {
        const float id = ids[p.b.at(token, i)];
        return row[id >= 0.0f && id < p.count ? static_cast<unsigned>(id) : 0];
    };
    const auto rival = [&](unsigned i) { return p.operation == RENORMALISE ? chosen(i) : row[i]; };
    const unsigned rivals = p.operation == RENORMALISE ? p.columns : p.count;
    float largest = chosen(slot), total = 0.0f;
    for (unsigned i = 0; i < rivals; i++) largest = fmaxf(largest, rival(i));
    for (unsigned i = 0; i < rivals; i++) total += expf(rival(i) - largest);
    y[p.y.at(token, slot)] = rounded(p, expf(chosen(slot) - largest) / total);
}
