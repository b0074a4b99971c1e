// `__half` and `__nv_bfloat16`, which have the same functions under different names.
#pragma once

// A launch file may define macros of these names too.
#pragma push_macro("HALF")
#pragma push_macro("HALF2")
#pragma push_macro("HALF_RAW")
#pragma push_macro("HALF2_RAW")
#pragma push_macro("FORMAT")
#pragma push_macro("NAMED")
#pragma push_macro("WORD")

#define LAYERDIFF_JOIN_NOW(a, b, c) a##b##c
#define LAYERDIFF_JOIN(a, b, c) LAYERDIFF_JOIN_NOW(a, b, c)
// A function's name, with `half` or `bfloat16` between two parts.
#define NAMED(before, after) LAYERDIFF_JOIN(before, WORD, after)
#define HALF2 LAYERDIFF_JOIN(HALF, 2, )
#define HALF_RAW LAYERDIFF_JOIN(HALF, _raw, )
#define HALF2_RAW LAYERDIFF_JOIN(HALF, 2_raw, )

#define HALF __half
#define WORD half
#define FORMAT layerdiff::Format<5, 10>
#include "layerdiff/cuda/half_type.h"
#undef HALF
#undef WORD
#undef FORMAT

#define HALF __nv_bfloat16
#define WORD bfloat16
#define FORMAT layerdiff::Format<8, 7>
#include "layerdiff/cuda/half_type.h"

#pragma pop_macro("HALF")
#pragma pop_macro("HALF2")
#pragma pop_macro("HALF_RAW")
#pragma pop_macro("HALF2_RAW")
#pragma pop_macro("FORMAT")
#pragma pop_macro("NAMED")
#pragma pop_macro("WORD")

using half = __half;
using half2 = __half2;
using __nv_half = __half;
using __nv_half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

inline __half2 __half2half2(__half x) { return {x, x}; }
inline __nv_bfloat162 __bfloat162bfloat162(__nv_bfloat16 x) { return {x, x}; }
