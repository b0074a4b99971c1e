//! The driver of a real GPU, through cudarc.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use layerdiff_core::BackendError;
use layerdiff_gpu::{Driver, GpuBackend, Launch, Routine};

use crate::arguments::KernelArguments;
use crate::nvrtc::Nvrtc;
use crate::sources::source;

/// The machine code of each routine for each compute capability. A test suite opens a device for every trial.
static COMPILED: LazyLock<Mutex<Cubins>> = LazyLock::new(Mutex::default);

type Capability = (i32, i32);
type Cubins = HashMap<(Routine, Capability), Vec<u8>>;

/// An open CUDA device.
pub type Cuda = GpuBackend<CudaDriver>;

/// The [`Driver`] of an open [`Device`](crate::Device).
pub struct CudaDriver {
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) capability: Capability,
    pub(crate) nvrtc: Nvrtc,
}

// SAFETY: each buffer is a new allocation of CUDA's, of at least the size that was asked for.
unsafe impl Driver for CudaDriver {
    type Memory = CudaSlice<u8>;
    type Function = CudaFunction;

    fn reserve(&mut self, bytes: usize) -> Result<Self::Memory, BackendError> {
        // SAFETY: any content is a valid byte. CUDA refuses to allocate nothing.
        unsafe { self.stream.alloc(bytes.max(1)) }.map_err(failure)
    }

    fn store(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError> {
        if bytes.is_empty() {
            return self.reserve(0);
        }
        // A copy from pageable memory has read `bytes` by the time that it returns.
        self.stream.clone_htod(bytes).map_err(failure)
    }

    fn fill(&mut self, count: usize, value: f32) -> Result<Self::Memory, BackendError> {
        let memory = self.reserve(4 * count)?;
        let address = memory.device_ptr(&self.stream).0;
        // SAFETY: the buffer has that many words, and allocating it has bound its context to this thread.
        let result =
            unsafe { sys::cuMemsetD32Async(address, value.to_bits(), count, self.stream.cu_stream()) };
        result.result().map(|()| memory).map_err(failure)
    }

    fn fetch(&mut self, memory: &Self::Memory, out: &mut [u8]) -> Result<(), BackendError> {
        if !out.is_empty() {
            self.stream.memcpy_dtoh(memory, out).map_err(failure)?;
        }
        self.stream.synchronize().map_err(failure)
    }

    fn has_tensor_cores(&self) -> bool {
        // Those of older cards have other instructions, and no bf16.
        self.capability >= (8, 0)
    }

    fn compile(&mut self, routine: Routine) -> Result<CudaFunction, BackendError> {
        let compiled = || COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
        let known = compiled().get(&(routine, self.capability)).cloned();
        let cubin = known.map_or_else(|| self.nvrtc.compile(&source(routine), self.capability), Ok)?;
        compiled().insert((routine, self.capability), cubin.clone());
        let module = self.stream.context().load_module(Ptx::from_binary(cubin)).map_err(failure)?;
        module.load_function("run").map_err(failure)
    }

    unsafe fn launch(
        &mut self,
        kernel: &CudaFunction,
        launch: Launch<Self::Memory>,
    ) -> Result<(), BackendError> {
        let KernelArguments { parameters, planes, operands: [y, a, b, c, d, e, f], second_output: z, more } =
            &KernelArguments::of(&launch, |memory| memory.device_ptr(&self.stream).0);
        let (grid_dim, block_dim) = (launch.grid.into(), (launch.threads, 1, 1));
        let size = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 };
        let mut builder = self.stream.launch_builder(kernel);
        builder.arg(parameters).arg(planes).arg(y).arg(a).arg(b).arg(more).arg(z).arg(c).arg(d).arg(e).arg(f);
        // SAFETY: these are the arguments of `KERNEL_WITH_MORE`. For a `KERNEL`, CUDA reads only the first five, as it
        // takes their number from the kernel. The caller vouches for their values.
        unsafe { builder.launch(size) }.map(drop).map_err(failure)
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        // Modules are unloaded next, and queued launches still need them.
        self.stream.synchronize().ok();
    }
}

pub(crate) fn failure(DriverError(code): DriverError) -> BackendError {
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
