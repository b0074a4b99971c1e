//! The backend, which is the same on a GPU and on any other [`Driver`].

use std::collections::hash_map::{Entry, HashMap};

use layerdiff_core::{Backend, BackendError, Call, Description, Op, Precision};
use layerdiff_gpu::{BINDING_LIMIT, F32Buffer, KernelFile, Launch, Launcher, Plan, THREADS, Variant};

use crate::driver::{Arguments, Driver};
use crate::gpu::Gpu;
use crate::sources::{check_signature, source};

/// An open CUDA device.
pub struct Cuda<D: Driver = Gpu>(CudaLauncher<D>);

/// Private, as a launch is sound only when a [`Plan`] made it.
struct CudaLauncher<D: Driver> {
    driver: D,
    compiled: HashMap<Variant, D::Function>,
    replacements: Vec<KernelFile>,
    binding_limit: usize,
}

impl<D: Driver> Cuda<D> {
    /// A backend that compiles each kernel when it is first used.
    pub fn new(driver: D) -> Self {
        // CUDA has no bindings, but WebGPU's limit also keeps every index of a launch within 32 bits.
        Self(CudaLauncher {
            driver,
            compiled: HashMap::new(),
            replacements: Vec::new(),
            binding_limit: BINDING_LIMIT,
        })
    }

    /// Shows a launch at most `bytes` of any buffer, to test large-tensor paths on small ones.
    pub fn with_binding_limit(self, bytes: usize) -> Self {
        Self(CudaLauncher { binding_limit: bytes.min(BINDING_LIMIT), ..self.0 })
    }

    /// Runs these files in place of ours. One that does not compile gives an error with its path and line.
    ///
    /// # Safety
    ///
    /// The kernels must stay inside the buffers that they are given. On a GPU, one that does not spoils only
    /// that device's results. On a [`Driver`] that runs kernels in this process, it can do anything.
    pub unsafe fn with_kernels(self, replacements: &[KernelFile]) -> Result<Self, BackendError> {
        let mut launcher =
            CudaLauncher { compiled: HashMap::new(), replacements: replacements.to_vec(), ..self.0 };
        for variant in replacements.iter().filter_map(|file| file.variants().first().copied()) {
            check_signature(variant, replacements)?;
            launcher.compile(variant)?;
        }
        Ok(Self(launcher))
    }
}

impl<D: Driver> CudaLauncher<D> {
    fn compile(&mut self, variant: Variant) -> Result<(), BackendError> {
        if let Entry::Vacant(new) = self.compiled.entry(variant) {
            new.insert(self.driver.compile(&source(variant, &self.replacements))?);
        }
        Ok(())
    }
}

impl<D: Driver> Backend for Cuda<D> {
    type Buffer = F32Buffer<D::Memory>;
    type Kernel = Plan<D::Memory>;

    fn describe(&self) -> Description {
        self.0.driver.describe()
    }

    fn is_gpu(&self) -> Option<bool> {
        Some(D::IS_GPU)
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        Plan::new(&mut self.0, op, precision)
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Self::Buffer, BackendError> {
        F32Buffer::upload(&mut self.0, values)
    }

    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Self::Buffer>) -> Result<(), BackendError> {
        kernel.run(&mut self.0, call)
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        buffer.download(&mut self.0)
    }
}

// SAFETY: `Driver` promises the size of each allocation, and the limit is never raised.
unsafe impl<D: Driver> Launcher for CudaLauncher<D> {
    type Memory = D::Memory;

    fn binding_limit(&self) -> usize {
        self.binding_limit
    }

    fn store(&mut self, bytes: &[u8]) -> Result<D::Memory, BackendError> {
        self.driver.copy_in(bytes)
    }

    fn reserve(&mut self, bytes: usize) -> Result<D::Memory, BackendError> {
        self.driver.allocate(bytes)
    }

    fn fetch(&mut self, memory: &D::Memory, length: usize) -> Result<Vec<f32>, BackendError> {
        let mut values = vec![0.0; length];
        self.driver.copy_out(memory, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn launch(&mut self, launch: Launch<'_, D::Memory>) -> Result<(), BackendError> {
        let variant = launch.variant.given(&self.replacements);
        self.compile(variant)?;
        let function = &self.compiled[&variant];
        let mut arguments = Arguments { parameters: launch.parameters, planes: [0; 3], operands: [0; 3] };
        for (address, plane) in arguments.planes.iter_mut().zip(launch.planes) {
            *address = self.driver.address(plane);
        }
        for (address, binding) in arguments.operands.iter_mut().zip(&launch.operands) {
            *address = self.driver.address(binding.memory) + 4 * binding.words.start as u64;
        }
        // SAFETY: the plan has checked every binding against its buffer, and kernels stay inside their bindings.
        unsafe { self.driver.launch(function, launch.grid, THREADS as u32, &arguments) }
    }
}
