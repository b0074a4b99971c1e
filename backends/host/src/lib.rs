//! Runs the CUDA backend's kernel source and launch parameters on the CPU.
//!
//! This catches a broken kernel where there is no GPU. It says nothing of NVIDIA's compiler, driver or
//! hardware, and is never a GPU run.

mod compiler;
mod grid;
mod memory;

use layerdiff_core::{BackendError, Description};
use layerdiff_cuda::{Arguments, Cuda, Driver};

pub use compiler::Function;
pub use memory::Memory;

/// The CUDA backend on the CPU. It needs a C++ compiler: `c++`, or the one that `CXX` names.
pub fn open() -> Result<Cuda<Host>, BackendError> {
    compiler::check().map(|()| Cuda::new(Host(())))
}

/// The [`Driver`] that stands in for a GPU.
pub struct Host(());

// SAFETY: an address is that of a live, aligned allocation of cells, which kernels may write.
unsafe impl Driver for Host {
    type Memory = Memory;
    type Function = Function;
    const IS_GPU: bool = false;

    fn describe(&self) -> Description {
        Description { name: "cuda-on-host".into(), device: "CUDA kernels run on the CPU, not a GPU".into() }
    }

    fn allocate(&mut self, bytes: usize) -> Result<Memory, BackendError> {
        Ok(Memory::new(bytes))
    }

    fn copy_in(&mut self, bytes: &[u8]) -> Result<Memory, BackendError> {
        let memory = Memory::new(bytes.len());
        memory.write(bytes);
        Ok(memory)
    }

    fn copy_out(&mut self, memory: &Memory, out: &mut [u8]) -> Result<(), BackendError> {
        memory.read(out)
    }

    fn address(&self, memory: &Memory) -> u64 {
        memory.address()
    }

    fn compile(&mut self, source: &str) -> Result<Function, BackendError> {
        compiler::compile(source)
    }

    unsafe fn launch(
        &mut self,
        function: &Function,
        grid: [u32; 3],
        threads: u32,
        arguments: &Arguments,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { grid::run(function.0, grid, threads, arguments) }
    }
}
