//! What an op asks of a device: buffers, and launches of kernels on them.

use std::ops::Range;

use layerdiff_core::{BackendError, Precision};

use crate::parameters::PARAMETER_WORDS;
use crate::routine::Routine;

/// The part of a buffer that a launch may touch.
pub struct Binding<'a, M> {
    /// The buffer.
    pub memory: &'a M,
    /// In 32-bit words. The start is a multiple of 256 bytes.
    pub words: Range<usize>,
}

/// One dispatch of groups of [`THREADS`](crate::THREADS) threads.
pub struct Launch<'a, M> {
    /// The kernels' `Parameters` struct.
    pub parameters: [u32; PARAMETER_WORDS],
    /// Groups in each dimension.
    pub grid: [u32; 3],
    /// `y`, then `a` and `b` where the routine has them.
    pub operands: Vec<Binding<'a, M>>,
    /// The planes that the routine's decoder reads.
    pub planes: &'a [M],
}

/// A [`GpuBackend`](crate::GpuBackend) without the type of its driver, so that an op can be lowered with no device.
pub(crate) trait Launcher {
    type Memory;

    /// The most bytes of one buffer that a launch may see.
    fn binding_limit(&self) -> usize;
    fn store(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError>;
    fn reserve(&mut self, bytes: usize) -> Result<Self::Memory, BackendError>;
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
        Ok(Self { memory: device.store(&Precision::F32.encode(values))?, length: values.len() })
    }
}
