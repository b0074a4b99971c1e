// Two SIMD groups work together, also where their lanes take different branches.
#include "check.h"

uint active_lanes() { return simd_sum(1u); }

void set_first(threadgroup uint* slots, uint value) { slots[0] = value; }

kernel void checks(CHECKS, ushort lane [[thread_index_in_simdgroup]], ushort group [[simdgroup_index_in_threadgroup]]) {
    START;
    const uint own = lane;
    CHECK(simd_sum(index) == 496 + 1024 * group);
    CHECK(simd_max(half2(lane, -lane)) == half2(31, 0));
    CHECK(simd_prefix_exclusive_sum(own) == own * (own - 1) / 2);
    CHECK(simd_shuffle_xor(own, 5) == (own ^ 5));
    CHECK(simd_shuffle_down(own, 2) == (own < 30 ? own + 2 : own));
    CHECK(simd_shuffle_up(own, 2) == (own >= 2 ? own - 2 : own));
    CHECK(simd_shuffle_rotate_up(own, 2) == (own + 30) % 32);
    CHECK(simd_shuffle_and_fill_down(own, own + 100, 3, 8) == (own % 8 < 5 ? own + 3 : own + 95));
    CHECK(simd_shuffle_and_fill_up(own, own + 100, 1) == (own ? own - 1 : 131));
    CHECK(quad_sum(own) == own / 4 * 16 + 6);
    CHECK(simd_vote::vote_t(simd_ballot(lane % 2)) == 0xaaaaaaaa);

    // Lanes that skip a branch wait after it, though they call the same function there.
    if (lane < 5) {
        CHECK(active_lanes() == 5);
    } else if (lane % 2) {
        CHECK(simd_broadcast_first(own) == 5);
        CHECK(isnan(simd_shuffle(1.0, 0)));
    }
    CHECK(active_lanes() == 32);
    // Lanes that continue wait for the others before the next turn, and those that leave wait after the loop.
    for (uint turn = 0; turn <= own / 8; turn++) {
        CHECK(active_lanes() == 32 - 8 * turn);
        if (lane % 4) continue;
        CHECK(active_lanes() == 8 - 2 * turn);
    }
    uint turns = 0;
    do turns++; while (simd_any(turns < own));
    CHECK(turns == 31);

    threadgroup half a[64], b[2][8][16];
    threadgroup float product[2][64];
    threadgroup atomic_uint total;
    if (index == 0) atomic_store_explicit(&total, 0, memory_order_relaxed);
    a[index] = index;
    for (uint i = 0; i < 4; i++) b[group][lane / 4][lane % 4 * 4 + i] = lane / 4 * (lane % 4 * 4 + i);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    atomic_fetch_add_explicit(&total, index, memory_order_relaxed);

    // left[r][k] is 8k + r, and right[k][c] is k(c + 2).
    simdgroup_half8x8 left, right;
    simdgroup_load(left, a, 8, 0, true);
    simdgroup_load(right, &b[group][0][0], 16, ulong2(2, 0));
    simdgroup_float8x8 sum(0.5);
    simdgroup_multiply_accumulate(sum, left, right, sum);
    simdgroup_store(sum, product[group]);
    const uint row = lane / 4, column = lane % 8;
    CHECK(product[group][row * 8 + column] == (8 * 140 + 28 * row) * (column + 2) + (row == column ? 0.5 : 0));
    // Lanes 0, 1, 8 and 9 hold the first row, lane 2 starts the second, and lane 16 the fifth.
    simdgroup_load(left, a);
    if (lane == 9) CHECK(left.thread_elements() == half2(6, 7));
    if (lane == 2) CHECK(left.thread_elements() == half2(8, 9));
    if (lane == 16) CHECK(left.thread_elements() == half2(32, 33));

    threadgroup_barrier(mem_flags::mem_threadgroup);
    CHECK(atomic_load_explicit(&total, memory_order_relaxed) == 2016);

    // In lockstep, every lane has read a value before the first overwrites it, and sees what the last one wrote.
    threadgroup uint slots[2][32];
    auto mine = slots[group];
    mine[lane] = own;
    CHECK(mine[31 - lane] == 31 - own);
    const uint before = mine[0];
    if (lane == 0) mine[0] = 99;
    CHECK(before == 0, mine[0] == 99);
    if (lane == 31) set_first(mine, 7);
    CHECK(mine[0] == 7);
    END;
}
