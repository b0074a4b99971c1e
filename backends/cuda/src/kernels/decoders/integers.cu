// (code − zero point) · scale, in the layouts of GPTQ, AWQ and compressed-tensors. The host defines LAYOUT.
// The planes hold `p.count` rows.

enum IntegerLayout { GPTQ, GPTQ_V2, AWQ, PACKED, SIGNED };
constexpr bool IS_TRANSPOSED = LAYOUT == GPTQ || LAYOUT == GPTQ_V2 || LAYOUT == AWQ;

// The first words of the third plane. A start counts words from the plane's own, and 0 means that there are none.
struct Extras {
    unsigned groups, zero_points_start, group_indices_start;
};

__device__ inline unsigned words_for(const Parameters& p, unsigned numbers) { return (numbers * p.bits + 31) / 32; }

// Number `index` of a sequence whose words are `stride` apart, once `added` has been added to its word.
__device__ inline int number(const Parameters& p, const unsigned* words, unsigned stride, unsigned index,
                             unsigned added = 0) {
    const unsigned bit = index * p.bits, shift = bit % 32;
    unsigned value = (words[bit / 32 * stride] + added) >> shift;
    if (shift + p.bits > 32) value |= words[(bit / 32 + 1) * stride] << (32 - shift);
    return value & ((1u << p.bits) - 1);
}

// Where a row's number is among those of all rows. The digits are AWQ's places of rows 0 to 7, from the right.
__device__ inline unsigned place_of(unsigned row) {
    return LAYOUT == AWQ ? row / 8 * 8 + (0x73625140u >> row % 8 * 4 & 7) : row;
}

__device__ inline int code(const Parameters& p, const unsigned* words, unsigned row, unsigned column) {
    if (LAYOUT == SIGNED) return reinterpret_cast<const signed char*>(words)[row * p.depth + column];
    if (LAYOUT == PACKED) return number(p, words + row * words_for(p, p.depth), 1, column);
    if (LAYOUT == AWQ) return number(p, words + column * words_for(p, p.count), 1, place_of(row));
    return number(p, words + row, p.count, column);
}

__device__ inline int zero_point(const Parameters& p, const unsigned* words, unsigned groups, unsigned row,
                                 unsigned group) {
    if (LAYOUT == SIGNED) return reinterpret_cast<const signed char*>(words)[row * groups + group];
    if (LAYOUT == PACKED) return number(p, words + group, groups, row);
    const unsigned* line = words + group * words_for(p, p.count);
    if (LAYOUT != GPTQ) return number(p, line, 1, place_of(row));
    if (p.bits == 3) return (number(p, line, 1, row) + 1) % 8;
    return number(p, line, 1, row, p.bits == 2 ? 0x55555555 : p.bits == 4 ? 0x11111111 : 0x01010101);
}

struct Group {
    int zero;
    float scale;
};

__device__ inline Group group_of(const Parameters& p, const Planes& planes, unsigned row, unsigned column) {
    const unsigned* words = static_cast<const unsigned*>(planes.plane[2]);
    const Extras extras = {words[0], words[1], words[2]};
    const unsigned group = extras.group_indices_start ? words[extras.group_indices_start + column] : column / p.group;
    const int middle = LAYOUT == SIGNED ? 0 : 1 << (p.bits - 1);
    return {extras.zero_points_start ? zero_point(p, words + extras.zero_points_start, extras.groups, row, group) : middle,
            factor(p, planes.plane[1], IS_TRANSPOSED ? group * p.count + row : row * extras.groups + group)};
}

__device__ inline Chunk decode(const Parameters& p, const Planes& planes, unsigned row, unsigned chunk) {
    const unsigned first = chunk * CHUNK;
    const auto weight = [&](unsigned column, Group group) {
        return static_cast<float>(code(p, static_cast<const unsigned*>(planes.plane[0]), row, column) - group.zero) * group.scale;
    };
    const bool has_indices = static_cast<const Extras*>(planes.plane[2])->group_indices_start;
    Chunk out = {};
    if (!has_indices && (p.group | p.depth) % CHUNK == 0) {
        const Group shared = group_of(p, planes, row, first);
#pragma unroll
        for (unsigned i = 0; i < CHUNK; i++) out.value[i] = weight(first + i, shared);
        return out;
    }
    // Unrolled, this would take seconds to compile. The inner loop keeps the values in registers.
#pragma unroll 1
    for (unsigned i = 0; i < CHUNK && first + i < p.depth; i++) {
        const float value = weight(first + i, group_of(p, planes, row, first + i));
#pragma unroll
        for (unsigned k = 0; k < CHUNK; k++) out.value[k] = k == i ? value : out.value[k];
    }
    return out;
}
