//! Runs the CUDA backend's kernel source and launch parameters on the CPU.
//!
//! This catches a broken kernel where there is no GPU. It says nothing of NVIDIA's compiler, driver or
//! hardware, and is never a GPU run.

mod compiler;
mod grid;
mod memory;

use layerdiff_core::{BackendError, Description};
use layerdiff_cuda::{KernelArguments, check_signature, source};
use layerdiff_gpu::{Driver, GpuBackend, KernelFile, Launch, THREADS, Variant};

pub use compiler::Function;
pub use memory::Memory;

/// The CUDA backend on the CPU. It needs a C++ compiler: `c++`, or the one that `CXX` names.
pub fn open() -> Result<GpuBackend<CudaOnHost>, BackendError> {
    let (name, device) = ("cuda-on-host".into(), "CUDA kernels run on the CPU, not a GPU".into());
    compiler::check().map(|()| GpuBackend::new(CudaOnHost(()), Description { name, device }, false))
}

/// The [`Driver`] that stands in for a GPU.
pub struct CudaOnHost(());

// SAFETY: each buffer is a new allocation of as many cells as were asked for, which kernels may write.
unsafe impl Driver for CudaOnHost {
    type Memory = Memory;
    type Function = Function;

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

    fn check(variant: Variant, files: &[KernelFile]) -> Result<(), BackendError> {
        check_signature(variant, files)
    }

    fn compile(&mut self, variant: Variant, files: &[KernelFile]) -> Result<Function, BackendError> {
        compiler::compile(&source(variant, files))
    }

    unsafe fn launch(&mut self, kernel: &Function, launch: Launch<Memory>) -> Result<(), BackendError> {
        // SAFETY: the caller vouches for the bindings.
        unsafe {
            grid::run(kernel.0, launch.grid, THREADS as u32, &KernelArguments::of(&launch, Memory::address))
        }
    }
}
