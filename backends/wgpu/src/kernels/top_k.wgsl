// A thread ranks one of the `count` experts for one token, and writes its index if it is among the best.

@group(0) @binding(2) var<storage> logits: array<u32>;

// Orders all bit patterns, NaN included, so that every rank is taken exactly once.
fn key(token: u32, expert: u32) -> u32 {
    let bits = logits[at(p.a, token, expert)];
    return select(~bits, bits | SIGN, bits < SIGN);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let expert = id.x;
    let token = id.y;
    if expert >= p.count {
        return;
    }
    let own = key(token, expert);
    var rank = 0u;
    for (var other = 0u; other < p.count; other++) {
        let theirs = key(token, other);
        rank += u32(theirs > own || (theirs == own && other < expert));
    }
    if rank < p.columns {
        y[at(p.y, token, rank)] = f32(expert);
    }
}
