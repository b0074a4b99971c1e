//! What the judge knows of a tensor, also if it was not recorded.
//!
//! An unrecorded tensor is replayed from its own inputs. To learn how far the engine's may lie from that, a few perturbed
//! copies run beside it, each moved up or down by the op's error scale in every element. Their spread at the next
//! recorded tensor is the noise that it inherits. A screen does the same with fewer copies and smaller moves.

use std::borrow::Cow;
use std::sync::Mutex;

use layerdiff_core::{Precision, Row};
use layerdiff_cpu::parallel;
use layerdiff_cpu::simd::{extend, map, update, vectorised};
use ndarray::{ArcArray2, Array1, Array2, ArrayRef2, Axis};

use crate::arrays::{flat, flat_mut, narrow_rows, standard, store_rows};
use crate::ops::{self, Effort, OutputKind};
use crate::replay::assumption::Assumption;
use crate::replay::edges::{self, Operand};
use crate::replay::operands::Operands;

/// How many perturbed copies an unrecorded tensor has.
const PERTURBATIONS: usize = 6;

/// How thoroughly the noise of unrecorded ops is sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sampling {
    /// This few perturbed copies, which are moved by lower bounds of the scales. That can pass an op, and never fails one.
    Screen(usize),
    /// All the copies, which are moved by the whole scales.
    Full,
}

impl Sampling {
    /// How many perturbed copies it takes.
    pub fn copies(self) -> usize {
        if let Self::Screen(copies) = self { copies } else { PERTURBATIONS }
    }

    pub fn is_screen(self) -> bool {
        self != Self::Full
    }

    /// The share of the limits on `z` that it may use. By chance, one copy gives an element up to nearly three times the
    /// variance that all of them give it, and two copies up to twice.
    pub fn share_of_limits(self) -> f64 {
        match self {
            Self::Screen(1) => 0.6,
            Self::Screen(_) => 0.7,
            Self::Full => 1.0,
        }
    }

    fn effort(self) -> Effort {
        if self.is_screen() { Effort::Screen } else { Effort::Unrecorded }
    }
}

/// A tensor over the whole run, with what is needed to tell how far the engine's may be from it. Its arrays are in
/// standard layout, and a row that is not known holds NaN.
#[derive(Clone)]
pub(crate) struct Estimate {
    pub values: ArcArray2<f32>,
    /// The perturbed copies. There are none if the tensor is known exactly.
    perturbations: Vec<ArcArray2<f32>>,
    /// Whether each element's noise has many sources, so that the copies only sample it.
    pub(super) is_mixed: bool,
    /// Whether the copies have met an op's edge. Their errors are then no multiple of their moves, and count in full.
    pub(super) has_met_edge: bool,
    /// The relative error that all elements may share, from unrecorded ops that round a constant.
    bias: f64,
}

/// Perturbed copies are stored in f32, where a move of one scale would be lost in rounding. So they move this many.
fn gain(precision: Precision) -> f32 {
    if precision == Precision::F32 { 32.0 } else { 1.0 }
}

impl Estimate {
    /// A tensor that is known exactly.
    pub fn recorded(values: ArcArray2<f32>) -> Self {
        Self {
            values: standard(&values),
            perturbations: Vec::new(),
            is_mixed: false,
            has_met_edge: false,
            bias: 0.0,
        }
    }

    /// A tensor that the engine held in more bits than the `stored` type has.
    pub fn rounded(values: ArcArray2<f32>, stored: Precision, seed: usize) -> Self {
        let values = standard(&values);
        let (signs, moves) =
            (signs(&values, stored, !seed), values.mapv(|x| gain(stored) * stored.half_ulp(x.into()) as f32));
        let copy = |copy| perturbed(values.to_owned(), &moves, &signs, copy);
        Self { perturbations: (0..PERTURBATIONS).map(copy).collect(), ..Self::recorded(values) }
    }

    /// The estimate of the tensor that `pick` makes from the rows of this one.
    pub fn picked(&self, pick: impl Fn(&ArrayRef2<f32>) -> Array2<f32>) -> Self {
        let pick = |values: &ArcArray2<f32>| standard(&pick(values).into_shared());
        Self {
            values: pick(&self.values),
            perturbations: self.perturbations.iter().map(pick).collect(),
            ..*self
        }
    }

    /// How many values it holds, with those of its copies.
    pub fn size(&self) -> usize {
        self.values.len() * (1 + self.perturbations.len())
    }

    /// Whether it has this many perturbed copies, or more.
    pub fn has_copies(&self, count: usize) -> bool {
        self.perturbations.len() >= count
    }

