//! The statistics that decide whether an op's errors are rounding.
//!
//! For each element, `z` is its error over its scale and `t` its expected value over its scale.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use layerdiff_core::Row;
use ndarray::{ArrayRef2, aview1};

use crate::scale::Expectation;
use crate::sums::{Columns, RowSums};

/// No healthy element gets this far. A scale is at least √3 standard deviations, so this is over ten.
pub(crate) const Z_LIMIT: f64 = 6.0;

/// After unrecorded ops, healthy engines stay under this RMS of `z`, so it is worth looking for a mistake.
pub(crate) const USUAL_RMS: f64 = 0.46;

/// The most that the RMS of `z` may be over `count` elements.
pub(crate) fn rms_limit(count: usize) -> f64 {
    1.2 + 4.8 / (count as f64).sqrt()
}

/// Sums over the judged elements of one op.
#[derive(Clone, Debug)]
pub(crate) struct Tally {
    /// In the order of the run.
    pub rows: Vec<RowSums>,
    /// Whether rows were left out because the replay itself is not finite.
    pub has_gaps: bool,
    /// For a norm whose bits match no usual order of rounding, the share of the elements that differ.
    pub odd_bits: Option<f64>,
    /// For attention whose errors follow a common factor on its scores, the relative change that they show.
    pub score_change: Option<f64>,
    /// The most errors of one row that may be taken as independent.
    sources: usize,
    pub columns: Columns,
    bias: f64,
    shared: f64,
}

impl Tally {
    /// At most `sources` of a row's `width` errors may be taken as independent.
    pub fn new(width: usize, sources: usize) -> Self {
        let [z2, zt, t2] = std::array::from_fn(|_| vec![0.0; width]);
        let columns = Columns { z2, zt, t2, outliers: vec![0; width] };
        Self {
            rows: Vec::new(),
            sources,
            has_gaps: false,
            odd_bits: None,
            score_change: None,
            columns,
            bias: 0.0,
            shared: 0.0,
        }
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
        let [y, variance] = expected.each_ref().map(|all| all.as_slice().unwrap_or_default().chunks(width));
        for ((&row, y), variance) in rows.iter().zip(y).zip(variance) {
            let got = got.row(row.index);
            let got = got.as_standard_layout();
            let got = got.as_slice().unwrap_or_default();
            let sums = RowSums::of(row, got, [y, variance], &mut errors, &mut self.columns);
            self.has_gaps |= sums.is_none();
            self.rows.extend(sums);
        }
    }

    /// Takes in the sums over later rows.
    pub fn extend(&mut self, later: Self) {
        fn add<T: AddAssign + Copy>(sums: &mut [T], more: &[T]) {
            sums.iter_mut().zip(more).for_each(|(sum, &more)| *sum += more);
        }
        add(&mut self.columns.z2, &later.columns.z2);
        add(&mut self.columns.zt, &later.columns.zt);
        add(&mut self.columns.t2, &later.columns.t2);
        add(&mut self.columns.outliers, &later.columns.outliers);
        self.take_limits(&later);
        self.rows.extend(later.rows);
    }

    /// Takes in the sums over the next columns of the same rows.
    pub fn widen(&mut self, next: Self) {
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
    }

    fn take_limits(&mut self, other: &Self) {
        self.has_gaps |= other.has_gaps;
        self.odd_bits = self.odd_bits.or(other.odd_bits);
        self.score_change = self.score_change.or(other.score_change);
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

    fn step_fails(&self, step: &[RowSums]) -> bool {
        let (rms, limit) = self.rms_and_limit(step);
        rms > limit
    }

    /// The RMS of `z` over the `rows` of one step, and the most that it may be.
    pub fn rms_and_limit(&self, rows: &[RowSums]) -> (f64, f64) {
        let mean_z2 = rows.iter().map(|sums| sums.z2).sum::<f64>() / (rows.len() * self.width()) as f64;
        (mean_z2.sqrt(), rms_limit(t2_by_token(rows).len() * self.independent()))
    }

    /// The RMS of `z`, if there are enough different tokens and elements for it to be steady.
    pub fn steady_rms(&self) -> Option<f64> {
        let mean_z2 = self.columns.z2.iter().sum::<f64>() / (self.rows.len() * self.width()) as f64;
        let tokens = t2_by_token(&self.rows).len();
        (tokens >= 16 && tokens * self.width() >= 256).then(|| mean_z2.sqrt())
    }

    /// The rows that show the fault: those wrong on their own, or else those of the failing steps.
    pub fn wrong_rows(&self) -> Vec<&RowSums> {
        let is_wrong = |sums: &&RowSums| {
            sums.outliers > 0 || (sums.z2 / self.width() as f64).sqrt() > rms_limit(self.independent())
        };
        let rows: Vec<_> = self.rows.iter().filter(is_wrong).collect();
        if rows.is_empty() {
            self.steps().filter(|step| self.step_fails(step)).flatten().collect()
        } else {
            rows
        }
    }

    pub fn worst(&self) -> Option<&RowSums> {
        // Of equals, `max_by` takes the last.
        self.rows.iter().rev().max_by(|a, b| a.worst.z.total_cmp(&b.worst.z))
    }

    /// The factor by which the results are too large on the whole, if it is more than chance.
    pub fn slope(&self) -> Option<f64> {
        self.slope_past(1.0)
    }

    /// Whether nothing is wrong or suspect, with room to spare for the slope, which depends on the scales.
    pub fn is_clean(&self) -> bool {
        !self.has_gaps && !self.fails() && self.slope_past(0.75).is_none()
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

fn t2_by_token(rows: &[RowSums]) -> BTreeMap<u32, f64> {
    let mut sums = BTreeMap::new();
    for row in rows {
        *sums.entry(row.row.token).or_default() += row.t2;
    }
    sums
}
