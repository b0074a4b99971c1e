// A thread scores one key for one head of one token. A head's scores start at its first visible key.

@group(0) @binding(2) var<storage> queries: array<f32>;
@group(0) @binding(3) var<storage> keys: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let position = p.first + id.x;
    let token = id.y;
    let head = id.z;
    if id.x >= p.count || position < first_visible(token) || position > p.start + token {
        return;
    }
    let query = at(p.a, token, head * p.depth);
    let key = at(p.b, id.x, head / p.group * p.depth);
    var score = 0.0;
    for (var i = 0u; i < p.depth; i++) {
        score = fma(queries[query + i], keys[key + i], score);
    }
    y[at(p.y, token, head * p.window + position - first_visible(token))] = score * p.factor;
}
