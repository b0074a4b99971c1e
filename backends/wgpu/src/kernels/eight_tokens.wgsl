// The tokens that a group of `matmul.wgsl` takes.
const TOKENS = 8u;
