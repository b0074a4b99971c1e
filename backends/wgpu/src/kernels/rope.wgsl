// A thread rotates one value with its partner in the other half of a head's first `count` values.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> rotations: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    let within = column % p.depth;
    if within >= p.count {
        y[at(p.y, token, column)] = x[at(p.a, token, column)];
        return;
    }
    let pairs = p.count / 2u;
    let cosine = rotations[at(p.b, token, within % pairs)];
    let sine = rotations[at(p.b, token, pairs + within % pairs)];
    let leads = within < pairs;
    let partner = x[at(p.a, token, select(column - pairs, column + pairs, leads))];
    let turned = select(partner, -partner, leads);
    y[at(p.y, token, column)] = rounded(fma(x[at(p.a, token, column)], cosine, turned * sine));
}
