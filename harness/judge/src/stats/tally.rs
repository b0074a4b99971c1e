//! Sums of `z` over an op's rows and columns, and the tests on them.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use layerdiff_core::Row;
use ndarray::{ArrayRef2, aview1};

use crate::arrays::flat;
use crate::stats::expectation::Expectation;
use crate::stats::limits::{Z_LIMIT, rms_limit};
use crate::stats::sums::{ColumnSums, RowSums};

/// Sums over the judged elements of one op, by row and by column. Every test of an op's errors reads these, so that
/// the errors themselves need not be kept.
#[derive(Clone, Debug)]
pub(crate) struct Tally {
    /// In the order of the run.
    pub rows: Vec<RowSums>,
    /// Whether rows were left out because the replay itself is not finite.
    pub has_non_finite_replay: bool,
    /// What the op's own check found, in words, if the tests here found nothing.
    pub oddity: Option<String>,
    /// The most errors of one row that may be taken as independent.
    sources: usize,
    pub columns: ColumnSums,
    /// The largest of those in any [`Expectation`] that was added.
    bias: f64,
    shared: f64,
}

impl Tally {
    /// At most `sources` of a row's `width` errors may be taken as independent.
    pub fn new(width: usize, sources: usize) -> Self {
        let [z2, zt, t2] = std::array::from_fn(|_| vec![0.0; width]);
        let columns = ColumnSums { z2, zt, t2, outliers: vec![0; width] };
        Self {
            rows: Vec::new(),
            sources,
            has_non_finite_replay: false,
            oddity: None,
            columns,
            bias: 0.0,
            shared: 0.0,
        }
    }

    /// The sums over `rows` of the engine's output `got`, which covers the whole run.
    pub fn of(rows: &[Row], got: &ArrayRef2<f32>, expectation: &Expectation, sources: usize) -> Self {
        let mut tally = Self::new(got.ncols(), sources);
        tally.add(rows, got, expectation);
        tally
    }

    pub fn width(&self) -> usize {
        self.columns.z2.len()
    }

    fn independent(&self) -> usize {
        self.sources.min(self.width())
    }

    /// Adds later `rows` of the engine's output `got`, which covers the whole run.
    pub fn add(&mut self, rows: &[Row], got: &ArrayRef2<f32>, expectation: &Expectation) {
        self.bias = self.bias.max(expectation.bias);
        self.shared = self.shared.max(expectation.shared);
        let (mut errors, width) = (vec![0.0; self.width()], self.width());
        let expected = [&expectation.value, &expectation.variance].map(|all| all.as_standard_layout());
        let [y, variance] = expected.each_ref().map(|all| flat(all.view()).chunks(width));
        for ((&row, y), variance) in rows.iter().zip(y).zip(variance) {
            let got = flat(got.row(row.index));
            let sums = RowSums::of(row, got, [y, variance], &mut errors, &mut self.columns);
            self.has_non_finite_replay |= sums.is_none();
            self.rows.extend(sums);
        }
    }

    /// These sums with those over later rows.
    pub fn append(mut self, later: Self) -> Self {
        fn add<T: AddAssign + Copy>(sums: &mut [T], more: &[T]) {
            sums.iter_mut().zip(more).for_each(|(sum, &more)| *sum += more);
        }
        add(&mut self.columns.z2, &later.columns.z2);
        add(&mut self.columns.zt, &later.columns.zt);
        add(&mut self.columns.t2, &later.columns.t2);
        add(&mut self.columns.outliers, &later.columns.outliers);
        self.take_limits(&later);
        self.rows.extend(later.rows);
        self
    }

    /// These sums with those over the next columns of the same rows.
    pub fn widen(mut self, next: Self) -> Self {
        let first = self.width();
        self.rows.retain_mut(|sums| {
            let found = next.rows.binary_search_by_key(&sums.row.index, |more| more.row.index);
            found.map(|at| sums.widen(&next.rows[at], first)).is_ok()
        });
        self.take_limits(&next);
        self.columns.z2.extend(next.columns.z2);
        self.columns.zt.extend(next.columns.zt);
        self.columns.t2.extend(next.columns.t2);
        self.columns.outliers.extend(next.columns.outliers);
        self
    }

    fn take_limits(&mut self, other: &Self) {
        self.has_non_finite_replay |= other.has_non_finite_replay;
        self.oddity = self.oddity.take().or_else(|| other.oddity.clone());
        (self.bias, self.shared) = (self.bias.max(other.bias), self.shared.max(other.shared));
    }

