//! The backend, which is the same on a GPU and on any other [`Driver`].

use std::collections::hash_map::{Entry, HashMap};

use layerdiff_core::launch::{BINDING_LIMIT, Launch, Launcher, Plan, Routine, THREADS, Values};
use layerdiff_core::{Backend, BackendError, Call, Description, Op, Precision};

use crate::sources::source;
use crate::{Arguments, Driver, Gpu};

/// An open CUDA device.
pub struct Cuda<D: Driver = Gpu>(Stream<D>);

/// Private, as a launch is sound only when a [`Plan`] made it.
struct Stream<D: Driver> {
    driver: D,
    compiled: HashMap<Routine, D::Function>,
    binding_limit: usize,
}

impl<D: Driver> Cuda<D> {
    /// A backend that compiles each kernel when it is first used.
    pub fn new(driver: D) -> Self {
        // CUDA has no bindings, but WebGPU's limit also keeps every index of a launch within 32 bits.
        Self(Stream { driver, compiled: HashMap::new(), binding_limit: BINDING_LIMIT })
    }

    /// Shows a launch at most `bytes` of any buffer, to test large-tensor paths on small ones.
    pub fn with_binding_limit(self, bytes: usize) -> Self {
        Self(Stream { binding_limit: bytes.min(BINDING_LIMIT), ..self.0 })
    }
}

impl<D: Driver> Backend for Cuda<D> {
    type Buffer = Values<D::Memory>;
    type Kernel = Plan<D::Memory>;

    fn describe(&self) -> Description {
        self.0.driver.describe()
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        Plan::new(&mut self.0, op, precision)
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Self::Buffer, BackendError> {
        Values::upload(&mut self.0, values)
    }

    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Self::Buffer>) -> Result<(), BackendError> {
        kernel.run(&mut self.0, call)
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        let (memory, length) = buffer.parts();
        self.0.fetch(memory, length)
    }
}

impl<D: Driver> Launcher for Stream<D> {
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
        let function = match self.compiled.entry(launch.routine) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.driver.compile(&source(launch.routine))?),
        };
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