    /// Whether it is known with no uncertainty, as a record usually is.
    pub fn is_exact(&self) -> bool {
        self.perturbations.is_empty()
    }

    /// The output of an op that was not recorded. `operands` has the values of `inputs`, and `engine` is the
    /// coarsest type of any step.
    pub fn replayed(
        operands: &Operands,
        inputs: &[Self],
        engine: Precision,
        seed: usize,
        sampling: Sampling,
    ) -> Self {
        let (rows, inputs) = (operands.replayable(), &*at_edges(operands, inputs, engine));
        if let Some(exact) = Self::exact(operands, inputs, &rows, engine, sampling) {
            return exact;
        }
        let (precision, width, rules) = (operands.coarsest(), operands.width, ops::rules(operands.op));
        let mut values = Array2::from_elem((operands.timeline.rows.len(), width), f32::NAN);
        let mut moves = Array2::zeros(values.dim());
        let outputs = Mutex::new((&mut values, &mut moves));
        let pieces = operands.split(&rows);
        let pieces = pieces.iter().flat_map(|piece| piece.chunks(operands.rows_at_once()));
        parallel::for_each(pieces, |rows| {
            let expectation =
                (rules.expect)(&Assumption::Noise.apply(operands.piece(rows)), sampling.effort());
            // The f32 steps of a 16-bit engine need the gain too, and their noise then counts as that much larger.
            let gain = gain(engine).max(gain(operands.precision_in(rows[0].step)));
            let (values, moves) = &mut *outputs.lock().expect("storing rows does not panic");
            narrow_rows(&expectation.value, rows, values);
            store_rows(&expectation.variance, rows, moves, move |variance| {
                (variance.sqrt() * f64::from(gain)) as f32
            });
        });
        if inputs.is_empty() && moves.iter().all(|&by| by == 0.0) {
            return Self::recorded(values.into_shared());
        }
        let inherits = inputs.iter().any(|input| !input.is_exact());
        let signs = signs(&values, precision, seed);
        let perturbations = parallel::map(0..sampling.copies(), |copy| {
            let start = if inherits {
                replay_perturbed(operands, inputs, &rows, copy, &values)
            } else {
                values.clone()
            };
            perturbed(start, &moves, &signs, copy)
        });
        let inherited_bias = largest_bias(inputs) + (rules.constant_bias)(precision);
        let bias =
            inherited_bias.max(error_of_lone_number(&values, &perturbations) / f64::from(gain(engine)));
        let has_met_edge = inputs.iter().any(|input| input.has_met_edge);
        Self { values: values.into_shared(), perturbations, is_mixed: inherits, has_met_edge, bias }
    }

    /// The output of an op that rounds nothing: a choice, a copy, or arithmetic on masks and counts.
    fn exact(
        operands: &Operands,
        inputs: &[Self],
        rows: &[Row],
        engine: Precision,
        sampling: Sampling,
    ) -> Option<Self> {
        let rules = ops::rules(operands.op);
        if let OutputKind::Choice { infer, .. } = rules.output {
            let noise = row_noise(inputs, engine);
            let chosen = operands.assemble(rows, |piece| infer(&piece, noise.as_ref()));
            return Some(Self::recorded(chosen.into()));
        }
        let copies = rules.copies_until.is_some_and(|end| rows.iter().all(|row| row.position < end));
        let is_exact = copies || rules.rounds_nothing;
        let is_simple = operands.op.matrices().is_empty() && !operands.op.has_history();
        let may_be_whole = || is_simple && inputs.iter().all(|x| x.is_whole(engine));
        if !is_exact && !may_be_whole() {
            return None;
        }
        let uncertain = inputs.iter().filter(|input| !input.is_exact()).count();
        let values = operands.replay_fast(rows);
        let copy = |copy| replay_perturbed(operands, inputs, rows, copy, &values).into_shared();
        let mut result = Self {
            perturbations: (0..if uncertain > 0 { sampling.copies() } else { 0 }).map(copy).collect(),
            values: values.into_shared(),
            is_mixed: uncertain > 1 || inputs.iter().any(|input| input.is_mixed),
            has_met_edge: inputs.iter().any(|input| input.has_met_edge),
            bias: largest_bias(inputs),
        };
        // A comparison that no copy tips is certain, however noisy its operands are.
        let is_unmoved = |copy: &ArcArray2<f32>| {
            copy.iter().zip(&result.values).all(|(moved, value)| moved == value || value.is_nan())
        };
        let has_tried_both_sides = !(sampling.is_screen() && result.has_met_edge);
        if matches!(rules.output, OutputKind::Whole)
            && has_tried_both_sides
            && result.perturbations.iter().all(is_unmoved)
        {
            result = Self::recorded(result.values);
        }
        (is_exact || result.is_whole(engine)).then_some(result)
    }

