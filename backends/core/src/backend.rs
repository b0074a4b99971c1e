//! The trait that a device implements. It knows ops and buffers, and nothing of models.

use std::fmt;

use serde::Serialize;

use crate::{Allow, Fused, Op, PAGE, Precision, Segment};

/// A device that runs ops.
///
/// A backend may implement a single op and answer [`BackendError::Unsupported`] for the others: the
/// reference then fills in, and the report says so.
pub trait Backend {
    /// Activations or state in the device's memory.
    type Buffer;
    /// An op that is ready to run: compiled, with its weights on the device.
    type Kernel;

    /// Names the backend and its device.
    fn describe(&self) -> Description;

    /// Whether its kernels run on a real GPU, and not on the CPU in place of one. A pass says which, if this does.
    fn is_gpu(&self) -> Option<bool> {
        None
    }

    /// Whether this is layerdiff's own cpu backend, unchanged. Drift is measured from its run in f32, which a check then
    /// need not repeat. Any other backend keeps the default, also one that wraps the cpu backend.
    #[doc(hidden)]
    fn is_baseline(&self) -> bool {
        false
    }

    /// Whether [`Backend::run`] takes several sequences at once and a paged cache, as [`Call::segments`] gives them.
    ///
    /// By default it does not. It then gets a call and a cache of its own for each sequence.
    fn takes_segments(&self) -> bool {
        false
    }

    /// The roundings that its kernels do on purpose, which count as if the user had declared them. By default none.
    fn roundings(&self) -> Allow {
        Allow::default()
    }

    /// Readies `op` for activations of `precision`, to which its results must be rounded: see
    /// [`Op::output_precision`].
    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError>;

    /// Readies one kernel for a run of ops, which [`Backend::run`] then runs like any other.
    ///
    /// The default declines, and the ops run one by one.
    fn prepare_fused(&mut self, _: &Fused, _: Precision) -> Result<Self::Kernel, BackendError> {
        Err(BackendError::Unsupported)
    }

    /// Copies values to the device. `precision` holds each of them exactly.
    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Self::Buffer, BackendError>;

    /// A buffer of `length` NaNs, so that reading or leaving what nothing wrote shows.
    ///
    /// The default uploads them.
    fn allocate(&mut self, length: usize, precision: Precision) -> Result<Self::Buffer, BackendError> {
        self.upload(&vec![f32::NAN; length], precision)
    }

    /// Runs one step of an op. The work may still be queued when this returns.
    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Self::Buffer>) -> Result<(), BackendError>;

    /// Waits for the work that writes `buffer`, and copies all of it back.
    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError>;
}

impl<B: Backend + ?Sized> Backend for &mut B {
    type Buffer = B::Buffer;
    type Kernel = B::Kernel;

    fn describe(&self) -> Description {
        B::describe(self)
    }

    fn is_gpu(&self) -> Option<bool> {
        B::is_gpu(self)
    }

    fn is_baseline(&self) -> bool {
        B::is_baseline(self)
    }

    fn takes_segments(&self) -> bool {
        B::takes_segments(self)
    }

    fn roundings(&self) -> Allow {
        B::roundings(self)
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        B::prepare(self, op, precision)
    }

    fn prepare_fused(&mut self, fused: &Fused, precision: Precision) -> Result<Self::Kernel, BackendError> {
        B::prepare_fused(self, fused, precision)
    }

    fn upload(&mut self, values: &[f32], precision: Precision) -> Result<Self::Buffer, BackendError> {
        B::upload(self, values, precision)
    }

    fn allocate(&mut self, length: usize, precision: Precision) -> Result<Self::Buffer, BackendError> {
        B::allocate(self, length, precision)
    }

    fn run(&mut self, kernel: &Self::Kernel, call: Call<'_, Self::Buffer>) -> Result<(), BackendError> {
        B::run(self, kernel, call)
    }

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, BackendError> {
        B::download(self, buffer)
    }
}

/// What a report calls a backend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Description {
    /// A short name, such as `wgpu`.
    pub name: String,
    /// The hardware, such as `Apple M3, Metal`.
    pub device: String,
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.device)
    }
}

/// Why a backend did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// The backend has no kernel for this op, format or precision.
    #[error("no kernel for this op")]
    Unsupported,
    /// There is no device or driver. The text says which, and what to install.
    #[error("{0}")]
    Unavailable(String),
    /// The device stopped answering or dropped submitted work.
    #[error("the device was lost ({0}); check its driver, then run again")]
    DeviceLost(String),
    /// A buffer does not fit the device.
    #[error("out of device memory ({0}); use fewer tokens or a smaller model")]
    OutOfMemory(String),
    /// A kernel did not compile or launch.
    #[error("a kernel failed: {0}")]
    Kernel(String),
    /// A kernel was launched and did what no right kernel does, such as crashing. Unlike the other errors, this is a
    /// verdict on the kernel, and the backend can go on.
    #[error("{text}: {detail}")]
    Faulted {
        /// The id of the cause in a report, such as `crash`.
        id: &'static str,
        /// That cause in words, such as "the kernel crashes".
        text: &'static str,
        /// What was seen, and where.
        detail: String,
    },
    /// The call does not fit the op or its buffers.
    #[error("invalid call: {0}")]
    InvalidCall(String),
}

