//! A case in a few numbers, which can be listed, drawn at random and shrunk, and the trait that makes an op of them.

use std::cell::Cell;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::sync::Arc;

use dyn_clone::DynClone;
use layerdiff_core::{Op, Precision, Stage, Weight};

use super::fill::{Fill, ORDINARY};
use super::seed::Seed;
use super::shape::Shape;
use super::weights::{RandomMatrix, WeightRange};
use crate::weight_format::WeightFormat;

/// The widths of a step at which engines switch kernels.
pub(super) const STEP_WIDTHS: [usize; 13] = [1, 2, 4, 5, 8, 9, 16, 31, 32, 33, 63, 64, 65];
/// The widths of a prompt's steps that lie just past the largest tiles and batches. Their rows should be short.
pub(super) const WIDE_STEPS: [usize; 3] = [129, 257, 513];
/// The lengths of real rows: a hidden state of an 8B and of a 70B model, and the inside of the former's MLP.
pub(super) const LONG_ROWS: [usize; 3] = [4096, 8192, 14_336];
/// Steps, each as its first position and its width, where angles outgrow bf16, f16, fast sines and 16-bit indices.
pub(super) const FAR_STEPS: [(usize, usize); 7] =
    [(0, 9), (9, 1), (257, 1), (2049, 1), (4095, 3), (32_767, 3), (131_071, 1)];

/// The most that a case's sizes may multiply to, which bounds its weights.
const MAX_VOLUME: usize = 1 << 30;

/// One field of a [`CaseShape`]: the name by which a user gives it, its value and its range.
pub(super) type Size<'a> = (&'static str, &'a mut usize, RangeInclusive<usize>);

/// The sizes of an op in one case, such as its number of heads, and the code that draws the op from them.
///
/// Each op has a struct with named fields that implements this. Listed, random and shrunk cases all come from it.
pub(super) trait CaseShape: DynClone + Debug + Send + Sync {
    /// Each size with its name and range. Shrinking stops at the range's start, and random cases stay within its end.
    ///
    /// A size that may be 0 is an optional setting, which half of the random cases leave out. There may be four
    /// sizes at most. Changing their order or their ranges changes the random cases of every seed.
    fn sizes(&mut self) -> Vec<Size<'_>>;

    /// Makes the sizes fit each other, and the settings that `variant` picks.
    fn fit(&mut self, _variant: usize) {}

    /// The op with its weights and settings, and the widths of its inputs.
    fn build(&self, draw: &Draw) -> Computation;

    /// Values in a head, for fills that treat neighbouring heads differently. By default a row is one head.
    fn head_dim(&self) -> usize {
        usize::MAX
    }
}

dyn_clone::clone_trait_object!(CaseShape);

/// What a case computes: one op or a fused run of ops, and the widths of its inputs.
#[derive(Clone, Debug)]
pub(super) struct Computation {
    pub stages: Vec<Stage>,
    pub widths: Vec<usize>,
}

impl Computation {
    pub fn of(op: Op, widths: &[usize]) -> Self {
        Self { stages: vec![Stage { op, inputs: (0..widths.len()).collect() }], widths: widths.to_vec() }
    }
}

/// An op of a model has its own weights and sizes, so only its steps and inputs vary.
impl CaseShape for Computation {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        Vec::new()
    }

    fn build(&self, _: &Draw) -> Computation {
        self.clone()
    }
}

/// Everything in which the cases of one trial differ.
#[derive(Clone, Debug)]
pub(super) struct CaseSpec {
    pub shape: Box<dyn CaseShape>,
    /// Each step's first position and width. Positions count from the end of the cached rows.
    pub steps: Vec<(usize, usize)>,
    /// With more than one, the `steps` are dealt to this many slots in turn, and each round of them is one step.
    pub slots: usize,
    /// Rows that are in attention's caches beforehand.
    pub cached: usize,
    /// Picks among the op's settings, through [`Draw::pick`]. 0 gives the simplest.
    pub variant: usize,
    pub fill: &'static Fill,
    pub precision: Precision,
    pub seed: Seed,
    pub origin: Origin,
}

/// Why a trial has a case.
#[derive(Clone, Debug)]
pub(super) enum Origin {
    Listed,
    Random,
    /// The user asked for these sizes, so a case that runs in its place must have them too.
    Given(Arc<Shape>),
}

impl CaseSpec {
    /// The name and the value of each of the op's sizes.
    pub fn sizes(&self) -> Vec<(&'static str, usize)> {
        self.shape.clone().sizes().into_iter().map(|(name, size, _)| (name, *size)).collect()
    }

    /// With `value` for each of the sizes at `indices`.
    pub fn sized(mut self, indices: &[usize], value: usize) -> Self {
        let mut sizes = self.shape.sizes();
        indices.iter().for_each(|&index| *sizes[index].1 = value);
        self
    }

    /// The size at `index` and the later ones that equal it. A kernel may need them equal, as in RoPE of whole heads.
    pub fn equal_sizes(&self, index: usize) -> Vec<usize> {
        let sizes = self.sizes();
        (index..sizes.len()).filter(|&other| sizes[other].1 == sizes[index].1).collect()
    }

