// A thread adds the bound run of values to one output, in key order. Between runs the sum waits in y.

@group(0) @binding(2) var<storage> probabilities: array<f32>;
@group(0) @binding(3) var<storage> values: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    let oldest = first_visible(token);
    let newest = p.start + token;
    let first = max(oldest, p.first);
    let last = min(newest, p.first + p.count - 1u);
    if column >= p.columns || first > last {
        return;
    }
    let head = column / p.depth;
    let value_column = head / p.group * p.depth + column % p.depth;
    var sum = 0.0;
    if first > oldest {
        sum = y[at(p.y, token, column)];
    }
    for (var position = first; position <= last; position++) {
        let probability = probabilities[at(p.a, token, head * p.window + position - oldest)];
        sum = fma(probability, values[at(p.b, position - p.first, value_column)], sum);
    }
    y[at(p.y, token, column)] = select(sum, rounded(sum), last == newest);
}
