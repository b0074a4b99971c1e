// A block computes 128 outputs of 128 tokens on tensor cores, with sums in f32. Each of its four warps takes 32 rows.
//
// A product may take its terms in any order. So the four lanes that share a row in `mma` each take whole spans of it,
// and decode them straight into their registers. In one step a lane multiplies one chunk of each of its four rows. The
// inputs come from `narrow.cu`, and reach shared memory some steps ahead.
//
// A weight that is not stored in the activations' type is multiplied in two parts: its nearest value in that type, and
// what is left. Where a matrix has few different weights, rounding them would scale all results by one wrong factor.

constexpr unsigned TILE_TOKENS = 128, TOKEN_TILES = TILE_TOKENS / 8, WARP_ROWS = 32, LANE_ROWS = WARP_ROWS / 8;
// The lanes that share a row.
constexpr unsigned QUAD = 4;
// The steps whose inputs are in shared memory, or on their way to it.
constexpr unsigned STAGES = 4;
constexpr bool IS_BF16 = ACTIVATIONS == BF16;
#ifdef DENSE
constexpr unsigned PARTS = STORED == ACTIVATIONS ? 1 : 2;
#else
constexpr unsigned PARTS = 2;
#endif
// The spans of a row that a lane holds, so that a load has some steps to arrive.
constexpr unsigned HELD = sizeof(Packed) > 16 ? 1 : PARTS == 1 ? 4 : 2;
static_assert(THREADS == TILE_TOKENS, "each thread copies the inputs of one token");

// The two extra tokens put the lanes of a quad in different banks.
using Stage = Words[QUAD][TILE_TOKENS + 2];
using Sums = float[TOKEN_TILES][LANE_ROWS / 2][4];

// Starts to copy one token's inputs for a step. Past the row's end they repeat those of the last span.
__device__ inline void start_stage(const Parameters& p, Stage* stages, const Words* inputs, unsigned step) {
#pragma unroll
    for (unsigned q = 0; q < QUAD; q++) {
        const unsigned span = min(step / SPAN * QUAD + q, spans_in_row(p) - 1);
        start_copy(&stages[step % STAGES][q][threadIdx.x], inputs + chunk_at(span, step % SPAN) * p.tokens);
    }
    end_batch();
}

// A chunk of weights in the activations' type.
struct Parts {
    Words part[PARTS];
};

__device__ inline Parts narrow_weights(const Packed& packed, unsigned i) {
    if (PARTS == 1) return {*reinterpret_cast<const Words*>(&packed)};
    Chunk left = weights(packed, i);
    Parts out;
#pragma unroll
    for (unsigned part = 0; part < PARTS; part++) {
#pragma unroll
        for (unsigned k = 0; k < 4; k++) {
            const unsigned pair = out.part[part].word[k] = narrow_pair<IS_BF16>(left.value[2 * k], left.value[2 * k + 1]);
            left.value[2 * k] -= widen(ACTIVATIONS, pair);
            left.value[2 * k + 1] -= widen(ACTIVATIONS, pair >> 16);
        }
    }
    return out;
}

// Adds the products of a chunk of each row with `inputs[8 · tile]`, for the tiles that hold the first `tokens`.
__device__ inline void add_step(Sums& sums, const Parts (&rows)[LANE_ROWS], const Words* inputs, unsigned tokens) {
    Words next = inputs[0];
#pragma unroll
    for (unsigned tile = 0; tile < TOKEN_TILES; tile++) {
        // Few branches leave the compiler free to load inputs early.
        if ((tile == 2 || tile == 8) && 8 * tile >= tokens) break;
        const Words own = next;
        next = inputs[(tile + 1) % TOKEN_TILES * 8];
#pragma unroll
        for (unsigned index = 0; index < 2 * PARTS; index++) {
            const unsigned part = index / 2, k = index % 2 * 2;
#pragma unroll
            for (unsigned r = 0; r < LANE_ROWS; r += 2) {
                const Words &upper = rows[r].part[part], &lower = rows[r + 1].part[part];
                const unsigned a[4] = {upper.word[k], lower.word[k], upper.word[k + 1], lower.word[k + 1]};
                const unsigned b[2] = {own.word[k], own.word[k + 1]};
                mma<IS_BF16>(sums[tile][r / 2], a, b);
            }
        }
    }
}

// One product with weights in f32, in a single thread.
__device__ inline float plain_product(const Parameters& p, const Planes& planes, const Words* inputs, unsigned row) {
    float total = 0.0f;
#pragma unroll 1
    for (unsigned span = 0; span < spans_in_row(p); span++) {
        const Packed packed = load(p, planes, spot(p, row, span));
#pragma unroll
        for (unsigned i = 0; i < SPAN; i++) {
            const Chunk decoded = weights(packed, i);
            const Words pairs = inputs[chunk_at(span, i) * p.tokens];
#pragma unroll
            for (unsigned k = 0; k < CHUNK; k++) {
                total = fmaf(decoded.value[k], widen(ACTIVATIONS, pairs.word[k / 2] >> k % 2 * 16), total);
            }
        }
    }
    return total;
}

