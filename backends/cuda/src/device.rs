//! Finding and opening NVIDIA GPUs.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use cudarc::nvrtc::Ptx;
use layerdiff_core::{BackendError, Description};
use layerdiff_gpu::runner::Runner;

use crate::driver::{Cuda, CudaDriver, failure};
use crate::nvrtc::Nvrtc;
use crate::runner::CudaRunner;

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
            Nvrtc::first_usable(versions, capability, load)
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
        keep_freed_memory(&context).ok();
        let gpu = CudaDriver { stream: context.default_stream(), capability: self.capability, nvrtc };
        Ok(Cuda::new(gpu, self.description(), true))
    }

    /// Runs a user's kernels on the device, in a context of their own.
    pub fn runner(&self) -> Result<impl Runner + use<>, BackendError> {
        Ok(CudaRunner::new(self.description(), self.ordinal as usize, self.capability, self.nvrtc.clone()?))
    }
}

/// By default CUDA hands freed memory back at every synchronisation, and has to map it again for the next step.
/// A device with no memory pool refuses this, which does no harm.
fn keep_freed_memory(context: &CudaContext) -> Result<(), DriverError> {
    let (mut pool, mut most) = (std::ptr::null_mut(), u64::MAX);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the device is open, and this attribute is a `u64`.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut most).cast()).result()
    }
}

fn context(ordinal: i32, name: &str) -> Result<Arc<CudaContext>, BackendError> {
    CudaContext::new(ordinal as usize).map_err(|DriverError(code)| {
        BackendError::Unavailable(format!("cannot open {name} ({code:?}); check nvidia-smi"))
    })
}
