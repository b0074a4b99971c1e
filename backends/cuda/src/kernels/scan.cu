// Takes the state of a delta rule or a selective scan through a step's tokens. It has `heads` heads of `count` rows of
// `depth` values, and `group` heads share a query and a key. `bits` threads share a row, and each keeps 16 values of it
// in registers.
//
// `strengths` has a value for each head, which is beta or a scan's time step. `decays` has `window` values for each
// head, which is 1 or `depth`. `of_heads` has each head's bias, and then its rate or a scan's skip.

// What `first` holds.
enum Rule : unsigned { SCAN, DELTA, NORMALISED_DELTA, GATED_DELTA };
constexpr unsigned OWN = 16;

struct Pair {
    float first, second;
};

// The sums over the `lanes` threads of a row. Calls take turns with two arrays, so one barrier is enough.
__device__ inline Pair row_sums(Pair own, Pair* of_threads, unsigned lanes) {
    if (lanes == 1) return own;
    of_threads[threadIdx.x] = own;
    __syncthreads();
    Pair sums = {};
    for (unsigned lane = 0; lane < lanes; lane++) {
        const Pair each = of_threads[threadIdx.x / lanes * lanes + lane];
        sums = {sums.first + each.first, sums.second + each.second};
    }
    return sums;
}

KERNEL_WITH_MORE(queries, keys, values, strengths, decays, of_heads, states) {
    __shared__ Pair of_threads[2][THREADS];
    const unsigned lanes = p.bits, lane = threadIdx.x % lanes, own_row = blockIdx.x * (THREADS / lanes) + threadIdx.x / lanes;
    // A thread past the last row reads that row's inputs, so that it reaches every barrier.
    const bool is_active = own_row < p.columns, is_normalised = p.first >= NORMALISED_DELTA;
    const unsigned row = min(own_row, p.columns - 1), head = row / p.count, key_column = head / p.group * p.depth + lane;
    const float bias = of_heads[more.f.at(0, head)], rate = of_heads[more.f.at(0, p.heads + head)];
    const auto has = [&](unsigned i) { return lane + i * lanes < p.depth; };
    float* kept = states + more.z.at(0, row * p.depth + lane);

    float state[OWN];
    // At position 0 the state holds anything.
#pragma unroll
    for (unsigned i = 0; i < OWN; i++) state[i] = p.start > 0 && is_active && has(i) ? kept[i * lanes] : 0.0f;

    for (unsigned token = 0; token < p.tokens; token++) {
        float query[OWN], key[OWN];
#pragma unroll
        for (unsigned i = 0; i < OWN; i++) {
            query[i] = has(i) ? queries[p.a.at(token, key_column + i * lanes)] : 0.0f;
            key[i] = has(i) ? keys[p.b.at(token, key_column + i * lanes)] : 0.0f;
        }
        const float* own_decays = decays + more.e.at(token, head * p.window);
        const float value = values[more.c.at(token, row)];
        float strength = strengths[more.d.at(token, head)], logarithm = own_decays[0], elapsed = 1.0f;
        if (p.first == GATED_DELTA) {
            strength = sigmoid(strength);
            logarithm = -rate * softplus(logarithm + bias);
        } else if (p.first == SCAN) {
            strength += bias;
            if (p.operation == SOFT_STEP) strength = softplus(strength);
            strength = strength < more.least ? more.least : strength;
            strength = strength > more.most ? more.most : strength;
            elapsed = -strength;
        }

        const float decay = expf(elapsed * logarithm);
        Pair with_key = {};
#pragma unroll
        for (unsigned i = 0; i < OWN; i++) {
            if (!has(i)) break;
            // Zeros stay, whatever the decay.
            if (p.start + token > 0) state[i] *= p.window == 1 ? decay : expf(elapsed * own_decays[lane + i * lanes]);
            with_key = {fmaf(state[i], key[i], with_key.first), fmaf(key[i], key[i], with_key.second)};
        }
        with_key = row_sums(with_key, of_threads[0], lanes);

        // A scan adds its value as it is. A delta rule adds what the state lacks of it.
        const float size = is_normalised ? sqrtf(with_key.second + p.factor) : 1.0f;
        const float written = (value - (p.first == SCAN ? 0.0f : with_key.first / size)) * strength / size;
        Pair with_query = {};
#pragma unroll
        for (unsigned i = 0; i < OWN; i++) {
            if (!has(i)) break;
            state[i] = fmaf(written, key[i], state[i]);
            with_query = {fmaf(state[i], query[i], with_query.first), fmaf(query[i], query[i], with_query.second)};
        }
        with_query = row_sums(with_query, of_threads[1], lanes);

        if (is_active && lane == 0) {
            const float squares = (is_normalised ? with_query.second + p.factor : 1.0f) * static_cast<float>(p.depth);
            const float result = p.first == SCAN ? fmaf(value, rate, with_query.first) : with_query.first / sqrtf(squares);
            y[p.y.at(token, row)] = rounded(p, result);
        }
    }

#pragma unroll
    for (unsigned i = 0; i < OWN; i++) {
        if (is_active && has(i)) kept[i * lanes] = state[i];
    }
}
