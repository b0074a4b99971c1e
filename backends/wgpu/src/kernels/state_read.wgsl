// A thread multiplies one row of the state by one token's query. The sizes are those of state_write.wgsl.

@group(0) @binding(2) var<storage> queries: array<f32>;
@group(0) @binding(3) var<storage> state: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.x;
    if row >= p.columns {
        return;
    }
    let query = at(p.a, 0u, row / p.count / p.group * p.depth);
    var sum = 0.0;
    for (var i = 0u; i < p.depth; i++) {
        sum = fma(state[at(p.b, 0u, row * p.depth + i)], queries[query + i], sum);
    }
    y[at(p.y, 0u, row)] = rounded(sum);
}
