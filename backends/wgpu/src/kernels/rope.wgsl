// A thread rotates one value with its partner. The rotated part of a head is `count` values from column `first` on.
// Partners lie `group` columns apart: side by side, or in the two halves of that part.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> rotations: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let token = id.y;
    if column >= p.columns {
        return;
    }
    // Before the rotated part, this wraps around.
    let within = column % p.depth - p.first;
    if within >= p.count {
        y[at(p.y, token, column)] = x[at(p.a, token, column)];
        return;
    }
    let pair = select(within % p.group, within / 2u, p.group == 1u);
    let cosine = rotations[at(p.b, token, pair)];
    let sine = rotations[at(p.b, token, p.count / 2u + pair)];
    let leads = within / p.group % 2u == 0u;
    let partner = x[at(p.a, token, select(column - p.group, column + p.group, leads))];
    let turned = select(partner, -partner, leads);
    y[at(p.y, token, column)] = rounded(fma(x[at(p.a, token, column)], cosine, turned * sine));
}