/// Where a `[rows, columns]` tensor lies in a buffer, counted in values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The index of the first value.
    pub offset: usize,
    /// One for each token.
    pub rows: usize,
    /// Values in a row.
    pub columns: usize,
    /// The distance between rows, at least `columns`.
    pub stride: usize,
}

impl Layout {
    /// Some rows of a tensor that fills its buffer without gaps.
    pub fn of_rows(rows: std::ops::Range<usize>, columns: usize) -> Self {
        Self { offset: rows.start * columns, rows: rows.len(), columns, stride: columns }
    }

    /// The indices of one row's values.
    pub fn row(&self, row: usize) -> std::ops::Range<usize> {
        let first = self.offset + row * self.stride;
        first..first + self.columns
    }

    /// One past the index of the last value.
    pub fn end(&self) -> usize {
        let last_row = self.rows.saturating_sub(1).saturating_mul(self.stride);
        self.offset.saturating_add(last_row).saturating_add(self.columns)
    }
}

/// A tensor to read.
pub struct View<'a, B> {
    /// Holds the tensor.
    pub buffer: &'a B,
    /// Where in the buffer.
    pub layout: Layout,
}

/// A tensor to write. The rest of its buffer must stay as it is.
pub struct ViewMut<'a, B> {
    /// Holds the tensor.
    pub buffer: &'a mut B,
    /// Where in the buffer.
    pub layout: Layout,
}

/// The operands of one step of one op.
pub struct Call<'a, B> {
    /// The step's tokens, one for each row of every view.
    pub tokens: &'a [u32],
    /// The first token's position. The others follow it, unless there are `segments`.
    pub start: usize,
    /// The step's sequences, which cover its rows in order. Only a backend that [takes them](Backend::takes_segments) gets
    /// any, and only where a step has several or its cache is paged.
    pub segments: &'a [Segment],
    /// In the order that [`Op`] gives.
    pub inputs: Vec<View<'a, B>>,
    /// Buffers that last from step to step, as [`Op::state_lengths`] lists them. A recurrent op has one for each
    /// sequence.
    pub state: Vec<&'a mut B>,
    /// Takes the result.
    pub output: ViewMut<'a, B>,
}

impl<B> Call<'_, B> {
    /// Checks that running `op` stays inside every buffer. `length` counts the values in one.
    pub fn validate(&self, op: &Op, length: impl Fn(&B) -> usize) -> Result<(), BackendError> {
        let refuse = |problem: String| Err(BackendError::InvalidCall(format!("{}: {problem}", op.name())));
        let widths: Vec<usize> = self.inputs.iter().map(|view| view.layout.columns).collect();
        if op.output_width(&widths) != Some(self.output.layout.columns) {
            return refuse(format!("widths {widths:?} do not give {}", self.output.layout.columns));
        }
        let tokens = self.tokens.len();
        let segments = self.all_segments();
        let ends = segments.iter().map(|segment| segment.rows.end);
        if !segments.iter().map(|segment| segment.rows.start).chain([tokens]).eq([0].into_iter().chain(ends))
        {
            return refuse(format!("its segments do not cover its {tokens} tokens in order"));
        }
        let inputs = self.inputs.iter().map(|view| (view.layout, length(view.buffer)));
        for (layout, length) in inputs.chain([(self.output.layout, length(self.output.buffer))]) {
            if layout.rows != tokens || layout.stride < layout.columns || layout.end() > length {
                return refuse(format!("{layout:?} does not fit {tokens} tokens in {length} values"));
            }
        }
        let held: Vec<usize> = self.state.iter().map(|buffer| length(buffer)).collect();
        for segment @ Segment { rows, start, pages, copied, state } in &segments {
            let end = start.saturating_add(rows.len());
            if rows.is_empty() || u32::try_from(end.max(segment.cache_length())).is_err() {
                return refuse(format!("a step cannot have {} tokens from position {start}", rows.len()));
            }
            if pages.len() < end.div_ceil(PAGE) && (!pages.is_empty() || copied.is_some()) {
                return refuse(format!("{} pages do not hold {end} positions", pages.len()));
            }
            let needed = op.state_lengths(segment.cache_length());
            let own = if op.is_recurrent() {
                held.get(*state..).and_then(|it| it.get(..1))
            } else {
                Some(&held[..])
            };
            if own.is_none_or(|own| own.len() != needed.len() || own.iter().zip(&needed).any(|(a, b)| a < b))
            {
                return refuse(format!("its state has lengths {held:?}, but needs {needed:?}"));
            }
            if let Some(limit) = op.positions().filter(|&limit| end > limit) {
                return refuse(format!("position {} is past its {limit} positions", limit.max(*start)));
            }
        }
        if let Op::Embed(table) = op
            && let Some(token) = self.tokens.iter().find(|&&token| token as usize >= table.rows())
        {
            return refuse(format!("token {token} is past the {} rows of {}", table.rows(), table.name()));
        }
        Ok(())
    }
}
