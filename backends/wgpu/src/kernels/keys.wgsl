// What attention's kernels share: which keys a token sees, and where a softmax waits that has seen only some.

// The most columns of a head's result that one group computes.
const GROUP_COLUMNS = 128u;
// The `split` of a launch whose groups take all keys, and write y themselves.
const UNSPLIT = 0xFFFFFFFFu;

// The position of the first key that a token sees.
fn oldest_key(token: u32) -> u32 {
    let position = p.start + token;
    return max(max(position + 1u, p.window) - p.window, position - position % more.chunk);
}

fn value_dim() -> u32 {
    return p.columns / p.heads;
}

fn column_groups() -> u32 {
    return (value_dim() - 1u) / GROUP_COLUMNS + 1u;
}

// The index of a head's partial result over one split of the keys. That has the weighted sums of the values, and then
// for each group of columns the largest score and the total of the weights, which are relative to that score.
fn partial(place: vec2<u32>, token: u32, head: u32, split: u32) -> u32 {
    let first = oldest_key(0u) / more.split;
    let splits = (p.start + p.tokens - 1u) / more.split + 1u - first;
    return at(place, token, (head * splits + split - first) * (value_dim() + 2u * column_groups()));
}

// What a weight that is relative to the score `before` is multiplied by to be relative to the larger score `after`.
fn rescaling(before: f32, after: f32) -> f32 {
    return select(exp(max(before - after, -200.0)), 1.0, before == after);
}

// What turns weighted sums into results. With no key and no sink it is finite, and the sums are zero.
fn normaliser(largest: f32, total: f32, sink: f32) -> f32 {
    let overall = max(largest, sink);
    let own = rescaling(largest, overall);
    return own / fma(total, own, rescaling(sink, overall));
}