    /// Its rows, with the cached ones.
    pub fn rows(&self) -> usize {
        self.steps.iter().fold(self.cached, |rows, &(_, width)| rows.saturating_add(width))
    }

    /// The product of its sizes, without the optional ones.
    pub fn volume(&self) -> usize {
        let mut shape = self.shape.clone();
        let needed = shape.sizes().into_iter().filter(|(_, _, range)| !range.contains(&0));
        needed.fold(1, |product, (_, size, _)| product.saturating_mul(*size))
    }

    /// Whether it would exhaust memory, or take days to judge. Asking costs neither.
    pub fn is_too_large(&self) -> bool {
        self.volume() > MAX_VOLUME || {
            let Computation { stages, widths } = self.blank(&Cell::new(1));
            crate::case::is_too_large(&stages, &widths, self.rows(), self.cached)
        }
    }

    /// Its ops with matrices of zeros, which is enough to ask a backend whether it has a kernel for them.
    pub fn blank_stages(&self) -> Vec<Stage> {
        self.blank(&Cell::new(1)).stages
    }

    /// The number of variants after which the op's settings repeat.
    pub fn variants(&self) -> usize {
        // A variant may pick a weight format that has more variants of its own.
        let period = Cell::new(1);
        for variant in (0..).take_while(|&variant| variant < period.get()) {
            self.clone().variant(variant).blank(&period);
        }
        period.get()
    }

    fn blank(&self, period: &Cell<usize>) -> Computation {
        let range = WeightRange::Moderate;
        self.shape.build(&Draw { spec: self, must_fit_f16: false, is_blank: true, range, period })
    }

    /// With steps of these widths, which follow each other from position 0.
    pub fn widths(self, widths: &[usize]) -> Self {
        let step = |(index, &width): (usize, &usize)| (widths[..index].iter().sum(), width);
        Self { steps: widths.iter().enumerate().map(step).collect(), ..self }
    }

    /// With these steps, each as its first position and its width.
    pub fn steps(self, steps: &[(usize, usize)]) -> Self {
        Self { steps: steps.to_vec(), ..self }
    }

    pub fn cached(self, cached: usize) -> Self {
        Self { cached, ..self }
    }

    pub fn variant(self, variant: usize) -> Self {
        Self { variant, ..self }
    }

    pub fn fill(self, fill: &'static Fill) -> Self {
        Self { fill, ..self }
    }

    /// The seed of one input's values. Lower indices are the slots of a [`Draw`], and that of the tokens.
    pub fn input_seed(&self, input: usize) -> Seed {
        self.seed.at(9 + input)
    }

    /// This case in each of the first `count` variants.
    pub fn each_variant(self, count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |variant| self.clone().variant(variant))
    }

    /// This case with each of `fills`.
    pub fn each_fill(self, fills: &[&'static Fill]) -> impl Iterator<Item = Self> {
        fills.iter().map(move |fill| self.clone().fill(fill))
    }
}

/// The simplest case of a shape: one token, with ordinary values. The methods of [`CaseSpec`] change that.
pub(super) fn case(shape: impl CaseShape + 'static) -> CaseSpec {
    let (shape, steps, precision) = (Box::new(shape), vec![(0, 1)], Precision::F32);
    let (fill, seed) = (&ORDINARY, Seed(0));
    CaseSpec { shape, steps, slots: 1, cached: 0, variant: 0, fill, precision, seed, origin: Origin::Listed }
}

/// Draws the weights and settings of one case.
///
/// Each tensor has a `slot`, a number below 8. Tensors in different slots get independent values.
pub(super) struct Draw<'a> {
    pub spec: &'a CaseSpec,
    /// Whether the op's results must stay within the range of f16.
    pub must_fit_f16: bool,
    /// Whether matrices may be all zeros, which saves time where only an op's shape and format matter.
    pub is_blank: bool,
    /// How far the values of matrices range.
    pub range: WeightRange,
    /// The number of variants after which all that was drawn so far repeats.
    pub period: &'a Cell<usize>,
}

impl Draw<'_> {
    /// The one of `choices` that the case's variant stands for.
    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        self.repeats_after(choices.len());
        choices[self.spec.variant % choices.len()].clone()
    }

    fn repeats_after(&self, variants: usize) {
        let mut multiples = (1..=variants).map(|factor| factor * self.period.get());
        self.period.set(multiples.find(|multiple| multiple % variants == 0).expect("the last one is"));
    }

    /// A `(rows, columns)` matrix, with the columns rounded up to whole blocks.
    pub fn matrix(&self, slot: usize, format: WeightFormat, shape: (usize, usize)) -> Weight {
        self.repeats_after(format.variants());
        let (variant, seed) = (self.spec.variant, self.spec.seed.at(slot));
        let matrix = RandomMatrix { format, variant, range: self.range, seed };
        if self.is_blank { matrix.blank(shape) } else { matrix.draw(shape) }
    }

    /// Values between `-size` and `size`. The type of the activations holds them, as a kernel may keep them in it.
    pub fn vector(&self, slot: usize, length: usize, size: f32) -> Arc<[f32]> {
        let CaseSpec { precision, seed, .. } = self.spec;
        (0..length).map(|index| precision.round(seed.at(slot).at(index).signed() * size)).collect()
    }
}
