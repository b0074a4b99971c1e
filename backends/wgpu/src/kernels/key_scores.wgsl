// A thread gives an indexer's score of one group of keys for one token. `count` groups are bound, from `first` on.

// A token's queries, then the weight of each head.
@group(0) @binding(2) var<storage> queries: array<f32>;
// The key that stands for each group.
@group(0) @binding(3) var<storage> keys: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = id.y;
    if id.x >= p.count {
        return;
    }
    var score = MASKED;
    if p.first + id.x < (p.start + token + 1u) / p.group {
        score = 0.0;
        for (var head = 0u; head < p.heads; head++) {
            var product = 0.0;
            for (var i = 0u; i < p.depth; i++) {
                product = fma(queries[at(p.a, token, head * p.depth + i)], keys[at(p.b, id.x, i)], product);
            }
            score = fma(queries[at(p.a, token, p.heads * p.depth + head)], max(product, 0.0), score);
        }
    }
    y[at(p.y, token, p.first + id.x)] = score;
}
