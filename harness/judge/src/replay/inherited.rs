//! The noise that a recorded tensor inherits from the unrecorded ops before it.

use layerdiff_core::{Precision, Row};
use layerdiff_cpu::simd::{dot, reduce, update};
use ndarray::{Array1, Array2, ArrayRef2, s};

use crate::arrays::{flat, flat_mut};
use crate::ops::{self, OutputKind};
use crate::replay::assess::ObservedOp;
use crate::replay::estimate::{Estimate, Sampling, at_edges, errors_of_copy, largest_bias, row_noise};
use crate::replay::operands::Operands;
use crate::stats::Expectation;

/// One copy shows no disagreement, and its variance counts with this share. That is about the least that the six copies
/// give, once each element is raised to what its row and its column suggest.
const SCREEN_SHARE: f32 = 0.9;

/// The noise in an op's output that comes from inputs that were not recorded.
#[derive(Clone)]
pub(crate) struct InheritedNoise {
    /// For a choice, this is the mean variance of each row of the inputs, with a column for each.
    pub variance: Array2<f32>,
    /// Whether the variance is only an estimate from a few samples.
    pub is_sampled: bool,
    /// Whether the copies have met an op's edge. It takes all of them to try both sides of that.
    pub has_met_edge: bool,
    /// The relative error that the elements of a row share.
    shared: f64,
    /// The relative error that all elements may share.
    bias: f64,
}

