// A group turns the scores of one head of one token into probabilities, in place.

fn score(i: u32) -> f32 {
    if p.operation == SOFT_CAP {
        return soft_capped(y[i]);
    }
    return y[i];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    let first = at(p.y, token, id.x * p.window);
    let end = first + p.start + token + 1u - first_visible(token);

    // A real score seeds the maximum: every score may lie below any constant.
    var largest = score(first);
    for (var i = first + thread; i < end; i += THREADS) {
        largest = max(largest, score(i));
    }
    largest = group_max(largest, thread);
    // Every thread has read the seed before one overwrites it.
    storageBarrier();

    var total = 0.0;
    for (var i = first + thread; i < end; i += THREADS) {
        let weight = exp(score(i) - largest);
        y[i] = weight;
        total += weight;
    }
    total = group_sum(total, thread);
    for (var i = first + thread; i < end; i += THREADS) {
        y[i] /= total;
    }
}
