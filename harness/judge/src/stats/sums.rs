//! The sums over one row's elements. Every judged element passes through here, so the loops are vectorised by hand.

use std::cmp::Ordering;

use layerdiff_core::Row;
use layerdiff_cpu::simd::fill;
use layerdiff_trace::Distance;
use pulp::{Arch, Scalar, Simd, WithSimd};

use crate::stats::limits::Z_LIMIT;

/// One element, against what was expected.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Element {
    pub column: usize,
    pub got: f32,
    pub expected: f64,
    /// `|z|`, infinite where the engine's value is not finite.
    pub z: f64,
}

impl Element {
    /// Orders elements as a person would: a NaN or an infinity is the worst, then outliers by the size of their errors,
    /// and then the others by `|z|`.
    pub fn compare(&self, other: &Self) -> Ordering {
        let rank = |each: &Self| match each.z {
            _ if !each.got.is_finite() => (2, 0.0),
            z if z > Z_LIMIT => (1, (f64::from(each.got) - each.expected).abs()),
            z => (0, z),
        };
        let (a, b) = (rank(self), rank(other));
        a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))
    }
}

/// The sums over the elements of one row.
#[derive(Clone, Debug)]
pub(crate) struct RowSums {
    pub row: Row,
    pub z2: f64,
    pub t2: f64,
    distance: Distance,
    /// Elements past [`Z_LIMIT`], those that are not finite included.
    pub outliers: usize,
    pub non_finite: usize,
    /// The element with the largest `|z|`. That is often a value near zero.
    pub worst: Element,
    /// Of the outliers, the one with the largest error, which is the one that a person would pick. Without any, `worst`.
    pub farthest: Element,
}

/// The sums over each column's elements.
#[derive(Clone, Debug)]
pub(crate) struct ColumnSums {
    pub z2: Vec<f64>,
    pub zt: Vec<f64>,
    pub t2: Vec<f64>,
    pub outliers: Vec<usize>,
}

impl RowSums {
    /// Sums one row, and adds it to `columns`. `None` if what is expected of it is not finite.
    ///
    /// `errors` is scratch space for one row.
    pub fn of(
        row: Row,
        got: &[f32],
        [y, variance]: [&[f64]; 2],
        errors: &mut [f64],
        columns: &mut ColumnSums,
    ) -> Option<Self> {
        fill(errors, [got], |[got]| f64::from(got));
        let [mut error2, expected2, total_variance] = Arch::new().dispatch(Sizes { errors, y, variance });
        if !(expected2 + total_variance).is_finite() {
            return None;
        }
        let mut non_finite = Vec::new();
        if !error2.is_finite() {
            non_finite.extend((0..got.len()).filter(|&column| !got[column].is_finite()));
            non_finite.iter().for_each(|&column| errors[column] = 0.0);
            error2 = errors.iter().map(|error| error * error).sum();
        }
        let sums = [&mut columns.z2[..], &mut columns.zt[..], &mut columns.t2[..]];
        let RowTotals { z2, t2, largest, column } =
            Arch::new().dispatch(WeightedSums { errors, y, variance, sums });
        let (largest, column) = non_finite.first().map_or((largest, column), |&first| (f64::INFINITY, first));

        let worst = Element { column, got: got[column], expected: y[column], z: largest.sqrt() };
        let (mut outliers, mut farthest) = (0, worst);
        if largest > Z_LIMIT * Z_LIMIT {
            let is_far = |&at: &usize| errors[at] * errors[at] * variance[at].recip() > Z_LIMIT * Z_LIMIT;
            for at in (0..got.len()).filter(is_far).chain(non_finite.iter().copied()) {
                (columns.outliers[at], outliers) = (columns.outliers[at] + 1, outliers + 1);
                let z = errors[at].abs() / variance[at].sqrt();
                let own = Element { column: at, got: got[at], expected: y[at], z };
                farthest = if own.compare(&farthest).is_gt() { own } else { farthest };
            }
        }
        let distance = Distance { squared_error: error2, squared_size: expected2 };
        Some(Self { row, z2, t2, distance, outliers, non_finite: non_finite.len(), worst, farthest })
    }

    /// Takes in the sums over the columns from `first` on.
    pub fn widen(&mut self, more: &Self, first: usize) {
        self.z2 += more.z2;
        self.t2 += more.t2;
        self.distance += more.distance;
        self.outliers += more.outliers;
        self.non_finite += more.non_finite;
        if more.worst.z > self.worst.z {
            self.worst = Element { column: first + more.worst.column, ..more.worst };
        }
        if more.farthest.compare(&self.farthest).is_gt() {
            self.farthest = Element { column: first + more.farthest.column, ..more.farthest };
        }
    }

    /// The norm of the errors over the norm of the expected values.
    pub fn relative_error(&self) -> f64 {
        self.distance.relative()
    }
}