KERNEL(narrowed, bias) {
    // Blocks that run together share their rows, which then come from memory once.
    const unsigned first_token = blockIdx.x * TILE_TOKENS, tokens = min(TILE_TOKENS, p.tokens - first_token);
    const unsigned warp_row = (blockIdx.y * THREADS + threadIdx.x) / 32 * WARP_ROWS;
    const unsigned g = threadIdx.x % 32 / QUAD, q = threadIdx.x % QUAD, spans = spans_in_row(p);
    const Words* inputs = reinterpret_cast<const Words*>(narrowed + p.a.offset) + first_token;
    // Tokens and spans past the edge repeat the last one.
    const Words* copied = inputs + min(threadIdx.x, tokens - 1);
    const auto load_rows = [&](Packed(&packed)[LANE_ROWS], unsigned turn) {
#pragma unroll
        for (unsigned r = 0; r < LANE_ROWS; r++) {
            packed[r] = load(p, planes, spot(p, warp_row + 8 * r + g, min(turn * QUAD + q, spans - 1)));
        }
    };

    __shared__ Stage stages[STAGES];
    Packed held[HELD][LANE_ROWS];
#pragma unroll
    for (unsigned h = 0; h < HELD; h++) load_rows(held[h], h);
#pragma unroll
    for (unsigned step = 0; step < STAGES - 1; step++) start_stage(p, stages, copied, step);

    // In a turn, each lane of a quad goes through one span.
    Sums sums = {};
#pragma unroll 1
    for (unsigned first_turn = 0; first_turn * QUAD < spans; first_turn += HELD) {
#pragma unroll
        for (unsigned h = 0; h < HELD; h++) {
            const unsigned turn = first_turn + h;
            if (turn * QUAD >= spans) break;
            Packed packed[LANE_ROWS];
#pragma unroll
            for (unsigned r = 0; r < LANE_ROWS; r++) packed[r] = held[h][r];
#pragma unroll
            for (unsigned i = 0; i < SPAN; i++) {
                // After the barrier this step's inputs are all there, and nobody reads those of the last step any more.
                const unsigned step = turn * SPAN + i;
                wait_for_batches<STAGES - 2>();
                __syncthreads();
                start_stage(p, stages, copied, step + STAGES - 1);

                Parts rows[LANE_ROWS];
#pragma unroll
                for (unsigned r = 0; r < LANE_ROWS; r++) rows[r] = narrow_weights(packed[r], i);
                if (turn * QUAD + q >= spans) {
#pragma unroll
                    for (unsigned r = 0; r < LANE_ROWS; r++) rows[r] = {};
                }
                if (i == 0) load_rows(held[h], turn + HELD);
                if (warp_row < p.count) add_step(sums, rows, &stages[step % STAGES][q][g], tokens);
            }
        }
    }
    wait_for_batches<0>();

    // Sum `index` of a lane, in the order in which they lie in `sums`.
    const auto token_of = [&](unsigned index) { return index / (2 * LANE_ROWS) * 8 + 2 * q + index % 2; };
    const auto row_of = [&](unsigned index) { return warp_row + index / 2 % LANE_ROWS * 8 + g; };
    const auto is_inside = [&](unsigned index) { return token_of(index) < tokens && row_of(index) < p.count; };
    const auto output = [&](unsigned index) { return y + p.y.at(first_token + token_of(index), row_of(index)); };
    // Every token has the same bias.
    const auto bias_of = [&](unsigned index) {
        return p.operation == ADD ? bias[p.b.at(0, min(row_of(index), p.count - 1))] : 0.0f;
    };
    const auto narrowest = [](float value) { return widen(ACTIVATIONS, narrow_pair<IS_BF16>(value, 0.0f)); };
    const auto is_finite = [](float value) { return fabsf(value) <= 0x1.FFFFFEp127f; };

    constexpr unsigned COUNT = sizeof(Sums) / sizeof(float);
    float biases[LANE_ROWS];
#pragma unroll
    for (unsigned r = 0; r < LANE_ROWS; r++) biases[r] = bias_of(2 * r);
    bool are_finite = true;
#pragma unroll
    for (unsigned index = 0; index < COUNT; index++) {
        const float sum = sums[index / (2 * LANE_ROWS)][index / 4 % (LANE_ROWS / 2)][index % 4];
        are_finite &= is_finite(sum);
        if (is_inside(index)) *output(index) = narrowest(sum + biases[index / 2 % LANE_ROWS]);
    }
    if (are_finite) return;

    // A weight may be too large for the activations' type. Then its row's results are not finite, and are made again.
#pragma unroll 1
    for (unsigned index = 0; index < COUNT; index++) {
        if (!is_inside(index) || is_finite(*output(index))) continue;
        *output(index) = narrowest(plain_product(p, planes, inputs + token_of(index), row_of(index)) + bias_of(index));
    }
}
