// Address spaces, as qualifiers and as storage.
#include "check.h"

uint first(const device uint* p) { return *p; }
uint first(const threadgroup uint* q) { return *q; }

int space(const device uint* p, int add) { return 10 + add; }
int space(threadgroup uint* q, int more) { *q += 0; return 20 + more; }
int space(thread uint*, int add) { return 30 + add; }

template <class T> struct Element;
template <class T> struct Element<device T*> { using type = T; };
template <class T> struct Element<threadgroup T*> { using type = T; };

struct Counter {
    uint value;
    Counter() thread = default;
    Counter() threadgroup = default;
    int where() const thread { return 1; }
    int where() const threadgroup { return 2; }
};

// Nothing reaches this, so it does not matter that the host has no textures.
kernel void other(texture2d<float> image) {}

kernel void checks(CHECKS) {
    START;
    threadgroup Counter counter;
    alignas(16) threadgroup uint words[2];
    threadgroup float unset, zeroed[2] = {0};
    threadgroup Element<threadgroup uint*>::type* pointer = words + index;
    *pointer = 7 + index;
    zeroed[index] += 1;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    CHECK(first(words + 1 - index) == 8 - index, first(failed) == 0, zeroed[1 - index] == 1, isnan(unset));

    uint own = 0;
    CHECK(space(report, 1) == 11, space(words, 2) == 22, space(&own, 3) == 33);
    CHECK(Counter().where() == 1, counter.where() == 2);
    END;
}
