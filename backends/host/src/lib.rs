//! Runs GPU kernels on the CPU: the CUDA backend's own, and a user's as they are shipped.
//!
//! This catches a broken kernel where there is no GPU. It says nothing of a vendor's compiler, driver or
//! hardware, and is never a GPU run.

// Without `fork`, only our own kernels run.
#![cfg_attr(not(unix), allow(dead_code))]
#![expect(clippy::result_large_err, reason = "a forked child cannot allocate, so a fault holds its own text")]

mod abi;
mod compiler;
mod cuda;
mod fault;
mod grid;
#[cfg(unix)]
mod isolated;
mod memory;
mod metal;
mod own;
mod runner;
mod shared;

use layerdiff_core::BackendError;
use layerdiff_cuda::{KernelArguments, source};
use layerdiff_gpu::{Driver, GpuBackend, Launch, Routine};

pub use compiler::Kernel;
use cuda::Cuda;
use layerdiff_gpu::runner::Runner;
pub use memory::Memory;
pub use metal::{metal_references, metal_runner};
use runner::{FrontEnd, HostRunner};

/// The CUDA backend on the CPU. It needs a C++ compiler: `c++`, or the one that `CXX` names.
pub fn open() -> Result<GpuBackend<CudaOnHost>, BackendError> {
    let cuda = Cuda::new()?;
    let description = cuda.describe();
    Ok(GpuBackend::new(CudaOnHost(cuda), description, false))
}

/// Runs a user's CUDA kernels on the CPU. It needs what [`open`] does, on Linux or macOS.
pub fn cuda_runner() -> Result<impl Runner + use<>, BackendError> {
    HostRunner::new(Cuda::new()?)
}

/// The [`Driver`] that stands in for a GPU.
pub struct CudaOnHost(Cuda);

// SAFETY: each buffer is a new allocation of as many cells as were asked for, which kernels may write.
unsafe impl Driver for CudaOnHost {
    type Memory = Memory;
    type Function = Kernel;

    fn reserve(&mut self, bytes: usize) -> Result<Memory, BackendError> {
        Ok(Memory::new(bytes))
    }

    fn store(&mut self, bytes: &[u8]) -> Result<Memory, BackendError> {
        let memory = Memory::new(bytes.len());
        memory.write(bytes);
        Ok(memory)
    }

    fn fetch(&mut self, memory: &Memory, out: &mut [u8]) -> Result<(), BackendError> {
        memory.read(out)
    }

    fn has_tensor_cores(&self) -> bool {
        true
    }

    fn compile(&mut self, routine: Routine) -> Result<Kernel, BackendError> {
        self.0.compile_own(&source(routine))
    }

    unsafe fn launch(&mut self, kernel: &Kernel, launch: Launch<Memory>) -> Result<(), BackendError> {
        // SAFETY: the caller vouches for the bindings.
        unsafe {
            own::launch(*kernel, launch.grid, launch.threads, &KernelArguments::of(&launch, Memory::address))
        }
    }
}