/// Turns the engine's values into `errors`, and sums their squares, those of `y`, and `variance`.
struct Sizes<'a> {
    errors: &'a mut [f64],
    y: &'a [f64],
    variance: &'a [f64],
}

impl WithSimd for Sizes<'_> {
    type Output = [f64; 3];

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> [f64; 3] {
        #[inline(always)]
        fn sums<S: Simd>(simd: S, errors: &mut [S::f64s], y: &[S::f64s], variance: &[S::f64s]) -> [f64; 3] {
            let [mut error2, mut y2, mut total] = [simd.splat_f64s(0.0); 3];
            for ((error, &y), &variance) in errors.iter_mut().zip(y).zip(variance) {
                *error = simd.sub_f64s(*error, y);
                error2 = simd.add_f64s(error2, simd.mul_f64s(*error, *error));
                (y2, total) = (simd.add_f64s(y2, simd.mul_f64s(y, y)), simd.add_f64s(total, variance));
            }
            [simd.reduce_sum_f64s(error2), simd.reduce_sum_f64s(y2), simd.reduce_sum_f64s(total)]
        }
        let (errors, y, variance) =
            (S::as_mut_simd_f64s(self.errors), S::as_simd_f64s(self.y), S::as_simd_f64s(self.variance));
        let (most, rest) = (sums(simd, errors.0, y.0, variance.0), sums(Scalar, errors.1, y.1, variance.1));
        [most[0] + rest[0], most[1] + rest[1], most[2] + rest[2]]
    }
}

/// Sums `z²` and `t²`, finds the largest `z²`, and adds `z²`, `z·t` and `t²` to the columns' `sums`.
struct WeightedSums<'a> {
    errors: &'a [f64],
    y: &'a [f64],
    variance: &'a [f64],
    sums: [&'a mut [f64]; 3],
}

struct RowTotals {
    z2: f64,
    t2: f64,
    largest: f64,
    /// The first column whose `z²` is the largest.
    column: usize,
}

impl WithSimd for WeightedSums<'_> {
    type Output = RowTotals;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> RowTotals {
        let (errors, y, variance) =
            (S::as_simd_f64s(self.errors), S::as_simd_f64s(self.y), S::as_simd_f64s(self.variance));
        let [z2, zt, t2] = self.sums.map(S::as_mut_simd_f64s);
        let most = weigh(simd, [errors.0, y.0, variance.0], [z2.0, zt.0, t2.0]);
        let mut rest = weigh(Scalar, [errors.1, y.1, variance.1], [z2.1, zt.1, t2.1]);
        rest.column += self.y.len() - y.1.len();
        let (z2, t2) = (most.z2 + rest.z2, most.t2 + rest.t2);
        RowTotals { z2, t2, ..if rest.largest > most.largest { rest } else { most } }
    }
}

#[inline(always)]
fn weigh<S: Simd>(simd: S, [errors, y, variance]: [&[S::f64s]; 3], sums: [&mut [S::f64s]; 3]) -> RowTotals {
    const LANES: [f64; 8] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    let (one, step) = (simd.splat_f64s(1.0), simd.splat_f64s(S::F64_LANES as f64));
    let [mut total_z2, mut total_t2, mut largest, mut place] = [simd.splat_f64s(0.0); 4];
    let (mut column, [by_z2, by_zt, by_t2]) = (simd.partial_load_f64s(&LANES[..S::F64_LANES]), sums);
    for at in 0..errors.len() {
        let (error, y, weight) = (errors[at], y[at], simd.div_f64s(one, variance[at]));
        let (z2, weighted_y) = (simd.mul_f64s(simd.mul_f64s(error, error), weight), simd.mul_f64s(weight, y));
        let t2 = simd.mul_f64s(weighted_y, y);
        by_z2[at] = simd.add_f64s(by_z2[at], z2);
        by_zt[at] = simd.add_f64s(by_zt[at], simd.mul_f64s(weighted_y, error));
        by_t2[at] = simd.add_f64s(by_t2[at], t2);
        (total_z2, total_t2) = (simd.add_f64s(total_z2, z2), simd.add_f64s(total_t2, t2));
        let is_larger = simd.greater_than_f64s(z2, largest);
        (largest, place) =
            (simd.select_f64s(is_larger, z2, largest), simd.select_f64s(is_larger, column, place));
        column = simd.add_f64s(column, step);
    }
    let most = simd.reduce_max_f64s(largest);
    let is_less = simd.less_than_f64s(largest, simd.splat_f64s(most));
    RowTotals {
        z2: simd.reduce_sum_f64s(total_z2),
        t2: simd.reduce_sum_f64s(total_t2),
        largest: most,
        column: simd.reduce_min_f64s(simd.select_f64s(is_less, simd.splat_f64s(f64::MAX), place)) as usize,
    }
}
