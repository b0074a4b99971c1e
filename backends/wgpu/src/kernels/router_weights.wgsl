// A thread weighs one chosen expert of one token. Renormalising is a softmax over the chosen experts alone.

@group(0) @binding(2) var<storage> logits: array<f32>;
@group(0) @binding(3) var<storage> ids: array<f32>;

fn chosen(token: u32, slot: u32) -> f32 {
    return logits[at(p.a, token, min(u32(ids[at(p.b, token, slot)]), p.count - 1u))];
}

fn rival(token: u32, i: u32) -> f32 {
    if p.operation == RENORMALISE {
        return chosen(token, i);
    }
    return logits[at(p.a, token, i)];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let slot = id.x;
    let token = id.y;
    if slot >= p.columns {
        return;
    }
    let rivals = select(p.count, p.columns, p.operation == RENORMALISE);
    var largest = chosen(token, slot);
    for (var i = 0u; i < rivals; i++) {
        largest = max(largest, rival(token, i));
    }
    var total = 0.0;
    for (var i = 0u; i < rivals; i++) {
        total += exp(rival(token, i) - largest);
    }
    y[at(p.y, token, slot)] = rounded(exp(chosen(token, slot) - largest) / total);
}
