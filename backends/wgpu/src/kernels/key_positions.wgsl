// A thread writes one of a token's chosen positions: those of at most `count` whole groups, then the rest, then −1.

// It is read only by the tokens that have more groups than they may choose.
@group(0) @binding(2) var<storage> best_groups: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    let groups = (p.start + token + 1u) / p.group;
    let passed_over = groups - min(groups, p.count);
    var position = passed_over * p.group + column;
    if passed_over > 0u && column < p.count * p.group {
        position = u32(best_groups[at(p.a, token, column / p.group)]) * p.group + column % p.group;
    }
    y[at(p.y, token, column)] = select(-1.0, f32(position), position <= p.start + token);
}
