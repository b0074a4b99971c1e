// A group joins the partial results of one token's splits, for 16 columns of one head. Four threads share a column,
// and each takes every fourth split.

@group(0) @binding(2) var<storage> partials: array<f32>;
// Each head's slope, then each head's sink.
@group(0) @binding(3) var<storage> of_heads: array<f32>;

const COLUMNS = 16u;
const PHASES = THREADS / COLUMNS;

// Each thread's largest score, total and sum.
var<workgroup> of_threads: array<vec3<f32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = id.y;
    let head = id.z;
    let width = value_dim();
    let own = id.x * COLUMNS + thread % COLUMNS;
    let column = min(own, width - 1u);
    let first = oldest_key(token) / more.split;
    let splits = (p.start + token) / more.split + 1u - first;
    let start = partial(p.a, token, head, first);
    let size = width + 2u * column_groups();

    var largest = MASKED;
    for (var i = thread / COLUMNS; i < splits; i += PHASES) {
        largest = max(largest, partials[start + i * size + width]);
    }
    var sums = vec2(0.0);
    for (var i = thread / COLUMNS; i < splits; i += PHASES) {
        let each = start + i * size;
        sums += vec2(partials[each + width + 1u], partials[each + column]) * rescaling(partials[each + width], largest);
    }
    of_threads[thread] = vec3(largest, sums);
    workgroupBarrier();

    if thread >= COLUMNS || own >= width {
        return;
    }
    for (var other = thread; other < THREADS; other += COLUMNS) {
        largest = max(largest, of_threads[other].x);
    }
    sums = vec2(0.0);
    for (var other = thread; other < THREADS; other += COLUMNS) {
        let each = of_threads[other];
        sums += each.yz * rescaling(each.x, largest);
    }
    let sink = of_heads[at(p.b, token, p.heads + head)];
    y[at(p.y, token, head * width + column)] = rounded(sums.y * normaliser(largest, sums.x, sink));
}
