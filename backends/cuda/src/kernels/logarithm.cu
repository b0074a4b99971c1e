// Logarithms that are accurate near 1, as CUDA's own are.

__device__ inline float logarithm(float x) { return logf(x); }

__device__ inline float log_one_plus(float x) { return log1pf(x); }
