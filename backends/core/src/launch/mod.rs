//! How the GPU backends cut an op into kernel launches.
//!
//! WGSL and CUDA have the same [`Routine`]s, with the same operands and the same grids, so the host's
//! side is written once. No cut changes the order of a sum: a token's bits do not depend on its step.

mod attention;
mod experts;
mod plan;
mod planes;
mod recurrent;
mod sources;

use std::ops::Range;

pub use plan::Plan;
pub use planes::Decoder;
use planes::{Block, store_blocks};
pub use sources::{KernelFile, Variant};

use crate::{BackendError, Layout, Precision};

/// Threads in a group.
pub const THREADS: usize = 64;
/// Words in the parameter block of a launch.
pub const PARAMETER_WORDS: usize = 20;
/// The most bytes of one buffer that a launch may see under WebGPU's default limits.
pub const BINDING_LIMIT: usize = 128 << 20;

/// Words in WebGPU's coarsest alignment of a binding.
const ALIGNMENT: usize = 64;
const MOST_GROUPS: usize = 65_535;
/// Multiplications that keep a launch far from a watchdog's patience on a slow GPU.
const MOST_WORK: usize = 1 << 30;
/// llvmpipe silently ends a thread's loops after 65,535 turns in all. This bounds a loop of one thread.
const MOST_TURNS: usize = 1 << 14;
/// The longest sum that a whole group shares.
const LONGEST_SUM: usize = MOST_TURNS * THREADS;
/// Values that a decoder gives at once.
const CHUNK: usize = 8;
/// The tokens and the weight rows of one group of a matmul.
const TILE: (usize, usize) = (8, 32);

/// One compiled kernel. It writes `y` and reads `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    /// `a` holds token ids. Tokens outside the block of weights are left alone.
    Embed(Decoder),
    /// `a` is the input and `b` the bias.
    Matmul(Decoder),
    /// `a` is the input and `b` the weight.
    RmsNorm,
    /// `a` is the input, and a row of `b` holds a token's cosines, then its sines.
    Rope,
    /// Scores of the queries `a` against a run of keys `b`.
    Scores,
    /// Turns the scores in `y` into probabilities.
    Softmax,
    /// Adds a run of values `b`, weighted by the probabilities `a`, to `y`.
    Mix,
    /// A function of `a`, or of `a` and `b`.
    Elementwise,
    /// The best experts by the logits `a`.
    TopK,
    /// The weights of the experts `b` by the logits `a`.
    RouterWeights,
    /// Updates the delta rule's state `y` for one token, whose `qkv` is `a` and whose gates are `b`.
    DeltaWrite,
    /// The result for one token, whose `qkv` is `a`, from the delta rule's state `b`.
    DeltaRead,
}

impl Routine {
    /// Every routine with every decoder.
    pub fn all() -> impl Iterator<Item = Self> {
        let decoding = Decoder::all().flat_map(|each| [Self::Embed(each), Self::Matmul(each)]);
        decoding
            .chain([Self::RmsNorm, Self::Rope, Self::Scores, Self::Softmax, Self::Mix, Self::Elementwise])
            .chain([Self::TopK, Self::RouterWeights, Self::DeltaWrite, Self::DeltaRead])
    }

    fn grid(self, p: &Parameters, tokens: usize, columns: usize) -> [usize; 3] {
        match self {
            Self::Embed(_) => [columns.div_ceil(CHUNK * THREADS), tokens, 1],
            Self::Matmul(_) => [columns.div_ceil(TILE.1), tokens.div_ceil(TILE.0), 1],
            Self::RmsNorm => [columns / p.depth, tokens, 1],
            Self::Scores => [p.count.div_ceil(THREADS), tokens, p.heads],
            Self::Softmax => [p.heads, tokens, 1],
            Self::TopK => [p.count.div_ceil(THREADS), tokens, 1],
            Self::DeltaWrite => [(p.heads * p.count).div_ceil(THREADS), 1, 1],
            Self::Rope | Self::Mix | Self::Elementwise | Self::RouterWeights | Self::DeltaRead => {
                [columns.div_ceil(THREADS), tokens, 1]
            }
        }
    }
}

/// The part of a buffer that a launch may touch.
pub struct Span<'a, M> {
    /// The buffer.
    pub memory: &'a M,
    /// In 32-bit words. The start is a multiple of 256 bytes.
    pub words: Range<usize>,
}

