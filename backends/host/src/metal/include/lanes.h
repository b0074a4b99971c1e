// Which lanes of a SIMD group take part in a function together.
//
// A GPU runs the lanes in lockstep. Where they branch, it runs one side and then the other, and joins them afterwards. Here
// each lane runs alone until it waits in a SIMD-group function. The lanes that have come least far then go on together,
// which gives the same sets. `order.rs` adds the code with which a lane tracks how far it has come.

namespace metal::host {
using layerdiff::LANES, layerdiff::this_lane;

struct Scope;
// The innermost scope of each thread of the group.
static Scope* scopes[1024];

// A call of a function, or a loop, that a thread is in.
struct Scope {
    Scope* outer = scopes[layerdiff::this_thread().index];
    uint depth = outer ? outer->depth + 1 : 0;
    // The turn of a loop, and the statement within it.
    uint turn = 0, statement = 0;

    Scope() { scopes[layerdiff::this_thread().index] = this; }
    ~Scope() { scopes[layerdiff::this_thread().index] = outer; }
};

// One turn of a loop, which may end with `continue`.
struct Turn {
    Scope& loop;
    ~Turn() { loop.turn++, loop.statement = 0; }
};

// Negative if `a` has come less far than `b`, and positive if further.
inline long compare(const Scope* a, const Scope* b) {
    long order = 0;
    while (a->depth > b->depth) a = a->outer, order = -1;
    while (b->depth > a->depth) b = b->outer, order = 1;
    for (; a; a = a->outer, b = b->outer) {
        if (a->turn != b->turn) order = long(a->turn) - b->turn;
        else if (a->statement != b->statement) order = long(a->statement) - b->statement;
    }
    return order;
}

struct Waiting {
    const Scope* scope;
    uint line;
    void* slot;
    // It is null once the lane has its result.
    void (*combine)(void* const* slots, uint active);

    static void release_earliest(Waiting* const* all, uint waiting) {
        const Waiting* first = all[__builtin_ctz(waiting)];
        void* slots[LANES];
        uint active = 0;
        LAYERDIFF_EACH_LANE(lane, waiting) {
            long order = compare(all[lane]->scope, first->scope);
            if (order == 0) order = long(all[lane]->line) - first->line;
            if (order < 0) first = all[lane], active = 0;
            if (order <= 0 && all[lane]->combine == first->combine) active |= 1u << lane;
            slots[lane] = all[lane]->slot;
        }
        first->combine(slots, active);
        LAYERDIFF_EACH_LANE(lane, active) all[lane]->combine = nullptr;
    }
};

// The line of the user's call. As a parameter's default, it cannot be confused with a number.
struct Line {
    uint number;
    explicit Line(uint number) : number(number) {}
};
#define LAYERDIFF_LINE ::metal::host::Line line = ::metal::host::Line(__builtin_LINE())

__attribute__((noinline)) inline void wait_for_lanes(Waiting own) {
    own.scope = scopes[layerdiff::this_thread().index];
    while (own.combine) layerdiff::collective<Waiting::release_earliest>(own, 0);
}

// Waits for the other active lanes. `Slot::combine` is then called once, with the slots of all of them.
template <class Slot>
Slot together(Slot slot, Line line) {
    auto combine = [](void* const* slots, uint active) { Slot::combine(reinterpret_cast<Slot* const*>(slots), active); };
    wait_for_lanes({nullptr, line.number, &slot, combine});
    return slot;
}

inline layerdiff::Ballot ballot(bool vote, Line line) { return together(layerdiff::Ballot{vote, 0}, line); }
}  // namespace metal::host

namespace metal {
enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4, mem_threadgroup_imageblock = 8, mem_object_data = 16 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags, LAYERDIFF_LINE) { layerdiff::barrier(line.number); }
inline void simdgroup_barrier(mem_flags, LAYERDIFF_LINE) { host::ballot(false, line); }
}  // namespace metal
