//! What the judge knows of a tensor, also if it was not recorded.
//!
//! An unrecorded tensor is replayed from its own inputs. To learn how far the engine's may lie from that, a few perturbed
//! copies run beside it, each moved up or down by the op's error scale in every element. Their spread at the next
//! recorded tensor is the noise that it inherits.

use std::borrow::Cow;
use std::sync::Mutex;

use layerdiff_core::{Precision, Row};
use layerdiff_cpu::parallel;
use layerdiff_cpu::simd::{dot, map, update, vectorised};
use ndarray::{ArcArray2, Array1, Array2, ArrayRef2, Axis, s};

use crate::arrays::{flat, flat_mut, narrow_rows, standard};
use crate::ops::{self, Effort, OutputKind};
use crate::replay::assumption::Assumption;
use crate::replay::edges::{self, Operand};
use crate::replay::operands::Operands;
use crate::stats::Expectation;

/// How many perturbed copies an unrecorded tensor has.
const PERTURBATIONS: usize = 6;

/// A tensor over the whole run, with what is needed to tell how far the engine's may be from it. Its arrays are in
/// standard layout, and a row that is not known holds NaN.
#[derive(Clone)]
pub(crate) struct Estimate {
    pub values: ArcArray2<f32>,
    /// The perturbed copies. There are none if the tensor is known exactly.
    perturbations: Vec<ArcArray2<f32>>,
    /// Whether each element's noise has many sources, so that the copies only sample it.
    is_mixed: bool,
    /// Whether the copies have met an op's edge. Their errors are then no multiple of their moves, and count in full.
    has_met_edge: bool,
    /// The relative error that all elements may share, from unrecorded ops that round a constant.
    bias: f64,
}

/// The noise in an op's output that comes from inputs that were not recorded.
#[derive(Clone)]
pub(crate) struct InheritedNoise {
    /// For a choice, this is the mean variance of each row of the inputs, with a column for each.
    pub variance: Array2<f32>,
    /// Whether the variance is only an estimate from a few samples.
    pub is_sampled: bool,
    /// The relative error that the elements of a row share.
    shared: f64,
    /// The relative error that all elements may share.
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

    /// Whether it is known with no uncertainty, as a record usually is.
    pub fn is_exact(&self) -> bool {
        self.perturbations.is_empty()
    }

