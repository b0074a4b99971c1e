//! Finding and opening adapters.

use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::BINDING_LIMIT;
use layerdiff_gpu::runner::Runner;
use wgpu::DeviceType;

use crate::device::{Wgpu, WgpuDriver};
use crate::shipped::WgslRunner;

/// A GPU, or a software implementation of one.
#[derive(Clone, Debug)]
pub struct Adapter(wgpu::Adapter);

/// The adapters of the APIs that `WGPU_BACKEND` allows: discrete, then integrated, then software.
///
/// The list is never empty: with no adapter, the error says what to install.
pub fn adapters() -> Result<Vec<Adapter>, BackendError> {
    let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
    // Debug builds would otherwise load the driver's validation layers. `WGPU_VALIDATION=1` still does.
    settings.flags = wgpu::InstanceFlags::empty();
    let settings = settings.with_env();
    let apis = settings.backends;
    let mut found = pollster::block_on(wgpu::Instance::new(settings).enumerate_adapters(apis));
    found.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    if found.is_empty() {
        let remedy = if apis == wgpu::Backends::all() {
            "install your GPU's driver, or Mesa's software one (mesa-vulkan-drivers on Debian and Ubuntu)"
        } else {
            "unset WGPU_BACKEND, or install a driver for the API that it names"
        };
        return Err(BackendError::Unavailable(format!("no Vulkan, Metal or DX12 adapter; {remedy}")));
    }
    Ok(found.into_iter().map(Adapter).collect())
}

/// Stops Mesa from complaining on stderr, during [`adapters`], on a machine with no desktop session.
///
/// Its device-selection layer looks for a Wayland display, and only the environment turns that layer off.
///
/// # Safety
///
/// This may set an environment variable, so call it before the process starts any thread.
pub unsafe fn quiet_headless_mesa() {
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: the caller promises that no other thread can read the environment.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

impl Adapter {
    /// What [`Backend::describe`](layerdiff_core::Backend::describe) says once this adapter is open.
    pub fn description(&self) -> Description {
        let info = self.0.get_info();
        Description { name: "wgpu".into(), device: format!("{}, {:?}", info.name, info.backend) }
    }

    /// Opens a device with no optional features and WebGPU's default limits, but for the size of a buffer.
    pub fn open(&self) -> Result<Wgpu, BackendError> {
        self.open_with_binding_limit(BINDING_LIMIT)
    }

    /// Opens a device that refuses bindings of more than `bytes`, to test large-tensor paths on small ones.
    pub fn open_with_binding_limit(&self, bytes: usize) -> Result<Wgpu, BackendError> {
        let limits = wgpu::Limits {
            max_buffer_size: self.0.limits().max_buffer_size,
            max_storage_buffer_binding_size: bytes.min(BINDING_LIMIT) as u64,
            ..wgpu::Limits::default()
        };
        let (device, queue) = self.request(wgpu::Features::empty(), limits)?;
        Ok(Wgpu::new(WgpuDriver::new(device, queue)?, self.description(), self.is_gpu())
            .with_binding_limit(bytes))
    }

    /// Opens a device for a user's kernels, with the adapter's own limits, and with f16 and subgroups if it has them.
    pub fn runner(&self) -> Result<impl Runner + use<>, BackendError> {
        let optional = wgpu::Features::SHADER_F16 | wgpu::Features::SUBGROUP | wgpu::Features::SHADER_INT64;
        let (device, queue) = self.request(self.0.features() & optional, self.0.limits())?;
        Ok(WgslRunner::new(self.clone(), device, queue))
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.0.get_info().device_type != DeviceType::Cpu
    }

    fn request(
        &self,
        required_features: wgpu::Features,
        required_limits: wgpu::Limits,
    ) -> Result<(wgpu::Device, wgpu::Queue), BackendError> {
        let settings = wgpu::DeviceDescriptor { required_features, required_limits, ..Default::default() };
        pollster::block_on(self.0.request_device(&settings)).map_err(|cause| {
            let device = self.description().device;
            BackendError::Unavailable(format!("cannot open {device}: {cause}; update its driver"))
        })
    }
}
