// Comes before the source of one of our own kernels, in place of the system's <math.h>, which is slow to compile.
#include "layerdiff/cuda/core.h"

extern "C" {
float cosf(float), erfcf(float), erff(float), exp2f(float), expf(float), expm1f(float), fabsf(float), floorf(float);
float log1pf(float), logf(float), rintf(float), sinf(float), sqrtf(float), tanhf(float);
float copysignf(float, float), fmaxf(float, float), fminf(float, float), powf(float, float);
float fmaf(float, float, float);
}

inline float __shfl_xor_sync(unsigned mask, float value, unsigned flipped, unsigned line = __builtin_LINE()) {
    return layerdiff::shuffle(value, layerdiff::this_lane() ^ flipped, line, mask);
}
