//! The sizes that the kernels are written for, and the limits that keep a launch safe on any device.

/// Threads in a group, unless [`Routine::threads`](crate::Routine::threads) says otherwise.
pub const THREADS: usize = 64;
/// The most bytes of one buffer that a launch may see under WebGPU's default limits.
pub const BINDING_LIMIT: usize = 128 << 20;
/// The most tensors that a launch has besides a second output: `y`, and the inputs `a` to `f`. WebGPU allows eight
/// buffers, so a launch with planes has no input after `c`.
pub const MAX_OPERANDS: usize = 7;
/// The most planes that a launch has. A plane is one buffer of a packed matrix, such as its codes or its scales.
pub const MAX_PLANES: usize = 3;

/// Groups in one dimension of a grid.
pub(crate) const MAX_GROUPS: usize = 65_535;
/// llvmpipe silently ends a thread's loops after 65,535 iterations in all. This bounds a loop of one thread.
pub(crate) const MAX_ITERATIONS: usize = 1 << 14;
/// The most terms in a sum that a whole group shares.
pub(crate) const MAX_TERMS: usize = MAX_ITERATIONS * THREADS;
/// The queries that one group of attention takes. A query is one head of one token.
pub(crate) const ATTENTION_QUERIES: usize = 16;
/// The same on tensor cores.
pub(crate) const TENSOR_QUERIES: usize = 64;
/// The keys that such a group takes at once, which are a tile.
pub(crate) const ATTENTION_KEYS: usize = 32;
/// The columns of a head's result that it computes.
pub(crate) const ATTENTION_COLUMNS: usize = 128;
/// Values that a decoder gives at once.
pub(crate) const CHUNK: usize = 8;
/// The tokens that one group of a matmul takes.
pub(crate) const TILE_TOKENS: usize = 8;
/// Threads in a group of a matmul.
pub(crate) const MATMUL_THREADS: usize = 256;
/// The weight rows that one team of a matmul's threads takes.
pub(crate) const TEAM_ROWS: usize = 4;
/// The most threads in such a team.
pub(crate) const MAX_TEAM: usize = 64;
/// The threads, the weight rows and the tokens of one group of a matmul on tensor cores.
pub(crate) const TENSOR_TILE: usize = 128;
/// A launch on tensor cores may take so many times more products than another.
pub(crate) const TENSOR_SPEEDUP: usize = 64;
