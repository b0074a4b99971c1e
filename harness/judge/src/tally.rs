//! The statistics that decide whether an op's errors are rounding.
//!
//! For each element, `z` is its error over its scale and `t` its expected value over its scale.

use std::collections::BTreeMap;

use ndarray::{Array1, ArrayRef2, ArrayView1, Zip};

use crate::scale::Expectation;
use crate::timeline::Row;

/// No healthy element gets this far. A scale is at least √3 standard deviations, so this is over ten.
pub(crate) const Z_LIMIT: f64 = 6.0;

/// The most that the RMS of `z` may be over `count` elements.
pub(crate) fn rms_limit(count: usize) -> f64 {
    1.2 + 4.8 / (count as f64).sqrt()
}

/// One element, against what was expected.
#[derive(Clone, Copy, Debug)]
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
    /// The same for the scales.
    relative_noise: f64,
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
    independent: usize,
    pub column_z2: Array1<f64>,
    pub column_outliers: Vec<usize>,
    column_zt: Array1<f64>,
    column_t2: Array1<f64>,
    bias: f64,
    shared: f64,
}

impl Tally {
    /// `independent` is how many of a row's `width` errors may be taken as independent.
    pub fn new(width: usize, independent: usize) -> Self {
        let [column_z2, column_zt, column_t2] = std::array::from_fn(|_| Array1::zeros(width));
        let (rows, column_outliers) = (Vec::new(), vec![0; width]);
        Self {
            rows,
            independent,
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
        // Each pass is a plain loop over one row, which the compiler turns into SIMD.
        let mut error = Zip::from(got).and(y).map_collect(|&got, y| f64::from(got) - y);
        let mut non_finite = Vec::new();
        if !error.sum().is_finite() {
            non_finite.extend((0..error.len()).filter(|&column| !error[column].is_finite()));
            non_finite.iter().for_each(|&column| error[column] = 0.0);
        }
        let weight = variance.recip();
        let (mut z2, weighted_y) = (&error * &error * &weight, weight * y);
        self.column_z2 += &z2;
        Zip::from(&mut self.column_zt)
            .and(&weighted_y)
            .and(&error)
            .for_each(|sum, t, error| *sum += t * error);
        Zip::from(&mut self.column_t2).and(&weighted_y).and(y).for_each(|sum, t, y| *sum += t * y);
        let (total_z2, error2) = (z2.sum(), error.dot(&error));

        non_finite.iter().for_each(|&column| z2[column] = f64::INFINITY);
        let largest = z2.fold(0.0, |largest, &z2| if z2 > largest { z2 } else { largest });
        let column = z2.iter().position(|&z2| z2 == largest).unwrap_or(0);
        let mut outliers = 0;
        if largest > Z_LIMIT * Z_LIMIT {
            for (count, _) in
                self.column_outliers.iter_mut().zip(&z2).filter(|&(_, &z2)| z2 > Z_LIMIT * Z_LIMIT)
            {
                (*count, outliers) = (*count + 1, outliers + 1);
            }
        }
        self.rows.push(RowSums {
            row,
            z2: total_z2,
            t2: weighted_y.dot(&y),
            relative_error: if error2 == 0.0 { 0.0 } else { (error2 / y.dot(&y)).sqrt() },
            relative_noise: (variance.sum() / y.dot(&y)).sqrt(),
            outliers,
            non_finite: non_finite.len(),
            worst: Element { column, got: got[column], expected: y[column], z: largest.sqrt() },
        });
    }

    /// Takes in the sums over later rows.
    pub fn extend(&mut self, later: Self) {
        self.rows.extend(later.rows);
        self.has_gaps |= later.has_gaps;
        self.column_z2 += &later.column_z2;
        self.column_zt += &later.column_zt;
        self.column_t2 += &later.column_t2;
        self.column_outliers.iter_mut().zip(later.column_outliers).for_each(|(count, more)| *count += more);
        (self.bias, self.shared) = (self.bias.max(later.bias), self.shared.max(later.shared));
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
        mean_z2.sqrt() > rms_limit(t2_by_token(step).len() * self.independent)
    }

    /// The RMS of `z`, if there are enough different tokens for it to be steady.
    pub fn steady_rms(&self) -> Option<f64> {
        let mean_z2 = self.column_z2.sum() / (self.rows.len() * self.width()) as f64;
        (t2_by_token(&self.rows).len() >= 16).then(|| mean_z2.sqrt())
    }

    /// The size of the scales against the values, on the median row.
    pub fn relative_noise(&self) -> f64 {
        let mut noises: Vec<f64> = self.rows.iter().map(|sums| sums.relative_noise).collect();
        noises.sort_by(f64::total_cmp);
        noises.get(noises.len() / 2).copied().unwrap_or_default()
    }

    /// The rows that show the fault: those wrong on their own, or else those of the failing steps.
    pub fn wrong_rows(&self) -> Vec<&RowSums> {
        let is_wrong = |sums: &&RowSums| {
            sums.outliers > 0 || (sums.z2 / self.width() as f64).sqrt() > rms_limit(self.independent)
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