    /// The output of an op that was not recorded. `operands` has the values of `inputs`, and `engine` is the
    /// coarsest type of any step.
    pub fn replayed(operands: &Operands, inputs: &[Self], engine: Precision, seed: usize) -> Self {
        let (rows, inputs) = (operands.replayable(), &*at_edges(operands, inputs, engine));
        if let Some(exact) = Self::exact(operands, inputs, &rows, engine) {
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
                (rules.expect)(&Assumption::Noise.apply(operands.piece(rows)), Effort::Unrecorded);
            // The f32 steps of a 16-bit engine need the gain too, and their noise then counts as that much larger.
            let gain = gain(engine).max(gain(operands.precision_in(rows[0].step)));
            let scale = map([&expectation.variance], move |[variance]| variance.sqrt() * f64::from(gain));
            let (values, moves) = &mut *outputs.lock().expect("storing rows does not panic");
            narrow_rows(&expectation.value, rows, values);
            narrow_rows(&scale, rows, moves);
        });
        if inputs.is_empty() && moves.iter().all(|&by| by == 0.0) {
            return Self::recorded(values.into_shared());
        }
        let inherits = inputs.iter().any(|input| !input.is_exact());
        let signs = signs(&values, precision, seed);
        let perturbations = parallel::map(0..PERTURBATIONS, |copy| {
            let start =
                if inherits { replay_perturbed(operands, inputs, &rows, copy) } else { values.clone() };
            perturbed(start, &moves, &signs, copy)
        });
        let inherited_bias = largest_bias(inputs) + (rules.constant_bias)(precision);
        let bias =
            inherited_bias.max(error_of_lone_number(&values, &perturbations) / f64::from(gain(engine)));
        let has_met_edge = inputs.iter().any(|input| input.has_met_edge);
        Self { values: values.into_shared(), perturbations, is_mixed: inherits, has_met_edge, bias }
    }

    /// The output of an op that rounds nothing: a choice, a copy, or arithmetic on masks and counts.
    fn exact(operands: &Operands, inputs: &[Self], rows: &[Row], engine: Precision) -> Option<Self> {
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
        let copy = |copy| replay_perturbed(operands, inputs, rows, copy).into_shared();
        let mut result = Self {
            values: operands.replay_fast(rows).into_shared(),
            perturbations: (0..if uncertain > 0 { PERTURBATIONS } else { 0 }).map(copy).collect(),
            is_mixed: uncertain > 1 || inputs.iter().any(|input| input.is_mixed),
            has_met_edge: inputs.iter().any(|input| input.has_met_edge),
            bias: largest_bias(inputs),
        };
        // A comparison that no copy tips is certain, however noisy its operands are.
        let is_unmoved = |copy: &ArcArray2<f32>| {
            copy.iter().zip(&result.values).all(|(moved, value)| moved == value || value.is_nan())
        };
        if matches!(rules.output, OutputKind::Whole) && result.perturbations.iter().all(is_unmoved) {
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
    fn gain(&self, engine: Precision) -> f32 {
        if self.has_met_edge { 1.0 } else { gain(engine) }
    }

    /// The mean variance of each row's elements, unless it is known exactly.
    fn row_noise(&self, engine: Precision) -> Option<Array1<f32>> {
        let squares =
            self.perturbations.iter().map(|copy| ((copy - &self.values) / self.gain(engine)).pow2());
        Some(squares.reduce(|sum, squares| sum + squares)?.mean_axis(Axis(1))? / PERTURBATIONS as f32)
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
fn at_edges<'a>(operands: &Operands, inputs: &'a [Estimate], engine: Precision) -> Cow<'a, [Estimate]> {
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
fn row_noise(inputs: &[Estimate], engine: Precision) -> Option<Array2<f32>> {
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

fn largest_bias(inputs: &[Estimate]) -> f64 {
    inputs.iter().map(|input| input.bias).fold(0.0, f64::max)
}

/// `values` with each element moved up or down by its own of `moves`, as its `signs` say for this `copy`.
fn perturbed(mut values: Array2<f32>, moves: &Array2<f32>, signs: &[u8], copy: usize) -> ArcArray2<f32> {
    let (all, moves) = (flat_mut(values.view_mut()), flat(moves.view()));
    vectorised(
        #[inline(always)]
        || {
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
        vectorised(
            #[inline(always)]
            || {
                for (column, (signs, &value)) in signs.iter_mut().zip(values).enumerate() {
                    *signs = random_bits(precision.round(value), column, seed);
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

/// The op's result for one perturbed copy of each input.
fn replay_perturbed(operands: &Operands, inputs: &[Estimate], rows: &[Row], copy: usize) -> Array2<f32> {
    let inputs =
        inputs.iter().map(|input| input.perturbations.get(copy).unwrap_or(&input.values).clone()).collect();
    Operands { inputs, ..*operands }.replay_fast(rows)
}

impl InheritedNoise {
    /// Noise of a known variance, independent between elements.
    fn independent(variance: Array2<f32>) -> Self {
        Self { variance, is_sampled: false, shared: 0.0, bias: 0.0 }
    }

    /// Adds to `noise` what a bf16 run loses by being saved in f16, which has fewer bits for numbers near zero.
    pub fn with_f16_storage(noise: Option<Self>, operands: &Operands, rows: &[Row]) -> Self {
        let step = 2.0 * Precision::F16.half_ulp(0.0) as f32;
        // From this size on, f16 has all the bits of a bf16.
        let exact = step / 2.0 / Precision::Bf16.unit_roundoff() as f32;
        let centre = operands.replay_fast(rows);
        let mut noise = noise.unwrap_or_else(|| Self::independent(Array2::zeros(centre.dim())));
        noise.variance += step * step;
        let values = |&input: &usize| operands.op.input_precision(input, Precision::F16) == Precision::F16;
        for input in (0..operands.inputs.len()).filter(values) {
            let mut moved = operands.clone();
            moved.inputs[input].mapv_inplace(|x| if x.abs() < exact { x + step } else { x });
            noise.variance += &(moved.replay_fast(rows) - &centre).pow2();
        }
        noise
    }

    /// Adds to `noise` two roundings of `values`: that of a weight with a factor in it, and that of a result at another size.
    pub fn with_rescaling(noise: Option<Self>, values: &ArrayRef2<f32>, engine: Precision) -> Self {
        let mut noise = noise.unwrap_or_else(|| Self::independent(Array2::zeros(values.dim())));
        let squares = values.mapv(|x| 2.0 * engine.half_ulp(x.into()).powi(2) as f32);
        noise.variance += &squares.mapv(|square| if square.is_finite() { square } else { 0.0 });
        noise
    }

    /// The noise that `inputs` bring to `rows` of the op's output, if any of them was not recorded.
    pub fn of(operands: &Operands, inputs: &[Estimate], rows: &[Row], engine: Precision) -> Option<Self> {
        if inputs.iter().all(|input| input.is_exact()) || rows.is_empty() {
            return None;
        }
        let rules = ops::rules(operands.op);
        if rules.is_choice() {
            return row_noise(inputs, engine).map(Self::independent);
        }
        let (centre, inputs) = (operands.replay_fast(rows), &*at_edges(operands, inputs, engine));
        let per_gain = inputs.iter().map(|input| input.gain(engine).recip()).fold(0.0, f32::max);
        let (mut variance, mut slopes) = (Array2::<f32>::zeros(centre.dim()), 0.0);
        let mut by_copy = Array2::zeros((PERTURBATIONS, centre.nrows()));
        for (copy, mut by_row) in by_copy.outer_iter_mut().enumerate() {
            let mut errors = replay_perturbed(operands, inputs, rows, copy);
            for (row, (error, variance)) in errors.outer_iter_mut().zip(variance.outer_iter_mut()).enumerate()
            {
                let [error, variance] = [error, variance].map(flat_mut);
                let centre = flat(centre.row(row));
                update(error, [centre], move |error, [centre]| *error = (*error - centre) * per_gain);
                update(variance, [error], |variance, [error]| {
                    *variance += error * error * (1.0 / PERTURBATIONS as f32)
                });
                let slope = dot(error, centre) / dot(centre, centre);
                slopes += if slope.is_finite() { f64::from(slope).powi(2) } else { 0.0 };
                by_row[row] = dot(error, error);
            }
        }
        let sources = inputs.iter().filter(|input| !input.is_exact()).count();
        let is_sampled = matches!(rules.output, OutputKind::Mixed)
            || sources > 1
            || inputs.iter().any(|input| input.is_mixed);
        if is_sampled {
            raise_to_pooled(&mut variance, rows);
            // The copies disagree on a row's noise where it has few sources, and there the engine's may be far larger.
            for (mut variance, perturbations) in variance.outer_iter_mut().zip(by_copy.columns()) {
                let disagreement = perturbations.std(1.0) / perturbations.sum() * PERTURBATIONS as f32;
                variance *= if disagreement.is_finite() { 0.5 + 2.0 * disagreement } else { 1.0 };
            }
        }
        // The squares of errors below 1e-19 underflow.
        variance += f32::MIN_POSITIVE;
        let shared = (slopes / (PERTURBATIONS * rows.len()) as f64).sqrt();
        Some(Self { variance, is_sampled, shared, bias: largest_bias(inputs) })
    }

    /// Widens the `expectation` of `rows`, whose columns start at `first_column` of the output, by this noise.
    pub fn add_to(&self, expectation: &mut Expectation, rows: &[Row], first_column: usize) {
        let columns = first_column..first_column + expectation.variance.ncols();
        for (mut variance, row) in expectation.variance.outer_iter_mut().zip(rows) {
            variance.zip_mut_with(&self.variance.slice(s![row.index, columns.clone()]), |own, &more| {
                *own += f64::from(more)
            });
        }
        expectation.bias += self.bias;
        expectation.shared = expectation.shared.hypot(self.shared);
    }
}

/// A few perturbed copies may all miss an element's noise by chance, so each gets at least what its row and its
/// column together suggest.
fn raise_to_pooled(variance: &mut Array2<f32>, rows: &[Row]) {
    /// Every column starts as if this many rows had shown it to be average.
    const PRIOR_ROWS: f32 = 2.0;
    let by_row = variance.sum_axis(Axis(1)) / variance.ncols() as f32;
    let usable: Vec<usize> =
        rows.iter().map(|row| row.index).filter(|&row| by_row[row].is_normal()).collect();
    let mut by_column = Array1::from_elem(variance.ncols(), PRIOR_ROWS);
    for &row in &usable {
        by_column.scaled_add(1.0 / by_row[row], &variance.row(row));
    }
    by_column /= usable.len() as f32 + PRIOR_ROWS;
    for &row in &usable {
        variance.row_mut(row).zip_mut_with(&by_column, |own, column| *own = own.max(by_row[row] * column));
    }
}
