// What a kernel in any language needs to run on the host. It includes nothing, so that it compiles quickly.
//
// The threads of a group are fibers of one host thread, and groups run one after another. A library defines
// `layerdiff_run`, which runs one thread. `abi.rs` has the same structs.
#pragma once

#if defined(__clang__)
#define LAYERDIFF_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define LAYERDIFF_EXPORT extern "C" __attribute__((visibility("default"), externally_visible))
#endif

namespace layerdiff {

using Size = decltype(sizeof(0));

constexpr unsigned LANES = 32, ALL_LANES = ~0u;
// Repeated, this is NaN in every precision.
constexpr unsigned char POISON = 0xFF;

struct Index {
    unsigned x, y, z;
};

struct Group {
    Index position;
    Index groups;        // Of the grid.
    Index threads;       // Of this group. In Metal, the last groups may be smaller than the others.
    Index full_threads;  // As the dispatch gave them.
    unsigned long long grid[3];  // The threads of the grid.
    unsigned votes;              // Of the last barrier.
};

enum Wait : unsigned { COLLECTIVE, BARRIER, ABORT, REFUSE };

struct Thread {
    Index position;  // In its group.
    unsigned index;  // In its group, counted along x first. Its warp is `index / LANES`, and its lane the remainder.
    const void* fiber;
    void (*suspend)(const void* fiber);
    // What it waits for.
    Wait wait;
    unsigned mask;
    unsigned long long site;
    const void* data;
    void (*combine)(void* const* slots, unsigned active);
};

constexpr Size SHARED_GUARD = 16 << 10, MAX_SHARED_ARRAYS = 256, DYNAMIC_ARENA = 1 << 20, ARENA = 8 << 20;

struct SharedArray {
    const char* name;
    Size start, bytes;
};

struct State {
    Thread* current;
    Index position;  // Of the current thread.
    Group group;
    Size array_count;
    SharedArray arrays[MAX_SHARED_ARRAYS];
    // First the blocks that get their size at the launch, and then the arrays, each between two guards.
    alignas(256) unsigned char arena[ARENA];
};

static State state;

inline const Thread& this_thread() { return *state.current; }
inline const Group& this_group() { return state.group; }
inline unsigned this_lane() { return state.current->index % LANES; }

inline void suspend(Wait wait, unsigned mask, unsigned long long site, const void* data) {
    Thread& own = *state.current;
    own.wait = wait, own.mask = mask, own.site = site, own.data = data;
    own.suspend(own.fiber);
}

// Ends the launch as a crash of the kernel's, such as a failed assertion.
[[noreturn]] inline void abort_launch(const char* why) {
    for (;;) suspend(ABORT, 0, 0, why);
}

// Ends the launch with an error that is no verdict, because the host cannot do what the kernel asks.
[[noreturn]] inline void refuse(const char* why) {
    for (;;) suspend(REFUSE, 0, 0, why);
}

// Waits for every thread of the group that has not exited, and counts their votes. All must wait on the same line.
inline unsigned barrier(unsigned line, bool vote = false) {
    suspend(BARRIER, vote, line, nullptr);
    return this_group().votes;
}

// Waits for other lanes of the warp. `Combine(slots, active)` is then called once for all that take part: it reads the
// inputs in `*slots[lane]` of each lane whose bit is set in `active`, and writes their results there.
//
// Lanes take part together if they have the same `Combine`, `site` and `mask`. They go on once every lane of `mask` has
// joined or exited. If no such set can go on, the lanes have diverged, and the set with the lowest `site` goes on alone.
// So `site` should grow through the source, as a line does.
template <auto Combine, class Slot>
inline void collective(Slot& own, unsigned long long site, unsigned mask = ALL_LANES) {
    state.current->combine = [](void* const* slots, unsigned active) {
        Combine(reinterpret_cast<Slot* const*>(slots), active);
    };
    suspend(COLLECTIVE, mask, site, &own);
}

// Runs a statement for each `lane` whose bit is set in `active`, in rising order.
#define LAYERDIFF_EACH_LANE(lane, active) \
    for (unsigned lane##s_left = (active), lane = 0; lane##s_left && (lane = __builtin_ctz(lane##s_left), true); lane##s_left &= lane##s_left - 1)

template <class T>
struct Shuffle {
    T own, result;
    unsigned source;

    static void combine(Shuffle* const* slots, unsigned active) {
        LAYERDIFF_EACH_LANE(lane, active) {
            Shuffle& slot = *slots[lane];
            if (slot.source < LANES && active >> slot.source & 1) {
                slot.result = slots[slot.source]->own;
            } else {
                __builtin_memset(static_cast<void*>(&slot.result), POISON, sizeof(T));
            }
        }
    }
};

// The value of lane `source`. If that lane takes no part, the value is undefined on a GPU, and poison here.
template <class T>
inline T shuffle(T value, unsigned source, unsigned long long site, unsigned mask = ALL_LANES) {
    Shuffle<T> slot{value, value, source};
    collective<Shuffle<T>::combine>(slot, site, mask);
    return slot.result;
}

// Two sets of lanes.
struct Ballot {
    unsigned in_favour, active;

    static void combine(Ballot* const* slots, unsigned active) {
        unsigned in_favour = 0;
        LAYERDIFF_EACH_LANE(lane, active) in_favour |= slots[lane]->in_favour << lane;
        LAYERDIFF_EACH_LANE(lane, active) *slots[lane] = {in_favour, active};
    }
};

// Which lanes take part, and which of them vote true. It also serves as a barrier for a warp.
inline Ballot ballot(bool vote, unsigned long long site, unsigned mask = ALL_LANES) {
    Ballot slot{vote, 0};
    collective<Ballot::combine>(slot, site, mask);
    return slot;
}

// Makes room for an array in shared memory, which is poisoned again for each group. Call it once for each array:
//
//     static auto& sums = *static_cast<float (*)[32]>(layerdiff::shared_array("sums", sizeof(float[32])));
inline void* shared_array(const char* name, Size bytes) {
    Size end = DYNAMIC_ARENA;
    if (state.array_count > 0) {
        const SharedArray& last = state.arrays[state.array_count - 1];
        end = last.start + last.bytes + SHARED_GUARD;
    }
    const Size start = (end + SHARED_GUARD + 255) / 256 * 256;
    if (state.array_count == MAX_SHARED_ARRAYS || start + bytes + SHARED_GUARD > ARENA) {
        if (state.current) refuse("the kernel declares more shared memory than any GPU has");
        return nullptr;
    }
    state.arrays[state.array_count++] = {name, start, bytes};
    __builtin_memset(state.arena + start - SHARED_GUARD, POISON, bytes + 2 * SHARED_GUARD);
    return state.arena + start;
}

// The first block of shared memory that gets its size at the launch.
inline void* dynamic_shared() { return state.arena + SHARED_GUARD; }

}  // namespace layerdiff

LAYERDIFF_EXPORT layerdiff::State* layerdiff_state() { return &layerdiff::state; }
