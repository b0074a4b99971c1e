//! The driver of a real GPU, through cudarc.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg,
    result,
};
use cudarc::nvrtc::Ptx;
use layerdiff_core::{BackendError, Description};

use crate::nvrtc::Nvrtc;
use crate::{Arguments, Cuda, Driver};

/// An NVIDIA GPU.
#[derive(Clone, Debug)]
pub struct Device {
    ordinal: i32,
    name: String,
    capability: (i32, i32),
    /// The version that suits it, or why it cannot be used.
    nvrtc: Result<Nvrtc, BackendError>,
}

/// The GPUs, in CUDA's order, which puts the fastest first.
///
/// The list is never empty: the error says whether the driver, a GPU or NVRTC is missing.
pub fn devices() -> Result<Vec<Device>, BackendError> {
    // SAFETY: this only loads NVIDIA's library. cudarc panics on any call without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(BackendError::Unavailable(
            "no NVIDIA driver; CUDA needs an NVIDIA GPU and its driver".into(),
        ));
    }
    let unavailable = |DriverError(code)| {
        BackendError::Unavailable(format!(
            "no usable NVIDIA GPU ({code:?}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ))
    };
    let count = CudaContext::device_count().map_err(unavailable)?;
    if count < 1 {
        return Err(unavailable(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)));
    }
    let versions = Nvrtc::installed()?;
    (0..count).map(|ordinal| Device::query(ordinal, &versions).map_err(unavailable)).collect()
}

impl Device {
    fn query(ordinal: i32, versions: &[Nvrtc]) -> Result<Self, DriverError> {
        let device = result::device::get(ordinal)?;
        // SAFETY: the driver has just given this handle.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let capability = (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        let name = result::device::get_name(device)?;
        let nvrtc = context(ordinal, &name).and_then(|context| {
            let load = |cubin| context.load_module(Ptx::from_binary(cubin)).map(drop).map_err(failure);
            Nvrtc::suiting(versions, capability, load)
        });
        Ok(Self { ordinal, name, capability, nvrtc })
    }

    /// Why it cannot be used, if an empty kernel did not compile and load on it when it was listed.
    pub fn unavailable(&self) -> Option<&BackendError> {
        self.nvrtc.as_ref().err()
    }

    /// What [`Backend::describe`](layerdiff_core::Backend::describe) says once this device is open.
    pub fn description(&self) -> Description {
        let (major, minor) = self.capability;
        Description { name: "cuda".into(), device: format!("{}, sm_{major}{minor}", self.name) }
    }

    /// Opens the device's primary context.
    pub fn open(&self) -> Result<Cuda, BackendError> {
        let (nvrtc, context) = (self.nvrtc.clone()?, context(self.ordinal, &self.name)?);
        // SAFETY: all work goes to one stream, which orders it without events.
        unsafe { context.disable_event_tracking() };
        Ok(Cuda::new(Gpu { stream: context.default_stream(), device: self.clone(), nvrtc }))
    }
}

fn context(ordinal: i32, name: &str) -> Result<Arc<CudaContext>, BackendError> {
    CudaContext::new(ordinal as usize).map_err(|DriverError(code)| {
        BackendError::Unavailable(format!("cannot open {name} ({code:?}); check nvidia-smi"))
    })
}

/// The [`Driver`] of an open [`Device`].
pub struct Gpu {
    stream: Arc<CudaStream>,
    device: Device,
    nvrtc: Nvrtc,
}

// SAFETY: addresses are those of CUDA's own allocations, which are aligned to 256 bytes.
unsafe impl Driver for Gpu {
    type Memory = CudaSlice<u8>;
    type Function = CudaFunction;
    const IS_GPU: bool = true;

    fn describe(&self) -> Description {
        self.device.description()
    }

    fn allocate(&mut self, bytes: usize) -> Result<Self::Memory, BackendError> {
        // SAFETY: any content is a valid byte. CUDA refuses to allocate nothing.
        unsafe { self.stream.alloc(bytes.max(1)) }.map_err(failure)
    }

    fn copy_in(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError> {
        if bytes.is_empty() {
            return self.allocate(0);
        }
        // A copy from pageable memory has read `bytes` by the time that it returns.
        self.stream.clone_htod(bytes).map_err(failure)
    }

    fn copy_out(&mut self, memory: &Self::Memory, out: &mut [u8]) -> Result<(), BackendError> {
        if !out.is_empty() {
            self.stream.memcpy_dtoh(memory, out).map_err(failure)?;
        }
        self.stream.synchronize().map_err(failure)
    }

    fn address(&self, memory: &Self::Memory) -> u64 {
        memory.device_ptr(&self.stream).0
    }

    fn compile(&mut self, source: &str) -> Result<CudaFunction, BackendError> {
        let cubin = self.nvrtc.compile(source, self.device.capability)?;
        let module = self.stream.context().load_module(Ptx::from_binary(cubin)).map_err(failure)?;
        module.load_function("run").map_err(failure)
    }

    unsafe fn launch(
        &mut self,
        function: &CudaFunction,
        grid: [u32; 3],
        threads: u32,
        Arguments { parameters, planes, operands: [y, a, b] }: &Arguments,
    ) -> Result<(), BackendError> {
        let size = LaunchConfig { grid_dim: grid.into(), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
        let mut builder = self.stream.launch_builder(function);
        builder.arg(parameters).arg(planes).arg(y).arg(a).arg(b);
        // SAFETY: these are the five arguments of `KERNEL`, and the caller vouches for their values.
        unsafe { builder.launch(size) }.map(drop).map_err(failure)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // Modules are unloaded next, and queued launches still need them.
        self.stream.synchronize().ok();
    }
}

fn failure(DriverError(code): DriverError) -> BackendError {
    let name = format!("{code:?}");
    match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => BackendError::OutOfMemory(name),
        CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
        | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE
        | CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE
        | CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUresult::CUDA_ERROR_DEINITIALIZED
        | CUresult::CUDA_ERROR_UNKNOWN => BackendError::DeviceLost(name),
        _ => BackendError::Kernel(name),
    }
}
