// What the threads of a block or the lanes of a warp do together.
#pragma once

inline int __syncthreads_count(int vote, unsigned line = __builtin_LINE()) { return layerdiff::barrier(line, vote); }
inline int __syncthreads_or(int vote, unsigned line = __builtin_LINE()) { return layerdiff::barrier(line, vote) > 0; }
inline int __syncthreads_and(int vote, unsigned line = __builtin_LINE()) { return layerdiff::barrier(line, !vote) == 0; }

namespace layerdiff {

// Lanes that name each other in a mask meet wherever they are in the source, and after any that wait in `__activemask`.
constexpr unsigned long long ANY_SITE = ~0ull;

// The value of lane `source` of the warp. If that is not `is_in_range`, the thread keeps its own.
template <class T>
inline auto from_lane(unsigned mask, T value, unsigned source, bool is_in_range = true) {
    // As with CUDA's overloads, a small integer comes back as an `int`.
    using Moved = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, int, T>;
    return shuffle<Moved>(value, is_in_range ? source : this_lane(), ANY_SITE, mask);
}

// Every lane gets `Function` of the values of all.
template <class T, T (*Function)(T, T)>
inline void fold_lanes(T* const* slots, unsigned active) {
    T whole = *slots[__builtin_ctz(active)];
    LAYERDIFF_EACH_LANE(lane, active & (active - 1)) whole = Function(whole, *slots[lane]);
    LAYERDIFF_EACH_LANE(lane, active) *slots[lane] = whole;
}

template <class T>
struct Match {
    T value;
    unsigned equal;

    static void combine(Match* const* slots, unsigned active) {
        LAYERDIFF_EACH_LANE(lane, active) LAYERDIFF_EACH_LANE(other, active) {
            slots[lane]->equal |= unsigned(memcmp(&slots[lane]->value, &slots[other]->value, sizeof(T)) == 0) << other;
        }
    }
};

}  // namespace layerdiff

// A shuffle works within each run of `width` lanes, which is a power of two.
template <class T>
inline auto __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
    return layerdiff::from_lane(mask, value, (layerdiff::this_lane() & -width) | (lane & (width - 1)));
}
template <class T>
inline auto __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
    const unsigned own = layerdiff::this_lane(), step = distance % warpSize;
    return layerdiff::from_lane(mask, value, own - step, (own & (width - 1)) >= step);
}
template <class T>
inline auto __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
    const unsigned own = layerdiff::this_lane(), source = own + distance % warpSize;
    return layerdiff::from_lane(mask, value, source, source <= (own | (width - 1)));
}
// This one may read from an earlier run, though not from a later one.
template <class T>
inline auto __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize) {
    const unsigned own = layerdiff::this_lane(), source = (own ^ flipped) % warpSize;
    return layerdiff::from_lane(mask, value, source, source <= (own | (width - 1)));
}

inline unsigned __ballot_sync(unsigned mask, int vote) { return layerdiff::ballot(vote, layerdiff::ANY_SITE, mask).in_favour; }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline void __syncwarp(unsigned mask = layerdiff::ALL_LANES) { __ballot_sync(mask, 0); }
inline unsigned __activemask(unsigned line = __builtin_LINE()) { return layerdiff::ballot(true, line).active; }

template <class T>
inline unsigned __match_any_sync(unsigned mask, T value) {
    layerdiff::Match<T> slot{value, 0};
    layerdiff::collective<layerdiff::Match<T>::combine>(slot, layerdiff::ANY_SITE, mask);
    return slot.equal;
}

#define LAYERDIFF_REDUCE(name, T, result) \
    inline T layerdiff##name(T a, T b) { return result; } \
    inline T name(unsigned mask, T value) { \
        layerdiff::collective<layerdiff::fold_lanes<T, layerdiff##name>>(value, layerdiff::ANY_SITE, mask); \
        return value; \
    }
LAYERDIFF_REDUCE(__reduce_add_sync, int, a + b)
LAYERDIFF_REDUCE(__reduce_add_sync, unsigned, a + b)
LAYERDIFF_REDUCE(__reduce_min_sync, int, min(a, b))
LAYERDIFF_REDUCE(__reduce_min_sync, unsigned, min(a, b))
LAYERDIFF_REDUCE(__reduce_max_sync, int, max(a, b))
LAYERDIFF_REDUCE(__reduce_max_sync, unsigned, max(a, b))
LAYERDIFF_REDUCE(__reduce_and_sync, unsigned, a & b)
LAYERDIFF_REDUCE(__reduce_or_sync, unsigned, a | b)
LAYERDIFF_REDUCE(__reduce_xor_sync, unsigned, a ^ b)
