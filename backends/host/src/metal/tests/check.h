// The kernels of this folder check themselves. Each thread notes the first line on which it finds something wrong.
#include <metal_stdlib>
using namespace metal;

template <class... T> bool all_hold(T... conditions) { return (all(conditions) && ...); }

#define CHECK(...) if (!all_hold(__VA_ARGS__) && *failed == 0) *failed = __LINE__
#define NEAR(value, expected) CHECK(abs((value) - (expected)) < 1e-6)
#define CHECKS device uint* report, uint index [[thread_position_in_grid]]
#define START device uint* failed = report + 2 * index; *failed = 0
#define END failed[1] = 0
