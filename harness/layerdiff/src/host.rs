//! A backend made of one function, for kernels that work on host memory.

use layerdiff_core::{Backend, BackendError, Call, Description, Op, Precision, ViewMut};

/// Makes a [`Backend`] of a function that computes in f32. Its results are rounded to each precision.
///
/// ```
/// use layerdiff::{HostBackend, Suite};
///
/// let backend = HostBackend::new("mine", &["add"], |_, call| {
///     let ([a, b], y) = ([&call.inputs[0], &call.inputs[1]], call.output);
///     for token in 0..call.tokens.len() {
///         let terms = a.buffer[a.layout.row(token)].iter().zip(&b.buffer[b.layout.row(token)]);
///         y.buffer[y.layout.row(token)].iter_mut().zip(terms).for_each(|(y, (a, b))| *y = a + b);
///     }
///     Ok(())
/// });
/// Suite::default().run(backend)?.assert_passed();
/// # Ok::<(), layerdiff::Error>(())
/// ```
#[derive(Clone)]
pub struct HostBackend<F> {
    name: String,
    ops: Vec<&'static str>,
    kernel: F,
}

impl<F: FnMut(&Op, Call<'_, Vec<f32>>) -> Result<(), BackendError>> HostBackend<F> {
    /// `kernel` gets each step of the ops whose [names](Op::name) are in `ops`. Others are unsupported.
    ///
    /// A name that no op has is an error as soon as the backend is used.
    pub fn new(name: &str, ops: &[&'static str], kernel: F) -> Self {
        Self { name: name.to_owned(), ops: ops.to_vec(), kernel }
    }
}

impl<F: FnMut(&Op, Call<'_, Vec<f32>>) -> Result<(), BackendError>> Backend for HostBackend<F> {
    type Buffer = Vec<f32>;
    type Kernel = (Op, Precision);

    fn describe(&self) -> Description {
        Description { name: self.name.clone(), device: format!("host, {}", std::env::consts::ARCH) }
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        if let Some(unknown) = self.ops.iter().find(|&&name| Op::names().all(|known| known != name)) {
            let known = Vec::from_iter(Op::names()).join(", ");
            return Err(BackendError::InvalidCall(format!("there is no op {unknown:?}; use {known}")));
        }
        let kernel = self.ops.contains(&op.name()).then(|| (op.clone(), op.output_precision(precision)));
        kernel.ok_or(BackendError::Unsupported)
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(&mut self, (op, precision): &Self::Kernel, call: Call<'_, Vec<f32>>) -> Result<(), BackendError> {
        call.validate(op, Vec::len)?;
        let (buffer, layout) = (call.output.buffer, call.output.layout);
        (self.kernel)(op, Call { output: ViewMut { buffer, layout }, ..call })?;
        for index in (0..layout.rows).flat_map(|row| layout.row(row)) {
            buffer[index] = precision.round(buffer[index]);
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.clone())
    }
}
