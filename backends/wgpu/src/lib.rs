//! The wgpu backend of layerdiff: WGSL kernels on Metal, Vulkan and DX12.
//!
//! ```no_run
//! let backend = layerdiff_wgpu::adapters()?[0].open()?;
//! # Ok::<(), layerdiff_core::BackendError>(())
//! ```

mod adapter;
mod device;
mod failure;
mod metal;
mod pipelines;
mod sources;

pub use adapter::{Adapter, adapters, quiet_headless_mesa};
use device::WgpuLauncher;
use layerdiff_core::{Backend, BackendError, Call, Description, Op, Precision};
use layerdiff_gpu::{F32Buffer, Plan};
pub use metal::translate_all;

/// An open wgpu device.
pub struct Wgpu {
    description: Description,
    is_gpu: bool,
    device: WgpuLauncher,
}

impl Wgpu {
    /// Loses the device, as a driver reset would, so that a caller can test how it handles that.
    pub fn destroy(&self) {
        self.device.destroy();
    }
}

impl Backend for Wgpu {
    type Buffer = F32Buffer<wgpu::Buffer>;
    type Kernel = Plan<wgpu::Buffer>;

    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn is_gpu(&self) -> Option<bool> {
        Some(self.is_gpu)
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        Plan::new(&mut self.device, op, precision)
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Self::Buffer, BackendError> {
        F32Buffer::upload(&mut self.device, values)
    }

    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Self::Buffer>) -> Result<(), BackendError> {
        kernel.run(&mut self.device, call)
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        buffer.download(&mut self.device)
    }
}
