// As `softmax`, with masked scores, position biases and a sink. A head has `count` biases, one for each distance.
// `of_heads` has each head's slope, then each head's sink.

KERNEL(biases, of_heads) {
    const unsigned head = blockIdx.x, token = blockIdx.y, keys = p.start + token + 1 - first_visible(p, token);
    const float slope = of_heads[p.b.at(token, head)], sink = of_heads[p.b.at(token, p.heads + head)];
    float* scores = y + p.y.at(token, head * p.window);

    float largest = sink;
    for (unsigned i = threadIdx.x; i < keys; i += THREADS) {
        if (scores[i] == MASKED) continue;
        const unsigned distance = keys - 1 - i;
        float score = p.operation == SOFT_CAP ? soft_capped(p, scores[i]) : scores[i];
        score -= slope * static_cast<float>(distance);
        scores[i] = distance < p.count ? score + biases[p.a.at(token, head * p.count + distance)] : score;
        largest = fmaxf(largest, scores[i]);
    }
    largest = block_max(largest);

    float total = 0.0f;
    for (unsigned i = threadIdx.x; i < keys; i += THREADS) {
        scores[i] = scores[i] == MASKED ? 0.0f : expf(scores[i] - largest);
        total += scores[i];
    }
    total = block_sum(total) + expf(sink - largest);
    for (unsigned i = threadIdx.x; i < keys; i += THREADS) scores[i] /= total;
}
