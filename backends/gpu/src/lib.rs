//! How the GPU backends cut an op into kernel launches.
//!
//! WGSL and CUDA have the same [`Routine`]s, with the same operands and the same grids, so the host's
//! side is written once. No cut changes the order of a sum: a token's bits do not depend on its step.

mod attention;
mod experts;
mod operands;
mod parameters;
mod plan;
mod planes;
mod recurrent;
mod routine;
mod sources;

use std::ops::Range;

use layerdiff_core::{BackendError, Layout, Precision};
use operands::{
    Operand, copy, cut, elementwise, launch, launch_rows, rows_at_once, sum_products, usable_words,
};
use parameters::{Function, Parameters};
pub use plan::Plan;
pub use planes::Decoder;
use planes::{Block, store_blocks};
pub use routine::Routine;
pub use sources::{KernelFile, Variant};

/// Threads in a group.
pub const THREADS: usize = 64;
/// Words in the parameter block of a launch.
pub const PARAMETER_WORDS: usize = 20;
/// The most bytes of one buffer that a launch may see under WebGPU's default limits.
pub const BINDING_LIMIT: usize = 128 << 20;

const MAX_GROUPS: usize = 65_535;
/// llvmpipe silently ends a thread's loops after 65,535 turns in all. This bounds a loop of one thread.
const MAX_TURNS: usize = 1 << 14;
/// The longest sum that a whole group shares.
const LONGEST_SUM: usize = MAX_TURNS * THREADS;
/// Values that a decoder gives at once.
const CHUNK: usize = 8;
/// The tokens and the weight rows of one group of a matmul.
const TILE: (usize, usize) = (8, 32);

/// The part of a buffer that a launch may touch.
pub struct Span<'a, M> {
    /// The buffer.
    pub memory: &'a M,
    /// In 32-bit words. The start is a multiple of 256 bytes.
    pub words: Range<usize>,
}

/// One dispatch of groups of [`THREADS`] threads.
pub struct Launch<'a, M> {
    /// The kernel.
    pub routine: Routine,
    /// The kernels' `Parameters` struct.
    pub parameters: [u32; PARAMETER_WORDS],
    /// Groups in each dimension.
    pub grid: [u32; 3],
    /// `y`, then `a` and `b` where the routine has them.
    pub operands: Vec<Span<'a, M>>,
    /// The planes that the routine's decoder reads, at most three.
    pub planes: &'a [M],
}

/// A device that runs launches in the order in which it gets them.
///
/// # Safety
///
/// [`Values`] and [`Plan`] remember how much they asked for, and a backend may hand their buffers to kernels that
/// check no bounds. So [`store`](Self::store) and [`reserve`](Self::reserve) must give a buffer of at least that
/// size, which nothing else frees or writes, and [`binding_limit`](Self::binding_limit) must be at most
/// [`BINDING_LIMIT`], which keeps every index of a launch within 32 bits.
pub unsafe trait Launcher {
    /// A buffer on the device.
    type Memory;

    /// The most bytes of one buffer that a launch may see.
    fn binding_limit(&self) -> usize;
    /// A buffer that holds `bytes`.
    fn store(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError>;
    /// A buffer of `bytes` bytes with any content.
    fn reserve(&mut self, bytes: usize) -> Result<Self::Memory, BackendError>;
    /// Waits for the launches that write `memory`, and gives all of its `length` values.
    fn fetch(&mut self, memory: &Self::Memory, length: usize) -> Result<Vec<f32>, BackendError>;
    /// Queues a launch. Its buffers may be dropped as soon as this returns.
    fn launch(&mut self, launch: Launch<'_, Self::Memory>) -> Result<(), BackendError>;
}

/// Activations or state, as f32 values.
pub struct Values<M> {
    memory: M,
    length: usize,
}

impl<M> Values<M> {
    /// Copies `values` to the device.
    pub fn upload(device: &mut impl Launcher<Memory = M>, values: &[f32]) -> Result<Self, BackendError> {
        Ok(Self { memory: device.store(&Precision::F32.encode(values))?, length: values.len() })
    }

    /// Waits for the launches that write them, and copies them back.
    pub fn download(&self, device: &mut impl Launcher<Memory = M>) -> Result<Vec<f32>, BackendError> {
        device.fetch(&self.memory, self.length)
    }

    fn view(&self, layout: Layout) -> Operand<'_, M> {
        Operand { memory: &self.memory, layout }
    }
}