    /// The rows of each step.
    pub fn steps(&self) -> impl Iterator<Item = &[RowSums]> {
        self.rows.chunk_by(|a, b| a.row.step == b.row.step)
    }

    /// Whether one element, or the RMS over one step, is past what rounding explains.
    pub fn fails(&self) -> bool {
        self.rows.iter().any(|sums| sums.outliers > 0) || self.steps().any(|step| self.step_fails(step))
    }

    /// Whether every element, and the RMS over every step, is within this `share` of its limit.
    pub fn is_within(&self, share: f64) -> bool {
        self.rows.iter().all(|sums| sums.worst.z <= share * Z_LIMIT)
            && self.steps().map(|step| self.rms_and_limit(step)).all(|(rms, limit)| rms <= share * limit)
    }

    fn step_fails(&self, step: &[RowSums]) -> bool {
        let (rms, limit) = self.rms_and_limit(step);
        rms > limit
    }

    /// The RMS of `z` over the `rows` of one step, and the most that it may be.
    pub fn rms_and_limit(&self, rows: &[RowSums]) -> (f64, f64) {
        let mean_z2 = rows.iter().map(|sums| sums.z2).sum::<f64>() / (rows.len() * self.width()) as f64;
        (mean_z2.sqrt(), rms_limit(distinct_tokens(rows) * self.independent()))
    }

    /// The RMS of `z`, if there are enough different tokens and elements for it to be steady.
    pub fn steady_rms(&self) -> Option<f64> {
        let mean_z2 = self.columns.z2.iter().sum::<f64>() / (self.rows.len() * self.width()) as f64;
        let tokens = distinct_tokens(&self.rows);
        (tokens >= 16 && tokens * self.width() >= 256).then(|| mean_z2.sqrt())
    }

    /// The rows that show the fault: those wrong on their own, or else those of the failing steps.
    pub fn wrong_rows(&self) -> Vec<&RowSums> {
        let is_wrong = |sums: &&RowSums| {
            sums.outliers > 0 || (sums.z2 / self.width() as f64).sqrt() > rms_limit(self.independent())
        };
        let rows: Vec<_> = self.rows.iter().filter(is_wrong).collect();
        let of_failing_steps = || self.steps().filter(|step| self.step_fails(step)).flatten().collect();
        if rows.is_empty() { of_failing_steps() } else { rows }
    }

    /// The first row that has the largest `|z|`.
    pub fn worst(&self) -> Option<&RowSums> {
        // Of equals, `max_by` takes the last.
        self.rows.iter().rev().max_by(|a, b| a.worst.z.total_cmp(&b.worst.z))
    }

    /// The first row whose `farthest` element is the one that a person would pick.
    pub fn farthest(&self) -> Option<&RowSums> {
        self.rows.iter().rev().max_by(|a, b| a.farthest.compare(&b.farthest))
    }

    /// The share by which the results are too large on the whole, if it is more than chance. It is the slope of a
    /// weighted least-squares fit of the errors to the expected values.
    pub fn slope(&self) -> Option<f64> {
        self.slope_past(1.0)
    }

    /// Whether nothing is wrong or suspect. The slope must stay well under its limit, as it depends on the scales,
    /// and a screen has only lower bounds of those.
    pub fn is_clean(&self) -> bool {
        !self.has_non_finite_replay && !self.fails() && self.slope_past(0.75).is_none()
    }

    fn slope_past(&self, share_of_limit: f64) -> Option<f64> {
        let (zt, t2) = (aview1(&self.columns.zt), aview1(&self.columns.t2));
        let total = t2.sum();
        let slope = zt.sum() / total;
        // Rows may repeat, so errors are taken as independent between columns and between tokens only.
        let by_column = (&zt - &t2 * slope).pow2().sum() / total / total;
        let by_token: f64 =
            t2_by_token(&self.rows).values().map(|t2| (self.shared * t2 / total).powi(2)).sum();
        let floor = (16.0 * f64::from(f32::EPSILON) / 2.0).powi(2) + self.bias.powi(2);
        let standard_error = (by_column.max(1.0 / total) + by_token + floor).sqrt();
        let limit = 4.0 + 2.0 / ((self.rows.len() * self.width()) as f64).sqrt();
        (slope.abs() > share_of_limit * limit * standard_error).then_some(slope)
    }
}

