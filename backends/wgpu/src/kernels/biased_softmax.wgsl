// As `softmax`, with masked scores, position biases and a sink. A head has `count` biases, one for each distance.

@group(0) @binding(2) var<storage> biases: array<f32>;
// Each head's slope, then each head's sink.
@group(0) @binding(3) var<storage> of_heads: array<f32>;

fn biased(product: f32, token: u32, head: u32, distance: u32) -> f32 {
    var score = product;
    if p.operation == SOFT_CAP {
        score = soft_capped(score);
    }
    score -= of_heads[at(p.b, token, head)] * f32(distance);
    if distance < p.count {
        score += biases[at(p.a, token, head * p.count + distance)];
    }
    return select(score, MASKED, product == MASKED);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = id.x;
    let token = id.y;
    let first = at(p.y, token, head * p.window);
    let end = first + p.start + token + 1u - first_visible(token);
    let sink = of_heads[at(p.b, token, p.heads + head)];

    var largest = sink;
    for (var i = first + thread; i < end; i += THREADS) {
        y[i] = biased(y[i], token, head, end - 1u - i);
        largest = max(largest, y[i]);
    }
    largest = group_max(largest, thread);

    var total = 0.0;
    for (var i = first + thread; i < end; i += THREADS) {
        y[i] = select(exp(y[i] - largest), 0.0, y[i] == MASKED);
        total += y[i];
    }
    total = group_sum(total, thread) + exp(max(sink - largest, -200.0));
    for (var i = first + thread; i < end; i += THREADS) {
        y[i] /= total;
    }
}
