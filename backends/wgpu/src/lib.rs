//! The wgpu backend of layerdiff: WGSL kernels on Metal, Vulkan and DX12.
//!
//! ```no_run
//! let backend = layerdiff_wgpu::adapters()?[0].open()?;
//! # Ok::<(), layerdiff_core::BackendError>(())
//! ```

mod adapter;
mod bind_groups;
mod device;
mod failure;
mod metal;
mod pipelines;
mod shipped;
mod sources;

pub use adapter::{Adapter, adapters, quiet_headless_mesa};
pub use device::{Wgpu, WgpuDriver};
pub use sources::files;
