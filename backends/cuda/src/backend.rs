//! The backend, which is the same on a GPU and on any other [`Driver`].

use std::collections::hash_map::{Entry, HashMap};

use layerdiff_core::{Backend, BackendError, Call, Description, Op, Precision};
use layerdiff_gpu::{BINDING_LIMIT, KernelFile, Launch, Launcher, Plan, THREADS, Values, Variant};

use crate::sources::{check_signature, source};
use crate::{Arguments, Driver, Gpu};

/// An open CUDA device.
pub struct Cuda<D: Driver = Gpu>(Stream<D>);

/// Private, as a launch is sound only when a [`Plan`] made it.
struct Stream<D: Driver> {
    driver: D,
    compiled: HashMap<Variant, D::Function>,
    replacements: Vec<KernelFile>,
    /// The name of the op that is being launched.
    op: &'static str,
    binding_limit: usize,
}

impl<D: Driver> Cuda<D> {
    /// A backend that compiles each kernel when it is first used.
    pub fn new(driver: D) -> Self {
        // CUDA has no bindings, but WebGPU's limit also keeps every index of a launch within 32 bits.
        Self(Stream {
            driver,
            compiled: HashMap::new(),
            replacements: Vec::new(),
            op: "",
            binding_limit: BINDING_LIMIT,
        })
    }

    /// Shows a launch at most `bytes` of any buffer, to test large-tensor paths on small ones.
    pub fn with_binding_limit(self, bytes: usize) -> Self {
        Self(Stream { binding_limit: bytes.min(BINDING_LIMIT), ..self.0 })
    }

    /// Runs these files in place of ours. One that does not compile gives an error with its path and line.
    ///
    /// # Safety
    ///
    /// The kernels must stay inside the buffers that they are given. On a GPU, one that does not spoils only
    /// that device's results. On a [`Driver`] that runs kernels in this process, it can do anything.
    pub unsafe fn with_kernels(self, replacements: &[KernelFile]) -> Result<Self, BackendError> {
        let mut stream = Stream { compiled: HashMap::new(), replacements: replacements.to_vec(), ..self.0 };
        for variant in replacements.iter().filter_map(|file| file.variants().first().copied()) {
            check_signature(variant, replacements)?;
            stream.compile(variant)?;
        }
        Ok(Self(stream))
    }
}

impl<D: Driver> Stream<D> {
    fn compile(&mut self, variant: Variant) -> Result<(), BackendError> {
        if let Entry::Vacant(new) = self.compiled.entry(variant) {
            new.insert(self.driver.compile(&source(variant, &self.replacements))?);
        }
        Ok(())
    }
}

impl<D: Driver> Backend for Cuda<D> {
    type Buffer = Values<D::Memory>;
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
        Values::upload(&mut self.0, values)
    }

    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Self::Buffer>) -> Result<(), BackendError> {
        self.0.op = kernel.op().name();
        kernel.run(&mut self.0, call)
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        buffer.download(&mut self.0)
    }
}

// SAFETY: `Driver` promises the size of each allocation, and the limit is never raised.
unsafe impl<D: Driver> Launcher for Stream<D> {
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
        let variant = Variant::new(launch.routine, self.op, &self.replacements);
        self.compile(variant)?;
        let function = &self.compiled[&variant];
        let mut arguments = Arguments { parameters: launch.parameters, planes: [0; 3], operands: [0; 3] };
        for (address, plane) in arguments.planes.iter_mut().zip(launch.planes) {
            *address = self.driver.address(plane);
        }
        for (address, span) in arguments.operands.iter_mut().zip(&launch.operands) {
            *address = self.driver.address(span.memory) + 4 * span.words.start as u64;
        }
        // SAFETY: the plan has checked every span against its buffer, and kernels stay inside their spans.
        unsafe { self.driver.launch(function, launch.grid, THREADS as u32, &arguments) }
    }
}
