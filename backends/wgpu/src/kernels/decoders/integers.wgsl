// (code − zero point) · scale, in the layouts of GPTQ, AWQ and compressed-tensors. The host appends LAYOUT.
// The planes hold `p.count` rows.

@group(0) @binding(4) var<storage> codes: array<u32>;
@group(0) @binding(5) var<storage> scales: array<u32>;
@group(0) @binding(6) var<storage> extras: array<u32>;

const GPTQ = 0u;
const GPTQ_V2 = 1u;
const AWQ = 2u;
const PACKED = 3u;
const SIGNED = 4u;

// What the first words of `extras` hold. A start of 0 means that there are none.
const GROUPS = 0u;
const ZERO_POINTS_START = 1u;
const GROUP_INDICES_START = 2u;

// The words that hold a number's first and last bit, and where it starts in the first.
struct Spot {
    words: vec2<u32>,
    shift: u32,
}

// Number `index` of a sequence that starts in word `first`, and whose words are `stride` apart.
fn spot(first: u32, stride: u32, index: u32) -> Spot {
    let bit = index * p.bits;
    return Spot(first + vec2(bit, bit + p.bits - 1u) / 32u * stride, bit % 32u);
}

fn words_for(numbers: u32) -> u32 {
    return (numbers * p.bits + 31u) / 32u;
}

// The number of `row` in one line of a transposed tensor.
fn spot_in_line(line: u32, row: u32) -> Spot {
    let interleaved = (row & ~7u) | ((row & 1u) << 2u) | ((row >> 1u) & 3u);
    return spot(line * words_for(p.count), 1u, select(row, interleaved, LAYOUT == AWQ));
}

fn number(words: vec2<u32>, shift: u32) -> i32 {
    let bits = bits_from(words, shift) & ((1u << p.bits) - 1u);
    return i32(bits) - select(0, 256, LAYOUT == SIGNED && bits >= 128u);
}

fn code(row: u32, column: u32) -> i32 {
    var found = spot(row, p.count, column);
    if LAYOUT == AWQ {
        found = spot_in_line(column, row);
    } else if LAYOUT == PACKED {
        found = spot(row * words_for(p.depth), 1u, column);
    } else if LAYOUT == SIGNED {
        found = spot(0u, 1u, row * p.depth + column);
    }
    return number(vec2(codes[found.words.x], codes[found.words.y]), found.shift);
}

fn zero_point(row: u32, group: u32) -> i32 {
    let start = extras[ZERO_POINTS_START];
    if start == 0u {
        return select(i32(1u << (p.bits - 1u)), 0, LAYOUT == SIGNED);
    }
    var found = spot_in_line(group, row);
    if LAYOUT == PACKED {
        found = spot(group, extras[GROUPS], row);
    } else if LAYOUT == SIGNED {
        found = spot(0u, 1u, row * extras[GROUPS] + group);
    }
    let words = vec2(extras[start + found.words.x], extras[start + found.words.y]);
    if LAYOUT != GPTQ {
        return number(words, found.shift);
    } else if p.bits == 3u {
        return (number(words, found.shift) + 1) & 7;
    }
    // This adds 1 to each number of the word, with carries.
    return number(words + 0xFFFFFFFFu / ((1u << p.bits) - 1u), found.shift);
}

fn group_scale(row: u32, group: u32) -> f32 {
    let index = select(group * p.count + row, row * extras[GROUPS] + group, LAYOUT >= PACKED);
    if p.stored == F32 {
        return bitcast<f32>(scales[index]);
    }
    return widen(vec4((scales[index / 2u] >> (index % 2u * 16u)) & 0xFFFFu)).x;
}

fn decode(row: u32, chunk: u32) -> Chunk {
    let indices = extras[GROUP_INDICES_START];
    var v: array<f32, 8>;
    var known_group = 0xFFFFFFFFu;
    var zero = 0;
    var scale = 0.0;
    for (var column = 8u * chunk; column < min(8u * chunk + 8u, p.depth); column++) {
        var group = column / p.group;
        if indices != 0u {
            group = extras[indices + column];
        }
        if group != known_group {
            known_group = group;
            zero = zero_point(row, group);
            scale = group_scale(row, group);
        }
        v[column % 8u] = f32(code(row, column) - zero) * scale;
    }
    return Chunk(vec4(v[0], v[1], v[2], v[3]), vec4(v[4], v[5], v[6], v[7]));
}
