// The functions of a SIMD group of 32 lanes, and of a quad group of 4.

// Which types they take. candle asks for this by name.
template <class T>
struct __is_valid_simdgroup_type
    : metal::bool_constant<metal::host::is_any<metal::make_scalar_t<metal::remove_cv_t<T>>, char, int8_t, uchar, short, ushort, int, uint, half, float>> {};

namespace metal {
namespace host {

// What such a function makes of an argument. As in Metal, a packed vector is unpacked and a bfloat becomes a float.
template <class T>
using Exchanged = enable_if_t<__is_valid_simdgroup_type<T>::value || is_same_v<T, bfloat>,
                              conditional_t<is_vector_v<T>, vec<make_scalar_t<T>, vec_elements<T>::value>, conditional_t<is_same_v<T, bfloat>, float, T>>>;

// The value of lane `source` among the `Width` lanes around this one, which is poison if that lane is not active.
template <uint Width, class T>
T from_lane(T value, uint source, Line line) {
    source = source < Width ? this_lane() / Width * Width + source : LANES;
    return together(layerdiff::Shuffle<T>{value, value, source}, line).result;
}

// The value of the lane `by` further on in its run of `modulo` lanes. Past the end of the run, it comes from `filling`.
template <uint Width, class T>
T shifted(T value, T filling, int by, uint modulo, Line line) {
    const int own = this_lane() % Width, at = own % modulo + by;
    const auto both = from_lane<Width>(array<T, 2>{value, filling}, own / modulo * modulo + uint(at) % modulo, line);
    return both[at < 0 || at >= int(modulo)];
}

enum Fold { ALL, INCLUSIVE, EXCLUSIVE };

template <class T, class Op, uint Width, Fold Kind>
struct Folded {
    T value;

    static void combine(Folded* const* slots, uint active) {
        for (uint first = 0; first < LANES; first += Width) {
            const uint run = active & ~0u >> (LANES - Width) << first;
            if constexpr (Kind == ALL) {
                // Neighbours are combined first, as a GPU's tree does.
                T values[Width];
                uint count = 0;
                LAYERDIFF_EACH_LANE(lane, run) values[count++] = slots[lane]->value;
                for (uint step = 1; step < count; step *= 2)
                    for (uint at = 0; at + step < count; at += 2 * step) values[at] = Op::of(values[at], values[at + step]);
                LAYERDIFF_EACH_LANE(lane, run) slots[lane]->value = values[0];
            } else {
                T before = T(Op::identity);
                LAYERDIFF_EACH_LANE(lane, run) {
                    const T after = Op::of(before, slots[lane]->value);
                    slots[lane]->value = Kind == INCLUSIVE ? after : before;
                    before = after;
                }
            }
        }
    }
};

#define OPERATION(name, neutral, ...)                                \
    struct name {                                                    \
        static constexpr int identity = neutral;                     \
        template <class T> static T of(T a, T b) { return T(__VA_ARGS__); } \
    };
OPERATION(Sum, 0, a + b) OPERATION(Product, 1, a * b) OPERATION(Max, 0, max(a, b)) OPERATION(Min, 0, min(a, b))
OPERATION(And, -1, a & b) OPERATION(Or, 0, a | b) OPERATION(Xor, 0, a ^ b)
#undef OPERATION

template <uint Width>
struct Vote {
    using vote_t = conditional_t<Width == LANES, ulong, ushort>;
    static constexpr vote_t FULL = ~0u >> (LANES - Width);
    vote_t bits;

    constexpr explicit Vote(vote_t bits = 0) : bits(bits) {}
    constexpr explicit operator vote_t() const { return bits; }
    constexpr bool all() const { return (bits & FULL) == FULL; }
    constexpr bool any() const { return bits & FULL; }

