//! Backends of different types behind one type, so that a list can hold them.

use std::any::Any;

use layerdiff_core::{Allow, Backend, BackendError, Call, Description, Fused, Op, Precision, View, ViewMut};

type Boxed = Box<dyn Any>;

/// Any [`Backend`], with its types hidden.
pub struct AnyBackend(Box<dyn Backend<Buffer = Boxed, Kernel = Boxed>>);

impl AnyBackend {
    /// Hides the types of `backend`.
    pub fn new(backend: impl Backend + 'static) -> Self {
        Self(Box::new(Erased(backend)))
    }
}

impl Backend for AnyBackend {
    type Buffer = Boxed;
    type Kernel = Boxed;

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn is_gpu(&self) -> Option<bool> {
        self.0.is_gpu()
    }

    fn is_baseline(&self) -> bool {
        self.0.is_baseline()
    }

    fn takes_segments(&self) -> bool {
        self.0.takes_segments()
    }

    fn roundings(&self) -> Allow {
        self.0.roundings()
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Boxed, BackendError> {
        self.0.prepare(op, precision)
    }

    fn prepare_fused(&mut self, fused: &Fused, precision: Precision) -> Result<Boxed, BackendError> {
        self.0.prepare_fused(fused, precision)
    }

    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Boxed, BackendError> {
        self.0.upload(values, precision)
    }

    fn allocate(&mut self, length: usize, precision: Precision) -> Result<Boxed, BackendError> {
        self.0.allocate(length, precision)
    }

    fn run(&mut self, kernel: &Boxed, call: Call<'_, Boxed>) -> Result<(), BackendError> {
        self.0.run(kernel, call)
    }

    fn download(&mut self, buffer: &Boxed) -> Result<Vec<f32>, BackendError> {
        self.0.download(buffer)
    }
}

/// Boxes the buffers and kernels of a backend, so that all backends have the same associated types.
struct Erased<B>(B);

impl<B: Backend + 'static> Backend for Erased<B> {
    type Buffer = Boxed;
    type Kernel = Boxed;

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn is_gpu(&self) -> Option<bool> {
        self.0.is_gpu()
    }

    fn is_baseline(&self) -> bool {
        self.0.is_baseline()
    }

    fn takes_segments(&self) -> bool {
        self.0.takes_segments()
    }

    fn roundings(&self) -> Allow {
        self.0.roundings()
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Boxed, BackendError> {
        Ok(Box::new(self.0.prepare(op, precision)?))
    }

    fn prepare_fused(&mut self, fused: &Fused, precision: Precision) -> Result<Boxed, BackendError> {
        Ok(Box::new(self.0.prepare_fused(fused, precision)?))
    }

    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Boxed, BackendError> {
        Ok(Box::new(self.0.upload(values, precision)?))
    }

    fn allocate(&mut self, length: usize, precision: Precision) -> Result<Boxed, BackendError> {
        Ok(Box::new(self.0.allocate(length, precision)?))
    }

    fn run(&mut self, kernel: &Boxed, call: Call<'_, Boxed>) -> Result<(), BackendError> {
        let inputs =
            call.inputs.iter().map(|view| Ok(View { buffer: own(view.buffer)?, layout: view.layout }));
        let call = Call {
            tokens: call.tokens,
            start: call.start,
            segments: call.segments,
            inputs: inputs.collect::<Result<_, BackendError>>()?,
            state: call.state.into_iter().map(own_mut).collect::<Result<_, _>>()?,
            output: ViewMut { buffer: own_mut(call.output.buffer)?, layout: call.output.layout },
        };
        self.0.run(own(kernel)?, call)
    }

    fn download(&mut self, buffer: &Boxed) -> Result<Vec<f32>, BackendError> {
        self.0.download(own(buffer)?)
    }
}

fn own<T: 'static>(boxed: &Boxed) -> Result<&T, BackendError> {
    boxed.downcast_ref().ok_or_else(foreign)
}

fn own_mut<T: 'static>(boxed: &mut Boxed) -> Result<&mut T, BackendError> {
    boxed.downcast_mut().ok_or_else(foreign)
}

fn foreign() -> BackendError {
    BackendError::InvalidCall("a buffer or kernel comes from another backend".to_owned())
}
