// Makes spans of one chunk, for a decoder that gives whole weights with `decode`.

constexpr unsigned SPAN = 1, RUN = 1, GAP = 2;
constexpr bool HAS_SCALE = false, HAS_BIAS = false;

using Packed = Chunk;

__device__ inline Packed load(const Parameters& p, const Planes& planes, Spot spot) {
    return decode(p, planes, spot.row, spot.span);
}

__device__ inline Chunk codes(const Packed& packed, unsigned) { return packed; }

__device__ inline Factors factors(const Packed&, unsigned) { return {}; }
