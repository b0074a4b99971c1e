// A group computes 32 outputs of 8 tokens. Each team of 8 neighbouring threads takes 4 weight rows and
// reads consecutive chunks of them, so a weight is decoded once for all 8 tokens. The only barrier comes
// before a team adds up its sums.

@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> bias: array<f32>;

const TEAM = 8u;
const TILE_TOKENS = 8u;
const TILE_ROWS = 32u;

var<workgroup> partial: array<array<vec4<f32>, TILE_TOKENS>, THREADS>;

// Four inputs. Past the row's end, where anything may lie, they are zero.
fn inputs(token: u32, column: u32) -> vec4<f32> {
    let columns = column + vec4(0u, 1u, 2u, 3u);
    let i = at(p.a, token, 0u) + min(columns, vec4(p.depth - 1u));
    return select(vec4(0.0), vec4(x[i.x], x[i.y], x[i.z], x[i.w]), columns < vec4(p.depth));
}

fn add_products(sum: vec4<f32>, weights: mat4x4<f32>, v: vec4<f32>) -> vec4<f32> {
    let halfway = fma(weights[1], v.yyyy, fma(weights[0], v.xxxx, sum));
    return fma(weights[3], v.wwww, fma(weights[2], v.zzzz, halfway));
}

// One chunk of four weight rows, with a column for each value.
fn weights(rows: vec4<u32>, chunk: u32) -> array<mat4x4<f32>, 2> {
    let w = array(decode(rows.x, chunk), decode(rows.y, chunk), decode(rows.z, chunk), decode(rows.w, chunk));
    let low = transpose(mat4x4(w[0].low, w[1].low, w[2].low, w[3].low));
    return array(low, transpose(mat4x4(w[0].high, w[1].high, w[2].high, w[3].high)));
}

fn add_chunk(sum: vec4<f32>, w: array<mat4x4<f32>, 2>, token: u32, chunk: u32) -> vec4<f32> {
    if token >= p.tokens {
        return sum;
    }
    let halfway = add_products(sum, w[0], inputs(token, 8u * chunk));
    return add_products(halfway, w[1], inputs(token, 8u * chunk + 4u));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) tile: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let member = thread % TEAM;
    let first_row = tile.x * TILE_ROWS + thread / TEAM * 4u;
    let first_token = tile.y * TILE_TOKENS;
    // Rows past the edge repeat the last one and are not written.
    let rows = min(first_row + vec4(0u, 1u, 2u, 3u), vec4(p.columns - 1u));

    var sums: array<vec4<f32>, TILE_TOKENS>;
    var chunk = member;
    // A lone token has its own loop, because llvmpipe runs even the branches that no thread takes.
    for (; first_token + 1u == p.tokens && chunk < chunks_in_row(); chunk += TEAM) {
        sums[0] = add_chunk(sums[0], weights(rows, chunk), first_token, chunk);
    }
    for (; chunk < chunks_in_row(); chunk += TEAM) {
        let w = weights(rows, chunk);
        // Written out, as constant indices keep the sums in registers and WGSL cannot ask for unrolling.
        sums[0] = add_chunk(sums[0], w, first_token, chunk);
        sums[1] = add_chunk(sums[1], w, first_token + 1u, chunk);
        sums[2] = add_chunk(sums[2], w, first_token + 2u, chunk);
        sums[3] = add_chunk(sums[3], w, first_token + 3u, chunk);
        sums[4] = add_chunk(sums[4], w, first_token + 4u, chunk);
        sums[5] = add_chunk(sums[5], w, first_token + 5u, chunk);
        sums[6] = add_chunk(sums[6], w, first_token + 6u, chunk);
        sums[7] = add_chunk(sums[7], w, first_token + 7u, chunk);
    }
    partial[thread] = sums;
    workgroupBarrier();

    // Each member finishes one token.
    let token = first_token + member;
    if token >= p.tokens {
        return;
    }
    var total = vec4(0.0);
    for (var other = 0u; other < TEAM; other++) {
        total += partial[thread - member + other][member];
    }
    for (var i = 0u; i < 4u && first_row + i < p.columns; i++) {
        var value = total[i];
        if p.operation == ADD {
            value += bias[at(p.b, token, first_row + i)];
        }
        y[at(p.y, token, first_row + i)] = rounded(value);
    }
}
