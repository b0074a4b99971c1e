//! The little that the backend needs from CUDA, so that tests can stand in for a GPU.

use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::PARAMETER_WORDS;

/// What every kernel takes, in the order of `KERNEL` in `common.cu`. An address of 0 is not used.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Arguments {
    /// The `Parameters` struct.
    pub parameters: [u32; PARAMETER_WORDS],
    /// The `Planes` struct: the addresses of packed weights.
    pub planes: [u64; 3],
    /// The addresses of `y`, `a` and `b`.
    pub operands: [u64; 3],
}

/// Allocates, copies, compiles and launches. Work, and the freeing of memory, happen in the order asked.
///
/// # Safety
///
/// [`Driver::address`] must give an address, aligned to 16 bytes, at which launched kernels can read and
/// write all the bytes that were allocated.
pub unsafe trait Driver {
    /// An allocation, which is freed when it is dropped.
    type Memory;
    /// A compiled kernel.
    type Function;
    /// Whether its kernels run on a real GPU.
    const IS_GPU: bool;

    /// Names the backend and its device.
    fn describe(&self) -> Description;

    /// Allocates `bytes` bytes of any content.
    fn allocate(&mut self, bytes: usize) -> Result<Self::Memory, BackendError>;

    /// Allocates a copy of `bytes`.
    fn copy_in(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError>;

    /// Waits for all launches, and fills `out`, which is as long as `memory`.
    fn copy_out(&mut self, memory: &Self::Memory, out: &mut [u8]) -> Result<(), BackendError>;

    /// Where kernels find `memory`.
    fn address(&self, memory: &Self::Memory) -> u64;

    /// Compiles the kernel `run` of `source`, with no fast-math and no fused operations but its own.
    fn compile(&mut self, source: &str) -> Result<Self::Function, BackendError>;

    /// Queues a grid of one-dimensional blocks of `threads` threads.
    ///
    /// # Safety
    ///
    /// With these arguments, the kernel must touch only live allocations of this driver.
    unsafe fn launch(
        &mut self,
        function: &Self::Function,
        grid: [u32; 3],
        threads: u32,
        arguments: &Arguments,
    ) -> Result<(), BackendError>;
}