/// One dispatch of groups of [`THREADS`] threads.
pub struct Launch<'a, M> {
    /// The kernel.
    pub routine: Routine,
    /// The kernels' `Parameters` struct.
    pub parameters: [u32; PARAMETER_WORDS],
    /// Groups in each dimension.
    pub grid: [u32; 3],
    /// `y`, then `a` and `b` where the routine has them.
    pub operands: Vec<Span<'a, M>>,
    /// The planes that the routine's decoder reads, at most three.
    pub planes: &'a [M],
}

/// A device that runs launches in the order in which it gets them.
pub trait Launcher {
    /// A buffer on the device.
    type Memory;

    /// The most bytes of one buffer that a launch may see.
    fn binding_limit(&self) -> usize;
    /// A buffer that holds `bytes`.
    fn store(&mut self, bytes: &[u8]) -> Result<Self::Memory, BackendError>;
    /// A buffer of `bytes` bytes with any content.
    fn reserve(&mut self, bytes: usize) -> Result<Self::Memory, BackendError>;
    /// Waits for the launches that write `memory`, and gives all of its `length` values.
    fn fetch(&mut self, memory: &Self::Memory, length: usize) -> Result<Vec<f32>, BackendError>;
    /// Queues a launch. Its buffers may be dropped as soon as this returns.
    fn launch(&mut self, launch: Launch<'_, Self::Memory>) -> Result<(), BackendError>;
}

/// Activations or state, as f32 values.
pub struct Values<M> {
    memory: M,
    length: usize,
}

impl<M> Values<M> {
    /// Copies `values` to the device.
    pub fn upload(device: &mut impl Launcher<Memory = M>, values: &[f32]) -> Result<Self, BackendError> {
        Ok(Self { memory: device.store(&Precision::F32.encode(values))?, length: values.len() })
    }

    /// The buffer, and the number of values in it.
    pub fn parts(&self) -> (&M, usize) {
        (&self.memory, self.length)
    }

    fn view(&self, layout: Layout) -> Operand<'_, M> {
        Operand { memory: &self.memory, layout }
    }
}

/// The settings of a launch. `common.wgsl` and `common.cu` say what each means to a kernel.
#[derive(Clone, Copy, Default)]
struct Parameters {
    rounding: Precision,
    depth: usize,
    function: Function,
    stored: Precision,
    bits: usize,
    group: usize,
    first: usize,
    count: usize,
    start: usize,
    window: usize,
    heads: usize,
    factor: f32,
}

/// What [`Routine::Elementwise`] computes, or the variant of another routine.
#[derive(Clone, Copy, Default)]
enum Function {
    #[default]
    Copy,
    Add,
    Mul,
    Silu,
    Gelu,
    GeluTanh,
    Sigmoid,
    Scale,
    SoftCap,
    /// The column of `a` that `b` gives.
    Select,
    /// `y + a · b`.
    MulAdd,
    /// `exp(−b · softplus(a))`.
    Decay,
    Renormalise,
}

/// A tensor in a buffer. With a stride of 0, every token reads the same row.
struct Operand<'a, M> {
    memory: &'a M,
    layout: Layout,
}

impl<M> Operand<'_, M> {
    fn rows(&self, rows: &Range<usize>) -> Self {
        let offset = self.layout.offset + rows.start * self.layout.stride;
        Self { memory: self.memory, layout: Layout { offset, rows: rows.len(), ..self.layout } }
    }

    fn columns(&self, first: usize, columns: usize) -> Self {
        Self {
            memory: self.memory,
            layout: Layout { offset: self.layout.offset + first, columns, ..self.layout },
        }
    }
}

/// Launches [`Routine::Elementwise`]. If `b` is narrower than `y`, its columns repeat.
fn elementwise<L: Launcher>(
    device: &mut L,
    p: Parameters,
    y: &Operand<'_, L::Memory>,
    a: &Operand<'_, L::Memory>,
    b: Option<&Operand<'_, L::Memory>>,
) -> Result<(), BackendError> {
    let p = Parameters { depth: b.unwrap_or(y).layout.columns, ..p };
    launch_rows(device, Routine::Elementwise, p, &Vec::from_iter([y, a].into_iter().chain(b)), &[])
}

