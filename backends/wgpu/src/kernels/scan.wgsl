// Takes the state of a delta rule or a selective scan through a step's tokens. It has `heads` heads of `count` rows of
// `depth` values, and `group` heads share a query and a key. `bits` threads share a row, and each keeps 16 values of it.

@group(0) @binding(2) var<storage> queries: array<f32>;
@group(0) @binding(3) var<storage> keys: array<f32>;
@group(0) @binding(7) var<storage> values: array<f32>;
// A value for each head, which is beta or a scan's time step.
@group(0) @binding(4) var<storage> strengths: array<f32>;
// `window` values for each head, which is 1 or `depth`.
@group(0) @binding(5) var<storage> decays: array<f32>;
// Each head's bias, and then its rate or a scan's skip.
@group(0) @binding(6) var<storage> of_heads: array<f32>;
@group(0) @binding(8) var<storage, read_write> states: array<f32>;

// What `first` holds.
const SCAN = 0u;
const DELTA = 1u;
const NORMALISED_DELTA = 2u;
const GATED_DELTA = 3u;

const OWN = 16u;

var<workgroup> of_threads: array<vec2<f32>, 2u * THREADS>;

// The sums over the threads of a row. Calls take turns with two halves of the array, so one barrier is enough.
fn row_sums(own: vec2<f32>, slot: u32) -> vec2<f32> {
    of_threads[slot] = own;
    workgroupBarrier();
    var sums = vec2(0.0);
    for (var lane = 0u; lane < p.bits; lane++) {
        sums += of_threads[slot / p.bits * p.bits + lane];
    }
    return sums;
}

fn decay_of(logarithm: f32) -> f32 {
    return exp(max(logarithm, -200.0));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let lanes = p.bits;
    let lane = thread % lanes;
    let own_row = id.x * (THREADS / lanes) + thread / lanes;
    // A thread past the last row reads that row's inputs, so that it reaches every barrier.
    let is_active = own_row < p.columns;
    let is_normalised = p.first >= NORMALISED_DELTA;
    let row = min(own_row, p.columns - 1u);
    let head = row / p.count;
    let key_column = head / p.group * p.depth + lane;
    let bias = of_heads[at(more.f, 0u, head)];
    let rate = of_heads[at(more.f, 0u, p.heads + head)];
    let kept = at(more.z, 0u, row * p.depth + lane);
    let count = select(0u, (p.depth + lanes - 1u - lane) / lanes, is_active);

    var state = array<f32, OWN>();
    // At position 0 the state holds anything.
    for (var i = 0u; i < select(0u, count, p.start > 0u); i++) {
        state[i] = states[kept + i * lanes];
    }

    for (var token = 0u; token < p.tokens; token++) {
        let own_decays = at(more.e, token, head * p.window);
        let own_query = at(p.a, token, key_column);
        let own_key = at(p.b, token, key_column);
        let value = values[at(more.c, token, row)];
        var strength = strengths[at(more.d, token, head)];
        var logarithm = decays[own_decays];
        var elapsed = 1.0;
        if p.first == GATED_DELTA {
            strength = sigmoid(strength);
            logarithm = -rate * softplus(logarithm + bias);
        } else if p.first == SCAN {
            strength += bias;
            if p.operation == SOFT_STEP {
                strength = softplus(strength);
            }
            strength = select(strength, more.least, strength < more.least);
            strength = select(strength, more.most, strength > more.most);
            elapsed = -strength;
        }

        var decay = decay_of(elapsed * logarithm);
        var with_key = vec2(0.0);
        for (var i = 0u; i < count; i++) {
            if p.window > 1u {
                decay = decay_of(elapsed * decays[own_decays + lane + i * lanes]);
            }
            // Zeros stay, whatever the decay.
            let decayed = select(state[i] * decay, 0.0, p.start + token == 0u);
            let key = keys[own_key + i * lanes];
            state[i] = decayed;
            with_key = fma(vec2(decayed, key), vec2(key), with_key);
        }
        with_key = row_sums(with_key, thread);

        // A scan adds its value as it is. A delta rule adds what the state lacks of it.
        let size = select(1.0, sqrt(with_key.y + p.factor), is_normalised);
        let written = (value - select(with_key.x / size, 0.0, p.first == SCAN)) * strength / size;
        var with_query = vec2(0.0);
        for (var i = 0u; i < count; i++) {
            let updated = fma(written, keys[own_key + i * lanes], state[i]);
            let query = queries[own_query + i * lanes];
            state[i] = updated;
            with_query = fma(vec2(updated, query), vec2(query), with_query);
        }
        with_query = row_sums(with_query, THREADS + thread);

        if is_active && lane == 0u {
            let squares = select(1.0, with_query.y + p.factor, is_normalised) * f32(p.depth);
            let result = select(with_query.x / sqrt(squares), fma(value, rate, with_query.x), p.first == SCAN);
            y[at(p.y, token, row)] = rounded(result);
        }
    }

    for (var i = 0u; i < count; i++) {
        states[kept + i * lanes] = state[i];
    }
}