    /// Whether it and its copies hold only whole numbers that are small enough for the engine to have them exactly.
    fn is_whole(&self, engine: Precision) -> bool {
        let largest = engine.unit_roundoff().recip() as f32;
        let is_whole = |x: &f32| x.is_nan() || x.fract() == 0.0 && x.abs() <= largest;
        let mut all = [&self.values].into_iter().chain(&self.perturbations);
        all.all(|values| values.iter().all(is_whole)) && self.values.iter().any(|x| !x.is_nan())
    }

    /// This estimate, in whose copies a zero has not moved. Every scale is a little above 0, but an engine that multiplies
    /// by a mask gets exactly 0.
    fn with_exact_zeros(&self, engine: Precision) -> Self {
        let (mut pinned, tiny) = (self.clone(), engine.tiny() as f32);
        if self.values.iter().any(|&value| value == 0.0) {
            for copy in &mut pinned.perturbations {
                copy.zip_mut_with(&self.values, |moved, &value| {
                    *moved = if value == 0.0 && moved.abs() < tiny { 0.0 } else { *moved };
                });
            }
        }
        pinned
    }

    /// How many times larger the errors of its copies are than those of an `engine`.
    pub(super) fn gain(&self, engine: Precision) -> f32 {
        if self.has_met_edge { 1.0 } else { gain(engine) }
    }

    /// The mean variance of each row's elements, unless it is known exactly.
    fn row_noise(&self, engine: Precision) -> Option<Array1<f32>> {
        let squares =
            self.perturbations.iter().map(|copy| ((copy - &self.values) / self.gain(engine)).pow2());
        Some(
            squares.reduce(|sum, squares| sum + squares)?.mean_axis(Axis(1))?
                / self.perturbations.len() as f32,
        )
    }

    /// The errors that an `engine` may have in one row, with a row for each perturbed copy. All are 0 if it is exact.
    pub fn errors_of_row(&self, row: usize, engine: Precision) -> Array2<f32> {
        let mut errors = Array2::zeros((PERTURBATIONS, self.values.ncols()));
        for (mut errors, copy) in errors.outer_iter_mut().zip(&self.perturbations) {
            errors.assign(&((&copy.row(row) - &self.values.row(row)) / self.gain(engine)));
        }
        errors
    }

    /// Takes over the rows that the engine did record.
    pub fn overlay(&mut self, recorded: &Self, present: &[bool]) {
        let copies = self.perturbations.iter_mut().enumerate();
        for (copy, values) in copies.chain([(PERTURBATIONS, &mut self.values)]) {
            let source = recorded.perturbations.get(copy).unwrap_or(&recorded.values);
            for row in (0..present.len()).filter(|&row| present[row]) {
                values.row_mut(row).assign(&source.row(row));
            }
        }
    }
}

/// `inputs`, with their copies moved where the op has an edge.
pub(super) fn at_edges<'a>(
    operands: &Operands,
    inputs: &'a [Estimate],
    engine: Precision,
) -> Cow<'a, [Estimate]> {
    let Some(edge) = ops::rules(operands.op).edge else { return inputs.into() };
    let mut inputs = Vec::from_iter(inputs.iter().map(|input| input.with_exact_zeros(engine)));
    let each =
        inputs.iter().map(|x| Operand::new(&x.values, &x.perturbations, x.gain(engine), x.is_whole(engine)));
    let (input, moves) = edges::moves(edge, &Vec::from_iter(each), PERTURBATIONS, engine);
    if !moves.is_empty() {
        let moved = &mut inputs[input];
        moved.perturbations.resize(PERTURBATIONS, moved.values.clone());
        moves.iter().for_each(|each| each.make(&mut moved.perturbations));
        (moved.is_mixed, moved.has_met_edge) = (true, true);
    }
    inputs.into()
}

/// The mean variance of each row's elements, with a column for each of `inputs`, unless all are known exactly.
pub(super) fn row_noise(inputs: &[Estimate], engine: Precision) -> Option<Array2<f32>> {
    let uncertain = inputs.iter().find(|input| !input.is_exact())?;
    let mut noise = Array2::zeros((uncertain.values.nrows(), inputs.len()));
    for (mut column, input) in noise.columns_mut().into_iter().zip(inputs) {
        input.row_noise(engine).iter().for_each(|variances| column.assign(variances));
    }
    Some(noise)
}