impl InheritedNoise {
    /// Noise of a known variance, independent between elements.
    fn independent(variance: Array2<f32>) -> Self {
        Self { variance, is_sampled: false, has_met_edge: false, shared: 0.0, bias: 0.0 }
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

    /// The noise that `inputs` bring to the rows of an `observed` op, if any of them was not recorded.
    pub fn of(
        observed: &ObservedOp,
        inputs: &[Estimate],
        engine: Precision,
        sampling: Sampling,
    ) -> Option<Self> {
        let ObservedOp { operands, rows, got, .. } = observed;
        if inputs.iter().all(|input| input.is_exact()) || rows.is_empty() {
            return None;
        }
        let (rules, copies, all) = (ops::rules(operands.op), sampling.copies(), Sampling::Full.copies());
        // This much of what a screen's copies show is there whatever the other copies would show.
        let certain = copies as f32 / all as f32;
        if rules.is_choice() {
            return row_noise(inputs, engine).map(|noise| Self::independent(noise * certain));
        }
        // The errors of a product need no centre, and a screen passes only an output that is near enough to stand for it.
        let needs_no_centre = sampling.is_screen() && operands.op.is_matmul() && inputs[0].has_copies(copies);
        let replay = (!needs_no_centre).then(|| operands.replay_fast(rows));
        let (centre, inputs) = (replay.as_deref().unwrap_or(got), &*at_edges(operands, inputs, engine));
        let per_gain = inputs.iter().map(|input| input.gain(engine).recip()).fold(0.0, f32::max);
        let (mut variance, mut slopes) = (Array2::<f32>::zeros(centre.dim()), 0.0);
        let mut by_copy = Array2::zeros((copies, centre.nrows()));
        let share = per_gain * per_gain / copies as f32;
        for (copy, mut by_row) in by_copy.outer_iter_mut().enumerate() {
            let errors = errors_of_copy(operands, inputs, rows, copy, centre);
            for (row, variance) in variance.outer_iter_mut().enumerate() {
                let [error, centre] = [errors.row(row), centre.row(row)].map(flat);
                update(flat_mut(variance), [error], move |variance, [error]| {
                    *variance += error * error * share
                });
                let slope = per_gain * dot(error, centre) / dot(centre, centre);
                slopes += if slope.is_finite() { f64::from(slope).powi(2) } else { 0.0 };
                by_row[row] = dot(error, error);
            }
        }
        let sources = inputs.iter().filter(|input| !input.is_exact()).count();
        let is_sampled = matches!(rules.output, OutputKind::Mixed)
            || sources > 1
            || inputs.iter().any(|input| input.is_mixed);
        if is_sampled {
            raise_to_pooled(&mut variance, rows, certain);
            // The copies disagree on a row's noise where it has few sources, and there the engine's may be far larger.
            for (mut variance, perturbations) in variance.outer_iter_mut().zip(by_copy.columns()) {
                let disagreement = perturbations.std(1.0) / perturbations.sum() * copies as f32;
                variance *= match sampling {
                    _ if disagreement.is_finite() => 0.5 + 2.0 * disagreement,
                    Sampling::Screen(_) => SCREEN_SHARE,
                    Sampling::Full => 1.0,
                };
            }
        }
        // The squares of errors below 1e-19 underflow.
        variance += f32::MIN_POSITIVE;
        // A screen of a few rows has few slopes, so those that it lacks in one row count as 0.
        let shared = (slopes / (copies * rows.len() + all - copies) as f64).sqrt();
        let has_met_edge = inputs.iter().any(|input| input.has_met_edge);
        Some(Self { variance, is_sampled, has_met_edge, shared, bias: largest_bias(inputs) })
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
/// column together suggest. Its own variance counts with `own_share`.
fn raise_to_pooled(variance: &mut Array2<f32>, rows: &[Row], own_share: f32) {
    /// Every column starts as if this many rows had shown it to be average.
    const PRIOR_ROWS: f32 = 2.0;
    /// From this many rows on, one copy shows how noisy each column is.
    const STEADY_ROWS: f32 = 64.0;
    let width = variance.ncols() as f32;
    let by_row = Array1::from_iter(
        variance.outer_iter().map(|row| reduce(flat(row), 0.0, |x| x, |a, b| a + b) / width),
    );
    let usable: Vec<usize> =
        rows.iter().map(|row| row.index).filter(|&row| by_row[row].is_normal()).collect();
    let mut by_column = vec![PRIOR_ROWS; variance.ncols()];
    for &row in &usable {
        let weight = by_row[row].recip();
        update(&mut by_column, [flat(variance.row(row))], move |sum, [own]| *sum += weight * own);
    }
    // In a few rows, a screen's copies may make a column look noisy by chance, so only a share of its excess counts.
    let share = (usable.len() as f32 / STEADY_ROWS).clamp(own_share, 1.0);
    for column in &mut by_column {
        let mean = *column / (usable.len() as f32 + PRIOR_ROWS);
        *column = mean - (1.0 - share) * (mean - 1.0).max(0.0);
    }
    for &row in &usable {
        let level = by_row[row];
        update(flat_mut(variance.row_mut(row)), [&by_column], move |own, [column]| {
            *own = (own_share * *own).max(level * column)
        });
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Schedule, Timeline};
    use ndarray::Array2;

    use super::{SCREEN_SHARE, Sampling, raise_to_pooled};
    use crate::stats::tests::normal;

    /// On 1,000 even columns, six copies disagree by √(2/1000), so their variance counts with 0.59.
    #[test]
    fn a_screen_passes_no_element_that_six_copies_would_fail_in_a_short_run() {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in [1, 2, 3, 8, 20] {
            let rows = Timeline::new(&Schedule::consecutive([&vec![0; count][..]])).rows;
            let mut copy = || Array2::from_shape_simple_fn((count, 1000), || normal(&mut rng).powi(2) as f32);
            let mut screen = copy();
            let mut all = (0..5).fold(screen.clone(), |sum, _| sum + copy()) / 6.0;
            raise_to_pooled(&mut screen, &rows, 1.0 / 6.0);
            raise_to_pooled(&mut all, &rows, 1.0);
            let largest =
                (screen * SCREEN_SHARE / (all * 0.59)).fold(0.0, |largest, &ratio| ratio.max(largest));
            assert!(
                f64::from(largest).sqrt() * Sampling::Screen(1).share_of_limits() <= 1.0,
                "{count}: {largest}"
            );
        }
    }
}
