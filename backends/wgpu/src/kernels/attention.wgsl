// A group attends for 16 queries of one KV head, counted token by token. A query is one head of one token. The group
// takes those keys of one split that are bound, with an online softmax over tiles of 32. Tiles start at multiples of 32
// positions, so a query's sums do not depend on the others in its group.
//
// Eight threads share a query. Each scores four keys of a tile, and then sums 16 columns of the values.

@group(0) @binding(2) var<storage> queries: array<f32>;
@group(0) @binding(3) var<storage> keys: array<f32>;
@group(0) @binding(7) var<storage> values: array<f32>;
// Each head's slope, then each head's sink.
@group(0) @binding(4) var<storage> of_heads: array<f32>;
@group(0) @binding(5) var<storage> biases: array<f32>;
@group(0) @binding(6) var<storage> chosen: array<f32>;
@group(0) @binding(8) var<storage, read_write> partials: array<f32>;

const ROWS = 16u;
const LANES = 8u;
const TILE = 32u;
// A tile passes through workgroup memory 64 columns at a time.
const SLICE = 64u;
const QUADS = SLICE / 4u;
// The padding puts consecutive rows in different banks.
const PITCH = QUADS + 1u;
// The keys of a tile that lane 0 scores.
const OWN_KEYS = vec4(0u, 1u, 2u, 3u) * LANES;

var<workgroup> slice: array<vec4<f32>, TILE * PITCH>;
var<workgroup> query_slice: array<vec4<f32>, ROWS * PITCH>;
var<workgroup> weights: array<vec4<f32>, THREADS>;
var<workgroup> maxima: array<f32, THREADS>;
var<workgroup> listed: array<u32, THREADS>;

struct Query {
    token: u32,
    head: u32,
    // The positions of its first and its last key.
    oldest: u32,
    newest: u32,
    slope: f32,
}

// Loads a slice of the keys, or of the values. Keys outside the `span` of positions are not read, and give zeros.
fn load_slice(of_values: bool, thread: u32, span: vec2<u32>, tile: u32, kv_head: u32, first_column: u32, width: u32) {
    let quads = min(QUADS, (width - first_column + 3u) / 4u);
    for (var each = thread; each < TILE * quads; each += THREADS) {
        let key = each / quads;
        let quad = each - key * quads;
        let position = tile + key;
        var four = vec4(0.0);
        if position >= span.x && position < span.y {
            let row = at(select(p.b, more.c, of_values), position - p.first, kv_head * width);
            let i = row + columns_from(first_column + 4u * quad, width);
            if of_values {
                four = vec4(values[i.x], values[i.y], values[i.z], values[i.w]);
            } else {
                four = vec4(keys[i.x], keys[i.y], keys[i.z], keys[i.w]);
            }
        }
        slice[key * PITCH + quad] = four;
    }
}

// One quad of each of the four keys or values that a `lane` scores.
fn quads_of(lane: u32, quad: u32) -> mat4x4<f32> {
    let i = (lane + OWN_KEYS) * PITCH + quad;
    return mat4x4(slice[i.x], slice[i.y], slice[i.z], slice[i.w]);
}

// The weighted sum of one quad of the slice of values, or zeros if it is not `needed`.
fn mixed(first_lane: u32, quad: u32, needed: bool) -> vec4<f32> {
    var sum = vec4(0.0);
    for (var lane = 0u; lane < select(0u, LANES, needed); lane++) {
        sum += quads_of(lane, quad) * weights[first_lane + lane];
    }
    return sum;
}

// A bit for each key of the tile that is in this lane's share of the token's list.
fn find_chosen(token: u32, lane: u32, tile: u32) -> u32 {
    var found = 0u;
    for (var i = lane; i < more.chosen; i += LANES) {
        let position = chosen[at(more.f, token, i)];
        let within = position - f32(tile);
        if within >= 0.0 && within < f32(TILE) && position == floor(position) {
            found |= 1u << u32(within);
        }
    }
    return found;
}

fn score_of(product: f32, query: Query, position: u32, allowed: u32) -> f32 {
    if position < query.oldest || position > query.newest || ((allowed >> (position % TILE)) & 1u) == 0u {
        return MASKED;
    }
    var score = product * more.scale;
    if p.operation == SOFT_CAP {
        score = soft_capped(score);
    }
    let distance = query.newest - position;
    score -= query.slope * f32(distance);
    if distance < more.distances {
        score += biases[at(more.e, query.token, query.head * more.distances + distance)];
    }
    return score;
}

