// A team of threads computes 4 outputs for TOKENS tokens. Its members take turns at the spans of those 4 rows, so a warp
// loads runs of 128 bytes, and each weight is decoded once. No sum's order depends on TOKENS.
//
// Four neighbouring threads are the same member of four teams. They read the same inputs, which spares the cache.
//
// `p.heads` is the logarithm of a team's size, and `p.window` the outputs of one matrix. The rows of `x` are aligned to
// 16 bytes and padded to whole chunks. `b` is a bias under ADD. Under SELECT the planes hold rows of a stack of
// matrices, `b` has the one for each slot of a token, and the slots' inputs are `p.start` apart.

constexpr unsigned TEAM_ROWS = 4, NEIGHBOURS = 4;

struct alignas(16) Inputs {
    float value[CHUNK];
};

using Sums = float[TOKENS][TEAM_ROWS];

// Adds the products of one span of each row with each token's inputs, which are `stride` apart. The compiler must
// not know the value of `zero`.
__device__ inline void add_span(Sums& sums, const Packed (&packed)[TEAM_ROWS], const float* x, unsigned stride,
                                unsigned tokens, unsigned zero) {
#pragma unroll
    for (unsigned first = 0; first < SPAN; first += RUN) {
        // A run adds scale · Σ code · input + bias · Σ input. Adding to −0 takes no instruction.
        Sums of_codes = {};
        float of_inputs[TOKENS];
#pragma unroll
        for (unsigned t = 0; t < TOKENS; t++) of_inputs[t] = -0.0f;
        // Unless the first product needs the factors, the compiler loads them last, and waits for memory twice.
        unsigned loaded = 0;
#pragma unroll
        for (unsigned r = 0; r < TEAM_ROWS; r++) loaded |= factors(packed[r], 0).bits;
        if (first == 0) of_codes[0][0] = __uint_as_float(loaded & zero);

        Sums& products = HAS_SCALE ? of_codes : sums;
#pragma unroll
        for (unsigned i = first; i < first + RUN; i++) {
            Chunk decoded[TEAM_ROWS];
#pragma unroll
            for (unsigned r = 0; r < TEAM_ROWS; r++) decoded[r] = codes(packed[r], i);
#pragma unroll
            for (unsigned t = 0; t < TOKENS; t++) {
                if (t > 0 && t >= tokens) break;
                const Inputs inputs = reinterpret_cast<const Inputs*>(x + t * stride)[chunk_at(0, i)];
#pragma unroll
                for (unsigned k = 0; k < CHUNK; k++) {
                    if (HAS_BIAS) of_inputs[t] += inputs.value[k];
#pragma unroll
                    for (unsigned r = 0; r < TEAM_ROWS; r++) {
                        products[t][r] = fmaf(decoded[r].value[k], inputs.value[k], products[t][r]);
                    }
                }
            }
        }
#pragma unroll
        for (unsigned r = 0; HAS_SCALE && r < TEAM_ROWS; r++) {
            const Factors both = factors(packed[r], first);
#pragma unroll
            for (unsigned t = 0; t < TOKENS; t++) {
                const float scaled = fmaf(both.scale, of_codes[t][r], sums[t][r]);
                sums[t][r] = HAS_BIAS ? fmaf(both.bias, of_inputs[t], scaled) : scaled;
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    run(const Parameters p, const Planes planes, float* __restrict__ y, const float* __restrict__ x,
        const float* __restrict__ b) {
    const unsigned members = 1u << p.heads, block_rows = THREADS * TEAM_ROWS >> p.heads;
    const unsigned first_output = blockIdx.x * block_rows, first_token = blockIdx.y * TOKENS, slot = blockIdx.z;
    const unsigned tokens = min(TOKENS, p.tokens - first_token);

    // The row of the planes that gives output 0. A row before them wraps around to one past them.
    unsigned origin = 0;
    if (TOKENS == 1 && p.operation == SELECT) {
        const float id = b[p.b.at(first_token, slot)];
        if (!(id >= 0.0f && id <= (p.first + p.count - 1) / p.window && id == floorf(id))) return;
        origin = static_cast<unsigned>(id) * p.window - p.first;
        if (origin + p.window - 1 >= p.count + p.window - 1) return;
    }

    // Warps that have no output leave. Those that stay have whole teams.
    const unsigned outputs = min(block_rows, p.window - first_output);
    const unsigned busy = ((outputs + NEIGHBOURS * TEAM_ROWS - 1) / (NEIGHBOURS * TEAM_ROWS) * NEIGHBOURS * members + 31) / 32 * 32;
    if (threadIdx.x >= busy) return;

    const unsigned member = threadIdx.x / NEIGHBOURS & (members - 1);
    const unsigned team = (threadIdx.x / NEIGHBOURS >> p.heads) * NEIGHBOURS + threadIdx.x % NEIGHBOURS;
    const unsigned team_output = first_output + team * TEAM_ROWS;

    Sums sums = {};
    if (team_output < p.window) {
        const unsigned row = origin + team_output, spans = spans_in_row(p);
        const float* inputs = x + p.a.at(first_token, slot * p.start + chunk_at(member, 0) * CHUNK);
#pragma unroll 1
        for (unsigned span = member, index = row * spans + member; span < spans; span += members, index += members) {
            // Rows outside the planes are not written.
            Packed packed[TEAM_ROWS];
#pragma unroll
            for (unsigned r = 0; r < TEAM_ROWS; r++) packed[r] = load(p, planes, spot(p, row + r, span, index + r * spans));
            // A team has at most 64 members, so the last argument is 0.
            add_span(sums, packed, inputs, p.a.stride, tokens, p.heads >> 8);
            // Where a span's pairs of chunks lie apart, a team's spans still cover a whole run of the row.
            inputs += members * SPAN * CHUNK;
        }
    }

    // The extra columns put the outputs of a block in different banks.
    __shared__ float partial[TOKENS][TEAM_ROWS][THREADS + NEIGHBOURS];
#pragma unroll
    for (unsigned t = 0; t < TOKENS; t++) {
#pragma unroll
        for (unsigned r = 0; r < TEAM_ROWS; r++) partial[t][r][threadIdx.x] = sums[t][r];
    }
    __syncthreads();

    // One thread adds up the members' sums for one output of one token.
    for (unsigned index = threadIdx.x; index < tokens * outputs; index += busy) {
        const unsigned t = TOKENS == 1 ? 0 : index / outputs, within = index - t * outputs;
        const unsigned output = first_output + within, owner = within / TEAM_ROWS;
        if (origin + output >= p.count) continue;
        const float* terms = &partial[t][within % TEAM_ROWS][owner / NEIGHBOURS * NEIGHBOURS * members + owner % NEIGHBOURS];
        float total = 0.0f;
#pragma unroll 16
        for (unsigned other = 0; other < members; other++) total += terms[other * NEIGHBOURS];
        if (p.operation == ADD) total += b[p.b.at(first_token + t, output)];
        y[p.y.at(first_token + t, slot * p.window + output)] = rounded(p, total);
    }
}
