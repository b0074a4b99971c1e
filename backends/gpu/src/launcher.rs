//! What an op asks of a device: buffers, and launches of kernels on them.

use std::ops::Range;
use std::sync::Arc;

use layerdiff_core::BackendError;

use crate::parameters::{MORE_WORDS, PARAMETER_WORDS};
use crate::routine::Routine;

/// The part of a buffer that a launch may touch.
pub struct Binding<'a, M> {
    /// The buffer.
    pub memory: &'a M,
    /// In 32-bit words. The start is a multiple of 256 bytes.
    pub words: Range<usize>,
}

/// One dispatch of groups of threads.
pub struct Launch<'a, M> {
    /// The kernels' `Parameters` struct.
    pub parameters: [u32; PARAMETER_WORDS],
    /// Their `More` struct.
    pub more: [u32; MORE_WORDS],
    /// The rows of `y`, from which a driver can guess how long the launch takes.
    pub tokens: usize,
    /// Threads in a group.
    pub threads: u32,
    /// Groups in each dimension.
    pub grid: [u32; 3],
    /// `y`, then those of the inputs `a` to `f` that the routine has.
    pub operands: Vec<Binding<'a, M>>,
    /// `z`, which a kernel may read and write as it does `y`.
    pub second_output: Option<Binding<'a, M>>,
    /// The planes that the routine's decoder reads.
    pub planes: &'a [M],
}

/// A [`GpuBackend`](crate::GpuBackend) without the type of its driver, so that an op can be lowered with no device.
pub(crate) trait Launcher {
    type Memory;

    /// The most bytes of one buffer that a launch may see.
    fn binding_limit(&self) -> usize;
    fn has_tensor_cores(&self) -> bool;
    fn store(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError>;
    /// At least `bytes` with any content, which are used again once they are dropped.
    fn reserve(&mut self, bytes: usize) -> Result<Arc<Self::Memory>, BackendError>;
    /// The values that `make` gives. They stay on the device for later calls with the same `key`.
    fn table(&mut self, key: &[u64], make: &dyn Fn() -> Vec<f32>) -> Result<Arc<Self::Memory>, BackendError>;
    fn read(&mut self, buffer: &F32Buffer<Self::Memory>) -> Result<Vec<f32>, BackendError>;
    /// Compiles the variant if this is its first use, and queues the launch.
    fn launch(&mut self, routine: Routine, launch: Launch<Self::Memory>) -> Result<(), BackendError>;
}

/// Activations or state, as f32 values.
pub struct F32Buffer<M> {
    pub(crate) memory: M,
    pub(crate) length: usize,
}

impl<M> F32Buffer<M> {
    /// Copies `values` to the device.
    pub(crate) fn upload(
        device: &mut dyn Launcher<Memory = M>,
        values: &[f32],
    ) -> Result<Self, BackendError> {
        Ok(Self { memory: device.store(bytemuck::cast_slice(values))?, length: values.len() })
    }
}
