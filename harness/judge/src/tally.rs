//! The statistics that decide whether an op's errors are rounding.
//!
//! For each element, `z` is its error over its scale and `t` its expected value over its scale.

use std::collections::BTreeMap;

use ndarray::{Array1, ArrayRef2, ArrayView1};

use crate::scale::Expectation;
use crate::timeline::Row;

/// No healthy element gets this far. A scale is at least √3 standard deviations, so this is over ten.
pub(crate) const Z_LIMIT: f64 = 6.0;

/// The most that the RMS of `z` may be over `count` elements.
pub(crate) fn rms_limit(count: usize) -> f64 {
    1.2 + 4.8 / (count as f64).sqrt()
}

/// One element, against what was expected.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Element {
    pub column: usize,
    pub got: f32,
    pub expected: f64,
    /// `|z|`, infinite where the engine's value is not finite.
    pub z: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct RowSums {
    pub row: Row,
    pub z2: f64,
    t2: f64,
    /// The norm of the errors over the norm of the expected values.
    pub relative_error: f64,
    /// Elements past [`Z_LIMIT`], those that are not finite included.
    pub outliers: usize,
    pub non_finite: usize,
    pub worst: Element,
}

/// Sums over the judged elements of one op.
#[derive(Clone, Debug)]
pub(crate) struct Tally {
    /// In the order of the run.
    pub rows: Vec<RowSums>,
    /// Whether rows were left out because the replay itself is not finite.
    pub has_gaps: bool,
    pub column_z2: Array1<f64>,
    pub column_outliers: Vec<usize>,
    column_zt: Array1<f64>,
    column_t2: Array1<f64>,
    bias: f64,
    shared: f64,
}

impl Tally {
    pub fn new(width: usize) -> Self {
        let [column_z2, column_zt, column_t2] = std::array::from_fn(|_| Array1::zeros(width));
        let (rows, column_outliers) = (Vec::new(), vec![0; width]);
        Self {
            rows,
            has_gaps: false,
            column_z2,
            column_outliers,
            column_zt,
            column_t2,
            bias: 0.0,
            shared: 0.0,
        }
    }

    pub fn width(&self) -> usize {
        self.column_z2.len()
    }

    /// Adds `rows` of the engine's output `got`, which covers the whole run.
    pub fn add(&mut self, rows: &[Row], got: &ArrayRef2<f32>, expectation: &Expectation) {
        self.bias = self.bias.max(expectation.bias);
        self.shared = self.shared.max(expectation.shared);
        for ((&row, y), variance) in
            rows.iter().zip(expectation.value.outer_iter()).zip(expectation.variance.outer_iter())
        {
            if (y.sum() + variance.sum()).is_finite() {
                self.add_row(row, got.row(row.index), y, variance);
            } else {
                self.has_gaps = true;
            }
        }
        self.rows.sort_by_key(|sums| sums.row.index);
    }

    fn add_row(&mut self, row: Row, got: ArrayView1<f32>, y: ArrayView1<f64>, variance: ArrayView1<f64>) {
        let mut sums = RowSums {
            row,
            z2: 0.0,
            t2: 0.0,
            relative_error: 0.0,
            outliers: 0,
            non_finite: 0,
            worst: Element::default(),
        };
        let (mut error2, mut y2, mut worst) = (0.0, 0.0, (-1.0, 0));
        for column in 0..got.len() {
            let (error, y, weight) = (f64::from(got[column]) - y[column], y[column], 1.0 / variance[column]);
            let z2 = if error.is_finite() { error * error * weight } else { f64::INFINITY };
            if z2 > worst.0 {
                worst = (z2, column);
            }
            if z2 > Z_LIMIT * Z_LIMIT {
                sums.outliers += 1;
                self.column_outliers[column] += 1;
                if !error.is_finite() {
                    sums.non_finite += 1;
                    continue;
                }
            }
            let t2 = y * y * weight;
            (sums.z2, sums.t2, error2, y2) = (sums.z2 + z2, sums.t2 + t2, error2 + error * error, y2 + y * y);
            self.column_z2[column] += z2;
            self.column_zt[column] += error * y * weight;
            self.column_t2[column] += t2;
        }
        let (z2, column) = worst;
        sums.worst = Element { column, got: got[column], expected: y[column], z: z2.sqrt() };
        sums.relative_error = if error2 == 0.0 { 0.0 } else { (error2 / y2).sqrt() };
        self.rows.push(sums);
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
        let mean_z2 = step.iter().map(|sums| sums.z2).sum::<f64>() / (step.len() * self.width()) as f64;
        mean_z2.sqrt() > rms_limit(t2_by_token(step).len() * self.width())
    }

    /// The rows that show the fault: those wrong on their own, or else those of the failing steps.
    pub fn wrong_rows(&self) -> Vec<&RowSums> {
        let is_wrong = |sums: &&RowSums| {
            sums.outliers > 0 || (sums.z2 / self.width() as f64).sqrt() > rms_limit(self.width())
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
        let total = self.column_t2.sum();
        let slope = self.column_zt.sum() / total;
        // Rows may repeat, so errors are taken as independent between columns and between tokens only.
        let by_column = (&self.column_zt - &self.column_t2 * slope).pow2().sum() / total / total;
        let by_token: f64 =
            t2_by_token(&self.rows).values().map(|t2| (self.shared * t2 / total).powi(2)).sum();
        let floor = (16.0 * f64::from(f32::EPSILON) / 2.0).powi(2) + self.bias.powi(2);
        let standard_error = (by_column.max(1.0 / total) + by_token + floor).sqrt();
        let limit = 4.0 + 2.0 / ((self.rows.len() * self.width()) as f64).sqrt();
        (slope.abs() > limit * standard_error).then_some(slope)
    }
}

fn t2_by_token(rows: &[RowSums]) -> BTreeMap<u32, f64> {
    let mut sums = BTreeMap::new();
    for row in rows {
        *sums.entry(row.row.token).or_default() += row.t2;
    }
    sums
}
