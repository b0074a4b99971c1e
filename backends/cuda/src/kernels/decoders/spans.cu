// What the kernels derive from any decoder.

__device__ inline unsigned spans_in_row(const Parameters& p) { return chunks_in_row(p) / SPAN; }

// Where to load a span from. If the planes do not have its row, this is another row's.
__device__ inline Spot spot(const Parameters& p, unsigned row, unsigned span, unsigned index) {
    return {min(row, p.count - 1), span, min(index, p.count * spans_in_row(p) - 1)};
}

__device__ inline Spot spot(const Parameters& p, unsigned row, unsigned span) {
    return spot(p, row, span, row * spans_in_row(p) + span);
}

// Which chunk of its row is chunk `i` of a span.
__device__ inline unsigned chunk_at(unsigned span, unsigned i) {
    constexpr unsigned PAIRS = GAP / 2;
    return SPAN == 1 ? span : span / PAIRS * 2 * GAP + span % PAIRS * 2 + i / 2 * GAP + i % 2;
}

// The weights in chunk `i` of a span.
__device__ inline Chunk weights(const Packed& packed, unsigned i) {
    const Factors both = factors(packed, i);
    Chunk out = codes(packed, i);
#pragma unroll
    for (unsigned k = 0; k < CHUNK; k++) {
        float& value = out.value[k];
        value = HAS_BIAS ? fmaf(value, both.scale, both.bias) : HAS_SCALE ? value * both.scale : value;
    }
    return out;
}