fn kept_quad(kept: u32, column: u32) -> vec4<f32> {
    let i = kept + columns_from(column, value_dim());
    return vec4(partials[i.x], partials[i.y], partials[i.z], partials[i.w]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let width = value_dim();
    let kv_head = id.z / column_groups();
    let first_column = (id.z - kv_head * column_groups()) * GROUP_COLUMNS;
    let split = p.first / more.split + id.x;
    let last_token = min((id.y * ROWS + ROWS - 1u) / p.group, p.tokens - 1u);
    let oldest = max(oldest_key(id.y * ROWS / p.group), split * more.split);
    let end = min(p.start + last_token + 1u, (split + 1u) * more.split);
    let span = vec2(max(oldest, p.first), min(end, p.first + p.count));
    if span.x >= span.y {
        return;
    }

    let row = thread / LANES;
    let lane = thread % LANES;
    let first_lane = row * LANES;
    // A thread past the last query helps to load, and waits at the barriers.
    let is_active = id.y * ROWS + row < p.tokens * p.group;
    var query = Query();
    var kept = 0u;
    if is_active {
        let token = (id.y * ROWS + row) / p.group;
        let head = kv_head * p.group + id.y * ROWS + row - token * p.group;
        query = Query(token, head, oldest_key(token), p.start + token, of_heads[at(more.d, token, head)]);
        kept = partial(more.z, token, head, split);
    }
    let token = query.token;
    let head = query.head;
    let kept_softmax = kept + width + first_column / GROUP_COLUMNS * 2u;
    // The first column of each of this thread's four quads.
    let own = first_column + 4u * (lane + OWN_KEYS);
    let needed = (own < vec4(width)) & vec4(is_active);

    var largest = MASKED;
    var total = 0.0;
    var sums = mat4x4<f32>();
    // An earlier launch has taken the first keys.
    if is_active && oldest < span.x {
        largest = partials[kept_softmax];
        total = partials[kept_softmax + 1u];
        sums = mat4x4(kept_quad(kept, own.x), kept_quad(kept, own.y), kept_quad(kept, own.z), kept_quad(kept, own.w));
    }

    for (var tile = span.x / TILE * TILE; tile < span.y; tile += TILE) {
        if is_active && more.chosen > 0u {
            listed[thread] = find_chosen(token, lane, tile);
        }
        var products = vec4(0.0);
        for (var column = 0u; column < p.depth; column += SLICE) {
            let quads = select(0u, min(QUADS, (p.depth - column + 3u) / 4u), is_active);
            // The last slice may still be read.
            if tile > span.x || column > 0u {
                workgroupBarrier();
            }
            load_slice(false, thread, span, tile, kv_head, column, p.depth);
            for (var quad = lane; quad < quads; quad += LANES) {
                let i = at(p.a, token, head * p.depth) + columns_from(column + 4u * quad, p.depth);
                let four = vec4(queries[i.x], queries[i.y], queries[i.z], queries[i.w]);
                let is_inside = column + 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(p.depth);
                query_slice[row * PITCH + quad] = select(vec4(0.0), four, is_inside);
            }
            workgroupBarrier();
            for (var quad = 0u; quad < quads; quad++) {
                products += query_slice[row * PITCH + quad] * quads_of(lane, quad);
            }
        }

        var scores = vec4(MASKED);
        if is_active {
            var allowed = select(0u, 0xFFFFFFFFu, more.chosen == 0u);
            for (var other = 0u; other < select(LANES, 0u, more.chosen == 0u); other++) {
                allowed |= listed[first_lane + other];
            }
            let positions = tile + lane + OWN_KEYS;
            scores = vec4(
                score_of(products.x, query, positions.x, allowed),
                score_of(products.y, query, positions.y, allowed),
                score_of(products.z, query, positions.z, allowed),
                score_of(products.w, query, positions.w, allowed),
            );
            maxima[thread] = max(max(scores.x, scores.y), max(scores.z, scores.w));
        }
        workgroupBarrier();

        let before = largest;
        if is_active {
            for (var other = 0u; other < LANES; other++) {
                largest = max(largest, maxima[first_lane + other]);
            }
            weights[thread] = select(exp(scores - largest), vec4(0.0), scores == vec4(MASKED));
        }
        load_slice(true, thread, span, tile, kv_head, first_column, width);
        workgroupBarrier();

        let factor = rescaling(before, largest);
        if is_active {
            var added = vec4(0.0);
            for (var other = 0u; other < LANES; other++) {
                added += weights[first_lane + other];
            }
            total = fma(total, factor, (added.x + added.y) + (added.z + added.w));
            sums[0] = fma(sums[0], vec4(factor), mixed(first_lane, lane, needed.x));
            sums[1] = fma(sums[1], vec4(factor), mixed(first_lane, LANES + lane, needed.y));
        }
        if first_column + SLICE < width {
            workgroupBarrier();
            load_slice(true, thread, span, tile, kv_head, first_column + SLICE, width);
            workgroupBarrier();
            sums[2] = fma(sums[2], vec4(factor), mixed(first_lane, lane, needed.z));
            sums[3] = fma(sums[3], vec4(factor), mixed(first_lane, LANES + lane, needed.w));
        }
    }

    if !is_active {
        return;
    }
    let finishes = more.split == UNSPLIT && span.y == end;
    let factor = normaliser(largest, total, of_heads[at(more.d, token, p.heads + head)]);
    // A copy is indexed, so that the loop above can keep the sums in registers.
    var results = sums;
    for (var i = 0u; i < 16u; i++) {
        let column = own.x + i / 4u * 4u * LANES + i % 4u;
        if column >= width {
            break;
        }
        if finishes {
            y[at(p.y, token, head * width + column)] = rounded(results[i / 4u][i % 4u] * factor);
        } else {
            partials[kept + column] = results[i / 4u][i % 4u];
        }
    }
    if !finishes && lane == 0u {
        partials[kept_softmax] = largest;
        partials[kept_softmax + 1u] = total;
    }
}
