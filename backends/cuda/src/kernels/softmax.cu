// A block turns the scores of one head of one token into probabilities, in place.

KERNEL(a, b) {
    const unsigned token = blockIdx.y, keys = p.start + token + 1 - first_visible(p, token);
    float* scores = y + p.y.at(token, blockIdx.x * p.window);
    const auto score = [&](unsigned i) { return p.operation == SOFT_CAP ? soft_capped(p, scores[i]) : scores[i]; };

    // A real score seeds the maximum: every score may lie below any constant.
    float largest = score(0);
    for (unsigned i = threadIdx.x; i < keys; i += THREADS) largest = fmaxf(largest, score(i));
    largest = block_max(largest);

    float total = 0.0f;
    for (unsigned i = threadIdx.x; i < keys; i += THREADS) {
        scores[i] = expf(score(i) - largest);
        total += scores[i];
    }
    total = block_sum(total);
    for (unsigned i = threadIdx.x; i < keys; i += THREADS) scores[i] /= total;
}
