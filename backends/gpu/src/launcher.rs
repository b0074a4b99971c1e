//! What a backend provides: buffers on a device, and a way to launch a kernel on them.

use std::ops::Range;

use layerdiff_core::{BackendError, Precision};

use crate::parameters::PARAMETER_WORDS;
use crate::routine::Variant;

/// The part of a buffer that a launch may touch.
pub struct Binding<'a, M> {
    /// The buffer.
    pub memory: &'a M,
    /// In 32-bit words. The start is a multiple of 256 bytes.
    pub words: Range<usize>,
}

/// One dispatch of groups of [`THREADS`](crate::THREADS) threads.
pub struct Launch<'a, M> {
    /// The kernel.
    pub variant: Variant,
    /// The kernels' `Parameters` struct.
    pub parameters: [u32; PARAMETER_WORDS],
    /// Groups in each dimension.
    pub grid: [u32; 3],
    /// `y`, then `a` and `b` where the routine has them.
    pub operands: Vec<Binding<'a, M>>,
    /// The planes that the routine's decoder reads.
    pub planes: &'a [M],
}

/// A device that runs launches in the order in which it gets them.
///
/// # Safety
///
/// [`F32Buffer`] and [`Plan`](crate::Plan) remember how much they asked for, and a backend may hand their buffers to kernels that
/// check no bounds. So [`store`](Self::store) and [`reserve`](Self::reserve) must give a buffer of at least that
/// size, which nothing else frees or writes, and [`binding_limit`](Self::binding_limit) must be at most
/// [`BINDING_LIMIT`](crate::BINDING_LIMIT), which keeps every index of a launch within 32 bits.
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
pub struct F32Buffer<M> {
    pub(crate) memory: M,
    pub(crate) length: usize,
}

impl<M> F32Buffer<M> {
    /// Copies `values` to the device.
    pub fn upload(device: &mut dyn Launcher<Memory = M>, values: &[f32]) -> Result<Self, BackendError> {
        Ok(Self { memory: device.store(&Precision::F32.encode(values))?, length: values.len() })
    }

    /// Waits for the launches that write the values, and copies those back.
    pub fn download(&self, device: &mut dyn Launcher<Memory = M>) -> Result<Vec<f32>, BackendError> {
        device.fetch(&self.memory, self.length)
    }
}