/// Repeats of a token round alike, so they count as one.
fn distinct_tokens(rows: &[RowSums]) -> usize {
    let mut tokens = Vec::from_iter(rows.iter().map(|sums| sums.row.token));
    tokens.sort_unstable();
    tokens.chunk_by(PartialEq::eq).count()
}

/// The sum of `t²` for each token id.
fn t2_by_token(rows: &[RowSums]) -> BTreeMap<u32, f64> {
    let mut sums = BTreeMap::new();
    for row in rows {
        *sums.entry(row.row.token).or_default() += row.t2;
    }
    sums
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use layerdiff_core::{Precision, Row, Schedule, Timeline};
    use ndarray::{Array2, s};

    use super::Tally;
    use crate::stats::expectation::Expectation;
    use crate::stats::tests::normal;

    const SCALE: f64 = 0.01;

    /// The rows of one step, whose tokens all differ.
    fn step(count: usize) -> Vec<Row> {
        Timeline::new(&Schedule::consecutive([&Vec::from_iter(0..count as u32)[..]])).rows
    }

    fn tally(rows: &[Row], got: &Array2<f32>, expectation: &Expectation) -> Tally {
        Tally::of(rows, got, expectation, got.ncols())
    }

    /// Standard normal values of one [`SCALE`], and results that are too large by `slope` and have normal errors of
    /// `deviation` scales.
    fn noisy(seed: u64, shape: (usize, usize), slope: f64, deviation: f64) -> (Array2<f32>, Expectation) {
        let mut rng = Rng::with_seed(seed);
        let value = Array2::from_shape_simple_fn(shape, || normal(&mut rng));
        let got = value.mapv(|y| (y * (1.0 + slope) + SCALE * deviation * normal(&mut rng)) as f32);
        (
            got,
            Expectation { value, variance: Array2::from_elem(shape, SCALE * SCALE), bias: 0.0, shared: 0.0 },
        )
    }

    /// The largest standard deviation that a scale allows for.
    fn healthy() -> f64 {
        3_f64.sqrt().recip()
    }

    /// A rounding error is uniform within half an ulp, so its RMS is 1/√3 of that.
    #[test]
    fn rounding_has_the_rms_of_a_uniform_variable() {
        for precision in [Precision::F16, Precision::Bf16] {
            let (_, Expectation { value, .. }) = noisy(1, (64, 1001), 0.0, 0.0);
            let (got, variance) =
                (value.mapv(|y| precision.round(y as f32)), value.mapv(|y| precision.half_ulp(y).powi(2)));
            let tally = tally(&step(64), &got, &Expectation { value, variance, bias: 0.0, shared: 0.0 });
            assert!((tally.steady_rms().unwrap() - healthy()).abs() < 0.004);
            assert!((0.999..1.001).contains(&tally.worst().unwrap().worst.z));
            assert!(tally.is_clean());
        }
    }

    /// With a deviation of three scales, the limit of six is two deviations, past which 4.55% of normal values lie.
    #[test]
    fn outliers_are_as_many_as_the_normal_tail_holds() {
        let (got, expectation) = noisy(2, (100, 1001), 0.0, 3.0);
        let tally = tally(&step(100), &got, &expectation);
        let outliers: usize = tally.rows.iter().map(|sums| sums.outliers).sum();
        assert!((outliers as f64 / got.len() as f64 - 0.0455).abs() < 0.002, "{outliers}");
        assert_eq!(outliers, tally.columns.outliers.iter().sum::<usize>());
    }

    /// The slope of n values has a standard error of SCALE/√n, which is 4·10⁻⁵ here.
    #[test]
    fn a_slope_far_below_the_noise_is_recovered_unless_a_bias_allows_it() {
        for slope in [-1e-3, 5e-4] {
            let (got, mut expectation) = noisy(3, (64, 1001), slope, healthy());
            let found = tally(&step(64), &got, &expectation);
            assert!(!found.fails());
            assert!((found.slope().unwrap() - slope).abs() < 1e-4);
            expectation.bias = slope.abs();
            assert_eq!(tally(&step(64), &got, &expectation).slope(), None);
        }
    }

    /// A slope is suspect past four standard errors, which are here 6.9 deviations: once in 10¹¹ runs.
    #[test]
    fn healthy_noise_raises_no_alarm() {
        for seed in 0..2000 {
            let shape = ([1, 2, 7, 33][seed % 4], [1, 3, 16, 65, 130][seed % 5]);
            let (got, expectation) = noisy(seed as u64, shape, 0.0, healthy());
            let tally = tally(&step(shape.0), &got, &expectation);
            assert!(!tally.fails() && tally.slope().is_none(), "{seed}");
        }
    }

    /// The limit for 1,024 elements is 1.2 + 4.8/32 = 1.35, and that for the 64 of one token is 1.8.
    #[test]
    fn an_excess_that_no_element_shows_is_found_unless_the_token_repeats() {
        let (_, expectation) = noisy(4, (16, 64), 0.0, 0.0);
        let off_by = |z: f64| expectation.value.mapv(|y| (y + z * SCALE) as f32);
        assert!(!tally(&step(16), &off_by(1.34), &expectation).fails());
        assert_eq!(tally(&step(16), &off_by(1.36), &expectation).wrong_rows().len(), 16);
        let repeated = Vec::from_iter(step(16).into_iter().map(|row| Row { token: 7, ..row }));
        assert!(!tally(&repeated, &off_by(1.79), &expectation).fails());
        assert!(tally(&repeated, &off_by(1.81), &expectation).fails());
    }

    /// The columns cover every lane of a vector, and the remainder after the last whole one.
    #[test]
    fn one_wrong_element_is_found_in_any_column() {
        for (column, error) in (0..19).flat_map(|column| [(column, 0.12), (column, f32::NAN)]) {
            let (mut got, expectation) = noisy(5, (4, 19), 0.0, healthy());
            got[[2, column]] += error;
            let tally = tally(&step(4), &got, &expectation);
            let [wrong] = tally.wrong_rows()[..] else { panic!("{column}") };
            assert_eq!((wrong.row.index, wrong.worst.column, wrong.outliers), (2, column, 1));
        }
    }

    #[test]
    fn the_farthest_element_is_a_nan_or_else_the_largest_error_that_is_past_its_limit() {
        let (mut got, mut expectation) = noisy(5, (4, 19), 0.0, healthy());
        for (at, error, scale) in [([0, 3], 1e-3, 1e-9), ([1, 5], 0.5, SCALE), ([2, 7], 4.0, 1.0)] {
            (got[at], expectation.variance[at]) = (expectation.value[at] as f32 + error, scale * scale);
        }
        let picked = |got: &Array2<f32>| {
            let tally = tally(&step(4), got, &expectation);
            let (worst, farthest) = (tally.worst().unwrap(), tally.farthest().unwrap());
            [[worst.row.index, worst.worst.column], [farthest.row.index, farthest.farthest.column]]
        };
        assert_eq!(picked(&got), [[0, 3], [1, 5]]);
        got[[3, 11]] = f32::NAN;
        assert_eq!(picked(&got), [[3, 11]; 2]);
    }

    #[test]
    fn a_replay_that_is_not_finite_is_a_gap_and_no_pass() {
        let (got, mut expectation) = noisy(6, (3, 19), 0.0, healthy());
        expectation.value[[1, 4]] = f64::NAN;
        let tally = tally(&step(3), &got, &expectation);
        assert!(tally.has_non_finite_replay && !tally.is_clean() && tally.rows.len() == 2);
    }

    #[test]
    fn tiles_add_up_to_the_whole() {
        let (rows, (got, all)) = (step(20), noisy(7, (20, 50), 0.02, 2.5));
        let tile = |within: std::ops::Range<usize>, columns: std::ops::Range<usize>| {
            let [value, variance] =
                [&all.value, &all.variance].map(|x| x.slice(s![within.clone(), columns.clone()]).to_owned());
            tally(
                &rows[within],
                &got.slice(s![.., columns]).to_owned(),
                &Expectation { value, variance, ..all },
            )
        };
        let [first, later] =
            [0..8, 8..20].map(|within| tile(within.clone(), 0..13).widen(tile(within, 13..50)));
        let joined = first.append(later);
        let figures = |tally: &Tally| {
            let worst = tally.worst().unwrap();
            let place = (worst.row.index * 50 + worst.worst.column) as f64;
            [tally.steady_rms().unwrap(), tally.slope().unwrap(), place, worst.relative_error()]
        };
        for (parts, whole) in figures(&joined).into_iter().zip(figures(&tally(&rows, &got, &all))) {
            assert!((parts - whole).abs() < 1e-12, "{parts} {whole}");
        }
    }
}
