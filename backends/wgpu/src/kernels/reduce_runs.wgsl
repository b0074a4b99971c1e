// A thread joins one run of `depth` columns. `first` is the number of the function.

@group(0) @binding(2) var<storage> x: array<f32>;

// In the order of `layerdiff_core::Reduction`.
const SUM = 0u;
const MEAN = 1u;
const LARGEST = 2u;
const SMALLEST = 3u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    let start = at(p.a, token, column * p.depth);
    var value = x[start];
    for (var i = 1u; i < p.depth; i++) {
        switch p.first {
            case LARGEST: { value = max(value, x[start + i]); }
            case SMALLEST: { value = min(value, x[start + i]); }
            case SUM, MEAN, default: { value += x[start + i]; }
        }
    }
    y[at(p.y, token, column)] = rounded(select(value, value / f32(p.depth), p.first == MEAN));
}
