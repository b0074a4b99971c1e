// A block computes 32 outputs of 8 tokens. Each team of 8 neighbouring threads takes 4 weight rows and
// reads consecutive chunks of them, so a weight is decoded once for all 8 tokens.

constexpr unsigned TEAM = 8, TEAM_ROWS = 4, TILE_TOKENS = TEAM;

KERNEL(x, bias) {
    const unsigned member = threadIdx.x % TEAM;
    const unsigned first_row = (blockIdx.x * THREADS + threadIdx.x) / TEAM * TEAM_ROWS;
    const unsigned first_token = blockIdx.y * TILE_TOKENS;

    float sums[TILE_TOKENS][TEAM_ROWS] = {};
    for (unsigned chunk = member; chunk < chunks_in_row(p); chunk += TEAM) {
        Chunk weights[TEAM_ROWS];
        // Rows past the edge repeat the last one and are not written.
#pragma unroll
        for (unsigned r = 0; r < TEAM_ROWS; r++) {
            weights[r] = decode(p, planes, min(first_row + r, p.columns - 1), chunk);
        }
#pragma unroll
        for (unsigned t = 0; t < TILE_TOKENS; t++) {
            if (first_token + t >= p.tokens) continue;
#pragma unroll
            for (unsigned i = 0; i < CHUNK; i++) {
                const unsigned column = chunk * CHUNK + i;
                const float input = column < p.depth ? x[p.a.at(first_token + t, column)] : 0.0f;
#pragma unroll
                for (unsigned r = 0; r < TEAM_ROWS; r++) {
                    sums[t][r] = fmaf(weights[r].value[i], input, sums[t][r]);
                }
            }
        }
    }

    // The extra column puts the tokens of a team in different banks.
    __shared__ float partial[TEAM_ROWS][TILE_TOKENS][THREADS + 1];
#pragma unroll
    for (unsigned t = 0; t < TILE_TOKENS; t++) {
#pragma unroll
        for (unsigned r = 0; r < TEAM_ROWS; r++) partial[r][t][threadIdx.x] = sums[t][r];
    }
    __syncthreads();

    // Each member finishes one token.
    const unsigned token = first_token + member;
    if (token >= p.tokens) return;
    for (unsigned r = 0; r < TEAM_ROWS && first_row + r < p.columns; r++) {
        float total = 0.0f;
        for (unsigned other = 0; other < TEAM; other++) {
            total += partial[r][member][threadIdx.x - member + other];
        }
        if (p.operation == ADD) total += bias[p.b.at(token, first_row + r)];
        y[p.y.at(token, first_row + r)] = rounded(p, total);
    }
}
