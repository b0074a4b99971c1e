//! What a GPU API provides: buffers on a device, a compiler, and a way to launch a kernel.

use layerdiff_core::BackendError;

use crate::launcher::Launch;
use crate::routine::Routine;

/// The little that a [`GpuBackend`](crate::GpuBackend) needs from WebGPU or from CUDA.
///
/// Work, and the freeing of memory, happen in the order asked.
///
/// # Safety
///
/// Kernels may check no bounds. So [`store`](Self::store) and [`reserve`](Self::reserve) must give a buffer of at
/// least the size that was asked for, which nothing else frees or writes.
pub unsafe trait Driver {
    /// A buffer on the device, which is freed when it is dropped.
    type Memory;
    /// A compiled kernel.
    type Function;

    /// A buffer that holds `bytes`.
    fn store(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError>;

    /// A buffer of `bytes` bytes with any content.
    fn reserve(&mut self, bytes: usize) -> Result<Self::Memory, BackendError>;

    /// A buffer that holds `value` so many times. The default uploads them.
    fn fill(&mut self, count: usize, value: f32) -> Result<Self::Memory, BackendError> {
        self.store(bytemuck::cast_slice(&vec![value; count]))
    }

    /// Waits for all launches, and fills `out`, which is as long as `memory`.
    fn fetch(&mut self, memory: &Self::Memory, out: &mut [u8]) -> Result<(), BackendError>;

    /// Whether it can run [`Routine::TensorMatmul`] and [`Routine::TensorAttention`]. By default it cannot.
    fn has_tensor_cores(&self) -> bool {
        false
    }

    /// Compiles a routine.
    fn compile(&mut self, routine: Routine) -> Result<Self::Function, BackendError>;

    /// Queues a launch. Its buffers may be dropped as soon as this returns.
    ///
    /// # Safety
    ///
    /// Every binding must lie inside its buffer, and the kernel must stay inside its bindings.
    unsafe fn launch(
        &mut self,
        kernel: &Self::Function,
        launch: Launch<Self::Memory>,
    ) -> Result<(), BackendError>;
}
