//! The backend, which is the same on every [`Driver`].

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use layerdiff_core::{Backend, BackendError, Call, Description, Op, Precision, Segment};

use crate::driver::Driver;
use crate::launcher::{F32Buffer, Launch, Launcher};
use crate::limits::BINDING_LIMIT;
use crate::lowering::{Lowering, StepTensors};
use crate::ops::lower;
use crate::queue::Queue;
use crate::reuse::Kept;
use crate::routine::Routine;

/// An open device, which compiles each kernel when it is first used.
pub struct GpuBackend<D: Driver> {
    /// It is dropped before the compiled kernels, so that it can wait for the launches that need them.
    driver: D,
    description: Description,
    is_gpu: bool,
    compiled: HashMap<Routine, D::Function>,
    kept: Kept<D::Memory>,
    /// At most WebGPU's limit. CUDA has no bindings, but this also keeps every index of a launch within 32 bits.
    binding_limit: usize,
}

/// An op with its weights on the device.
pub struct Plan<M> {
    op: Op,
    precision: Precision,
    lowering: Lowering<M>,
    constants: Option<F32Buffer<M>>,
}

impl<D: Driver> GpuBackend<D> {
    /// `is_gpu` is false for a driver that runs its kernels on the CPU.
    pub fn new(driver: D, description: Description, is_gpu: bool) -> Self {
        let (compiled, kept) = (HashMap::new(), Kept::new());
        Self { driver, description, is_gpu, compiled, kept, binding_limit: BINDING_LIMIT }
    }

    /// The driver that it runs on.
    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// Shows a launch at most `bytes` of any buffer, to test large-tensor paths on small ones.
    pub fn with_binding_limit(self, bytes: usize) -> Self {
        Self { binding_limit: bytes.min(BINDING_LIMIT), ..self }
    }
}

impl<D: Driver> Backend for GpuBackend<D> {
    type Buffer = F32Buffer<D::Memory>;
    type Kernel = Plan<D::Memory>;

    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn is_gpu(&self) -> Option<bool> {
        Some(self.is_gpu)
    }

    fn takes_segments(&self) -> bool {
        true
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        let lowering = lower(op);
        if !lowering.is_supported {
            return Err(BackendError::Unsupported);
        }
        // Of several matrices, a step may need only some.
        if let [matrix] = &lowering.matrices[..] {
            matrix.parts(self)?;
        }
        let constants = lowering.constants.as_ref().map(|row| F32Buffer::upload(self, row)).transpose()?;
        Ok(Plan { op: op.clone(), precision, lowering, constants })
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Self::Buffer, BackendError> {
        F32Buffer::upload(self, values)
    }

    fn allocate(&mut self, length: usize, _: Precision) -> Result<Self::Buffer, BackendError> {
        Ok(F32Buffer { memory: self.driver.fill(length, f32::NAN)?, length })
    }

    fn run(&mut self, plan: &Self::Kernel, mut call: Call<'_, Self::Buffer>) -> Result<(), BackendError> {
        call.validate(&plan.op, |buffer| buffer.length)?;
        let Lowering { matrices, stack, launches, .. } = &plan.lowering;
        let segments = call.segments;
        let whole = || vec![Segment { rows: 0..call.tokens.len(), ..Segment::default() }];
        for segment in if plan.op.reads_position() { call.all_segments() } else { whole() } {
            let call = call.part(&plan.op, &segment);
            let step = StepTensors {
                call: &call,
                segment: &segment,
                segments,
                precision: plan.precision,
                y: call.output.buffer.view(call.output.layout),
                inputs: call.inputs.iter().map(|view| view.buffer.view(view.layout)).collect(),
                matrices,
                stack,
                constants: plan.constants.as_ref().map(|row| row.repeated(call.tokens.len())),
            };
            launches(&mut Queue { device: self }, &step)?;
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        self.read(buffer)
    }
}

impl<D: Driver> Launcher for GpuBackend<D> {
    type Memory = D::Memory;

    fn binding_limit(&self) -> usize {
        self.binding_limit
    }

    fn has_tensor_cores(&self) -> bool {
        self.driver.has_tensor_cores()
    }

    fn store(&mut self, bytes: &[u8]) -> Result<D::Memory, BackendError> {
        self.driver.store(bytes)
    }

    fn reserve(&mut self, bytes: usize) -> Result<Arc<D::Memory>, BackendError> {
        self.kept.scratch(bytes, |bytes| self.driver.reserve(bytes))
    }

    fn table(&mut self, key: &[u64], make: &dyn Fn() -> Vec<f32>) -> Result<Arc<D::Memory>, BackendError> {
        self.kept.table(key, || {
            let values = make();
            Ok((self.driver.store(bytemuck::cast_slice(&values))?, size_of_val(&values[..])))
        })
    }

    fn read(&mut self, buffer: &F32Buffer<D::Memory>) -> Result<Vec<f32>, BackendError> {
        let mut values = vec![0.0; buffer.length];
        self.driver.fetch(&buffer.memory, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    fn launch(&mut self, routine: Routine, launch: Launch<D::Memory>) -> Result<(), BackendError> {
        let kernel = match self.compiled.entry(routine) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.driver.compile(routine)?),
        };
        // SAFETY: `run` has checked every tensor against its buffer, and kernels stay inside their bindings.
        unsafe { self.driver.launch(kernel, launch) }
    }
}