fn copy<L: Launcher>(
    device: &mut L,
    to: &Operand<'_, L::Memory>,
    from: &Operand<'_, L::Memory>,
) -> Result<(), BackendError> {
    elementwise(device, Parameters::default(), to, from, None)
}

/// `y = Σ a · b` over `count` terms, in their order, and rounded once.
fn sum_products<'a, L: Launcher<Memory: 'a>>(
    device: &mut L,
    rounding: Precision,
    y: &Operand<'_, L::Memory>,
    count: usize,
    term: impl Fn(usize) -> [Operand<'a, L::Memory>; 2],
) -> Result<(), BackendError> {
    (0..count).try_for_each(|index| {
        let [a, b] = term(index);
        let function = if index == 0 { Function::Mul } else { Function::MulAdd };
        let rounding = if index + 1 == count { rounding } else { Precision::F32 };
        elementwise(device, Parameters { function, rounding, ..Parameters::default() }, y, &a, Some(&b))
    })
}

fn cut(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    all.clone().step_by(size).map(move |first| first..all.end.min(first + size))
}

/// Words that fit a binding wherever they start.
fn usable_words(device: &impl Launcher) -> usize {
    (device.binding_limit() / 4).saturating_sub(ALIGNMENT)
}

/// How many rows of these tensors one launch can take, if a row costs `work` multiplications.
fn rows_at_once(
    device: &impl Launcher,
    layouts: impl IntoIterator<Item = Layout>,
    work: usize,
) -> Result<usize, BackendError> {
    let most = (MOST_WORK / work.max(1)).max(1).next_multiple_of(TILE.0).min(MOST_GROUPS);
    layouts.into_iter().try_fold(most, |most, Layout { rows, columns, stride, .. }| {
        let spare = usable_words(device).checked_sub(columns).ok_or_else(|| {
            let limit = device.binding_limit();
            BackendError::OutOfMemory(format!(
                "a row of {columns} values does not fit a binding of {limit} bytes"
            ))
        })?;
        Ok(most.min(rows).min(spare.checked_div(stride).map_or(rows, |further| further + 1)))
    })
}

/// Launches a routine whose operands all have one row for each token, on as many tokens at once as fit.
fn launch_rows<L: Launcher>(
    device: &mut L,
    routine: Routine,
    p: Parameters,
    operands: &[&Operand<'_, L::Memory>],
    planes: &[L::Memory],
) -> Result<(), BackendError> {
    let y = operands[0].layout;
    let work = if matches!(routine, Routine::Matmul(_)) { y.columns * p.depth } else { y.columns };
    let batch = rows_at_once(device, operands.iter().map(|operand| operand.layout), work)?;
    cut(0..y.rows, batch).try_for_each(|tokens| {
        let operands: Vec<_> = operands.iter().map(|operand| operand.rows(&tokens)).collect();
        launch(device, routine, p, &operands.iter().collect::<Vec<_>>(), planes)
    })
}

fn launch<L: Launcher>(
    device: &mut L,
    routine: Routine,
    p: Parameters,
    operands: &[&Operand<'_, L::Memory>],
    planes: &[L::Memory],
) -> Result<(), BackendError> {
    let Layout { rows: tokens, columns, .. } = operands[0].layout;
    let mut parameters = [0; PARAMETER_WORDS];
    let (places, settings) = parameters.split_at_mut(6);
    // A span's length bounds every stride that is used, and `Call::validate` bounds positions.
    let spans = operands.iter().zip(places.chunks_mut(2)).map(|(Operand { memory, layout }, place)| {
        let skipped = layout.offset % ALIGNMENT;
        place.copy_from_slice(&[skipped as u32, layout.stride as u32]);
        Span { memory: *memory, words: layout.offset - skipped..layout.end() }
    });
    let operands = spans.collect();
    let Parameters {
        rounding,
        depth,
        function,
        stored,
        bits,
        group,
        first,
        count,
        start,
        window,
        heads,
        factor,
    } = p;
    let (rounding, function, stored) = (rounding as usize, function as usize, stored as usize);
    let factor = factor.to_bits() as usize;
    let words = [
        tokens, columns, rounding, depth, function, stored, bits, group, first, count, start, window, heads,
        factor,
    ];
    settings.copy_from_slice(&words.map(|word| word as u32));
    let grid = routine.grid(&p, tokens, columns).map(|groups| groups as u32);
    device.launch(Launch { routine, parameters, grid, operands, planes })
}