    // The active lanes around this one that vote true.
    static Vote of(bool vote, Line line) { return Vote(ballot(vote, line).in_favour >> this_lane() / Width * Width & FULL); }
};
}  // namespace host

#define OF_VALUES(name, ...) template <class U, class T = host::Exchanged<U>> T name(U data, ##__VA_ARGS__, LAYERDIFF_LINE)
#define FOLD(name, Op, Width, Kind) OF_VALUES(name) { return host::together(host::Folded<T, host::Op, Width, host::Kind>{T(data)}, line).value; }
#define SHUFFLE(name, Width, ...)                                   \
    OF_VALUES(name, ushort n) {                                     \
        const uint own = host::this_lane() % Width;                 \
        return host::from_lane<Width>(T(data), __VA_ARGS__, line);  \
    }
#define GROUP_FUNCTIONS(group, Width)                                                                          \
    FOLD(group##_sum, Sum, Width, ALL) FOLD(group##_product, Product, Width, ALL)                              \
    FOLD(group##_max, Max, Width, ALL) FOLD(group##_min, Min, Width, ALL)                                      \
    FOLD(group##_and, And, Width, ALL) FOLD(group##_or, Or, Width, ALL) FOLD(group##_xor, Xor, Width, ALL)     \
    FOLD(group##_prefix_inclusive_sum, Sum, Width, INCLUSIVE) FOLD(group##_prefix_inclusive_product, Product, Width, INCLUSIVE) \
    FOLD(group##_prefix_exclusive_sum, Sum, Width, EXCLUSIVE) FOLD(group##_prefix_exclusive_product, Product, Width, EXCLUSIVE) \
    SHUFFLE(group##_shuffle, Width, n) SHUFFLE(group##_broadcast, Width, n) SHUFFLE(group##_shuffle_xor, Width, own ^ n) \
    SHUFFLE(group##_shuffle_up, Width, n <= own ? own - n : own)                                               \
    SHUFFLE(group##_shuffle_down, Width, own + n < Width ? own + n : own)                                      \
    SHUFFLE(group##_shuffle_rotate_up, Width, (own - n) % Width)                                               \
    SHUFFLE(group##_shuffle_rotate_down, Width, (own + n) % Width)                                             \
    OF_VALUES(group##_shuffle_and_fill_up, U filling, ushort delta, ushort modulo = Width) {                   \
        return host::shifted<Width>(T(data), T(filling), -delta, modulo, line);                                \
    }                                                                                                          \
    OF_VALUES(group##_shuffle_and_fill_down, U filling, ushort delta, ushort modulo = Width) {                 \
        return host::shifted<Width>(T(data), T(filling), delta, modulo, line);                                 \
    }                                                                                                          \
    using group##_vote = host::Vote<Width>;                                                                    \
    inline group##_vote group##_ballot(bool vote, LAYERDIFF_LINE) { return group##_vote::of(vote, line); }     \
    inline group##_vote group##_active_threads_mask(LAYERDIFF_LINE) { return group##_ballot(true, line); }     \
    inline bool group##_any(bool vote, LAYERDIFF_LINE) { return group##_ballot(vote, line).any(); }            \
    inline bool group##_all(bool vote, LAYERDIFF_LINE) { return !group##_any(!vote, line); }                   \
    inline bool group##_is_helper_thread() { return false; }                                                   \
    inline bool group##_is_first(LAYERDIFF_LINE) {                                                             \
        return __builtin_ctz(group##_ballot(true, line).bits) == host::this_lane() % Width;                    \
    }                                                                                                          \
    OF_VALUES(group##_broadcast_first) { return group##_shuffle(data, __builtin_ctz(group##_ballot(true, line).bits), line); }
GROUP_FUNCTIONS(simd, 32)
GROUP_FUNCTIONS(quad, 4)
#undef GROUP_FUNCTIONS
#undef SHUFFLE
#undef FOLD
#undef OF_VALUES
}  // namespace metal

// The compiler's own names for these functions, on which MLX builds its overloads for bfloat.
#define BUILTIN(name) template <class... A> auto __metal_simd_##name(A... operands) { return metal::simd_##name(operands...); }
BUILTIN(broadcast) BUILTIN(shuffle) BUILTIN(shuffle_xor) BUILTIN(shuffle_up) BUILTIN(shuffle_down)
BUILTIN(shuffle_rotate_up) BUILTIN(shuffle_rotate_down) BUILTIN(shuffle_and_fill_up) BUILTIN(shuffle_and_fill_down)
BUILTIN(sum) BUILTIN(product) BUILTIN(max) BUILTIN(min) BUILTIN(prefix_inclusive_sum) BUILTIN(prefix_exclusive_sum)
BUILTIN(prefix_inclusive_product) BUILTIN(prefix_exclusive_product)
#undef BUILTIN
template <class T> T __metal_simd_xor(T data) { return as_type<T>(metal::simd_xor(as_type<uint>(data))); }
inline ushort __metal_get_simdgroup_size(ushort) { return layerdiff::LANES; }
inline ushort __metal_get_thread_index_in_simdgroup(ushort) { return layerdiff::this_lane(); }