/// The relative error of one number that is the same for every token, such as a factor that is worked out from weights.
/// It moves all rows alike, so it does not average out. Any other tensor gives 0.
fn error_of_lone_number(values: &Array2<f32>, perturbations: &[ArcArray2<f32>]) -> f64 {
    let is_lone =
        |first: &&f32| values.ncols() == 1 && values.nrows() > 1 && values.iter().all(|x| x == *first);
    let Some(&number) = values.first().filter(is_lone).filter(|number| number.is_normal()) else {
        return 0.0;
    };
    let errors = perturbations.iter().map(|copy| f64::from(copy[[0, 0]] / number - 1.0).abs());
    errors.fold(0.0, f64::max)
}

pub(super) fn largest_bias(inputs: &[Estimate]) -> f64 {
    inputs.iter().map(|input| input.bias).fold(0.0, f64::max)
}

/// `values` with each element moved up or down by its own of `moves`, as its `signs` say for this `copy`.
fn perturbed(mut values: Array2<f32>, moves: &Array2<f32>, signs: &[u8], copy: usize) -> ArcArray2<f32> {
    let (all, moves) = (flat_mut(values.view_mut()), flat(moves.view()));
    vectorised(
        #[inline(always)]
        move || {
            for ((moved, &by), signs) in all.iter_mut().zip(moves).zip(signs) {
                *moved += if signs >> copy & 1 == 0 { by } else { -by };
            }
        },
    );
    values.into_shared()
}

/// For each element, one pseudo-random bit for each copy. Equal values round alike, which matters where a token repeats.
fn signs(values: &ArrayRef2<f32>, precision: Precision, seed: usize) -> Vec<u8> {
    let mut signs = vec![0; values.len()];
    let rows = flat(values.view()).chunks(values.ncols());
    parallel::for_each(signs.chunks_mut(values.ncols()).zip(rows), |(signs, values)| {
        // As one loop, these two do not vectorise.
        let mut rounded = Vec::new();
        extend(
            &mut rounded,
            [values],
            #[inline(always)]
            move |[value]| precision.round(value),
        );
        vectorised(
            #[inline(always)]
            move || {
                let rounded = &rounded[..signs.len()];
                for column in 0..rounded.len() {
                    signs[column] = random_bits(rounded[column], column, seed);
                }
            },
        );
    });
    signs
}

#[inline(always)]
fn random_bits(value: f32, column: usize, seed: usize) -> u8 {
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    let state = (u64::from(value.to_bits()) << 32 ^ (seed as u64) << 20 ^ column as u64).wrapping_mul(ODD);
    ((state ^ state >> 32).wrapping_mul(ODD) >> 56) as u8
}

/// The op's result for one perturbed copy of each input. `centre` is its result for their values.
fn replay_perturbed(
    operands: &Operands,
    inputs: &[Estimate],
    rows: &[Row],
    copy: usize,
    centre: &ArrayRef2<f32>,
) -> Array2<f32> {
    let Some(mut errors) = errors_of_product(operands, inputs, rows, copy) else {
        let inputs =
            inputs.iter().map(|input| input.perturbations.get(copy).unwrap_or(&input.values).clone());
        return Operands { inputs: inputs.collect(), ..*operands }.replay_fast(rows);
    };
    update(flat_mut(errors.view_mut()), [flat(centre.view())], |error, [centre]| *error += centre);
    errors
}

/// How far one perturbed copy of each input moves the op's result from its `centre`.
pub(super) fn errors_of_copy(
    operands: &Operands,
    inputs: &[Estimate],
    rows: &[Row],
    copy: usize,
    centre: &ArrayRef2<f32>,
) -> Array2<f32> {
    errors_of_product(operands, inputs, rows, copy).unwrap_or_else(|| {
        let mut errors = replay_perturbed(operands, inputs, rows, copy, centre);
        update(flat_mut(errors.view_mut()), [flat(centre.view())], |error, [centre]| *error -= centre);
        errors
    })
}

/// The same if the op multiplies by matrices. It is linear, so it can take the errors of its input in place of the
/// copy, and a product of those needs only a few digits.
fn errors_of_product(
    operands: &Operands,
    inputs: &[Estimate],
    rows: &[Row],
    copy: usize,
) -> Option<Array2<f32>> {
    let (x, ids) = inputs.split_first().filter(|_| operands.op.is_matmul())?;
    let errors = map([x.perturbations.get(copy)?, &x.values], |[moved, value]| moved - value);
    let ids = ids.iter().map(|ids| ids.perturbations.get(copy).unwrap_or(&ids.values).clone());
    let inputs = [errors.into_shared()].into_iter().chain(ids).collect();
    Some(Operands { inputs, ..*operands }.replay_roughly(rows))
}
