// A team of threads computes 4 outputs for TOKENS tokens. Its members take turns at the spans of those 4 rows, so that
// loads are consecutive, and each weight is decoded once. No sum's order depends on TOKENS.
//
// Four neighbouring threads are the same member of four teams. They read the same inputs, which spares the cache.
//
// `p.heads` is the logarithm of a team's size, and `p.window` the outputs of one matrix. The rows of `x` are aligned to
// 16 bytes and padded to whole chunks. `b` is a bias under ADD. Under SELECT the planes hold rows of a stack of
// matrices, `b` has the one for each slot of a token, and the slots' inputs are `p.start` apart.

@group(0) @binding(2) var<storage> x: array<vec4<f32>>;
@group(0) @binding(3) var<storage> b: array<f32>;

const TEAM_ROWS = 4u;
const NEIGHBOURS = 4u;
// The tokens whose sums fit the 16 KiB of a group's memory at once.
const ROUND = min(TOKENS, 4u);

var<workgroup> partial: array<array<vec4<f32>, THREADS>, ROUND>;

// One chunk of four rows, with a column for each value.
alias Columns = array<mat4x4<f32>, 2>;

fn columns_of(packed: array<Packed, TEAM_ROWS>, i: u32) -> Columns {
    let w = array(weights(packed[0], i), weights(packed[1], i), weights(packed[2], i), weights(packed[3], i));
    let low = transpose(mat4x4(w[0].low, w[1].low, w[2].low, w[3].low));
    return array(low, transpose(mat4x4(w[0].high, w[1].high, w[2].high, w[3].high)));
}

fn add_products(sum: vec4<f32>, w: mat4x4<f32>, v: vec4<f32>) -> vec4<f32> {
    let halfway = fma(w[1], v.yyyy, fma(w[0], v.xxxx, sum));
    return fma(w[3], v.wwww, fma(w[2], v.zzzz, halfway));
}

// Adds a chunk's products for token `t` of the group's `tokens`. The first token's inputs start at `x[first]`.
fn add_chunk(sum: vec4<f32>, w: Columns, first: u32, t: u32, tokens: u32) -> vec4<f32> {
    if t > 0u && t >= tokens {
        return sum;
    }
    let index = first + t * (p.a.y / 4u);
    return add_products(add_products(sum, w[0], x[index]), w[1], x[index + 1u]);
}

// The row of the planes that gives output 0. A row before them wraps around to one past them, and an id that is no
// matrix's gives the first row past them.
fn origin_of(token: u32, slot: u32) -> u32 {
    if TOKENS > 1u || p.operation != SELECT {
        return 0u;
    }
    // Under fast-math only its bits can tell that it is NaN.
    let id = b[at(p.b, token, slot)];
    let is_small = (bitcast<u32>(id) & ~SIGN) < 0x4B800000u;
    let index = u32(select(0.0, abs(id), is_small));
    let is_known = is_small && f32(index) == id && index <= (p.first + p.count - 1u) / p.window;
    return select(p.count, index * p.window - p.first, is_known);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) tile: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let members = 1u << p.heads;
    let group_rows = (THREADS * TEAM_ROWS) >> p.heads;
    let first_output = tile.x * group_rows;
    let first_token = tile.y * TOKENS;
    let slot = tile.z;
    let tokens = min(TOKENS, p.tokens - first_token);
    let origin = origin_of(first_token, slot);

    let team = ((thread / NEIGHBOURS) >> p.heads) * NEIGHBOURS + thread % NEIGHBOURS;
    let outputs = first_output + team * TEAM_ROWS + vec4(0u, 1u, 2u, 3u);
    // Rows outside the planes repeat the last one and are not written.
    let rows = min(origin + outputs, vec4(p.count - 1u));
    let inputs = at(p.a, first_token, slot * p.start) / 4u;

    var sums = array<vec4<f32>, 8>();
    if outputs.x < p.window && any(origin + outputs < vec4(p.count)) {
        // Every member has a span. The loops test at their ends, or llvmpipe would run each body once more for nothing.
        var span = (thread / NEIGHBOURS) & (members - 1u);
        loop {
            let packed = array(load(rows.x, span), load(rows.y, span), load(rows.z, span), load(rows.w, span));
            var i = 0u;
            loop {
                let w = columns_of(packed, i);
                let first = inputs + 2u * chunk_at(span, i);
                // Written out, as constant indices keep the sums in registers and WGSL cannot ask for unrolling.
                sums[0] = add_chunk(sums[0], w, first, 0u, tokens);
                if TOKENS > 1u {
                    sums[1] = add_chunk(sums[1], w, first, 1u, tokens);
                    sums[2] = add_chunk(sums[2], w, first, 2u, tokens);
                    sums[3] = add_chunk(sums[3], w, first, 3u, tokens);
                    sums[4] = add_chunk(sums[4], w, first, 4u, tokens);
                    sums[5] = add_chunk(sums[5], w, first, 5u, tokens);
                    sums[6] = add_chunk(sums[6], w, first, 6u, tokens);
                    sums[7] = add_chunk(sums[7], w, first, 7u, tokens);
                }
                continuing {
                    i++;
                    break if i == SPAN;
                }
            }
            continuing {
                span += members;
                break if span >= spans_in_row();
            }
        }
    }

    let place = Place(first_output, slot, origin);
    finish(array(sums[0], sums[1], sums[2], sums[3]), thread, place, first_token, min(tokens, ROUND));
    if TOKENS > ROUND {
        workgroupBarrier();
        finish(array(sums[4], sums[5], sums[6], sums[7]), thread, place, first_token + ROUND, max(tokens, ROUND) - ROUND);
    }
}

// Which outputs a group computes.
struct Place {
    first_output: u32,
    slot: u32,
    origin: u32,
}

// Adds up the members' sums for some tokens, and writes the results. A thread does that for one team and one token.
fn finish(sums: array<vec4<f32>, 4>, thread: u32, place: Place, first_token: u32, tokens: u32) {
    partial[0][thread] = sums[0];
    if ROUND > 1u {
        partial[1u % ROUND][thread] = sums[1];
        partial[2u % ROUND][thread] = sums[2];
        partial[3u % ROUND][thread] = sums[3];
    }
    workgroupBarrier();

    let members = 1u << p.heads;
    let teams = THREADS >> p.heads;
    for (var index = thread; index < tokens * teams; index += THREADS) {
        let t = (index << p.heads) / THREADS;
        let team = index & (teams - 1u);
        let first = team / NEIGHBOURS * NEIGHBOURS * members + team % NEIGHBOURS;
        var total = vec4(0.0);
        for (var other = 0u; other < members; other++) {
            total += partial[t][first + other * NEIGHBOURS];
        }
        for (var r = 0u; r < TEAM_ROWS; r++) {
            let output = place.first_output + team * TEAM_ROWS + r;
            if output < p.window && place.origin + output < p.count {
                var value = total[r];
                if p.operation == ADD {
                    value += b[at(p.b, first_token + t, output)];
                }
                y[at(p.y, first_token + t, place.slot * p.window + output)] = rounded(value);
            }
        }
    }
}
