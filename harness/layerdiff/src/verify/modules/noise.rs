//! How far the parts of a form that lie outside its op can move a healthy result.

use layerdiff_core::{Op, Precision, RmsNorm};
use ndarray::{Array2, Zip, aview1};

use super::form::Form;
use super::restated::Restated;

impl Restated<'_> {
    /// The variance that a healthy engine's roundings outside the op add to the op's result.
    pub fn noise(&self, x: Option<&Array2<f64>>, precision: Precision) -> Option<Array2<f32>> {
        let (y, u) = (&self.values.output.values, precision.unit_roundoff());
        let relative = |error: &dyn Fn(f64) -> f64| y.mapv(|y| error(y.into()).powi(2));
        let variance = match (self.form, &self.op, x) {
            (Form::Tokens { scale: 1.0 }, ..) => return None,
            (Form::Tokens { scale }, ..) => relative(&|y| 2.0 * precision.half_ulp(y) / f64::from(scale)),
            // A division, tanh and a product each round, and the inverse of tanh magnifies that.
            (Form::SoftCapped { cap }, ..) => relative(&|y| 4.0 * u * y / (1.0 - (y / cap).powi(2))),
            (Form::Norm { is_centred, .. }, Op::RmsNorm(op), Some(x)) => {
                self.norm_noise(op, x, is_centred, precision)?
            }
            _ => return None,
        };
        Some(variance.mapv(|variance| if variance.is_finite() { variance as f32 } else { 0.0 }))
    }

    fn norm_noise(
        &self,
        op: &RmsNorm,
        x: &Array2<f64>,
        is_centred: bool,
        to: Precision,
    ) -> Option<Array2<f64>> {
        let weight_errors = aview1(&op.weight).mapv(|w| f64::from(to.round(w) - w));
        if !is_centred && self.shift.is_none() && weight_errors.iter().all(|&error| error == 0.0) {
            return None;
        }
        let (length, mut variance) = (op.weight.len(), self.centred(x.clone()));
        let sum_error = Precision::F32.unit_roundoff() * (4.0 + (length as f64).sqrt());
        Zip::from(variance.exact_chunks_mut((1, length))).and(x.exact_chunks((1, length))).for_each(
            |mut run, x| {
                let mean = if is_centred { x.sum() / length as f64 } else { 0.0 };
                let (spread, size) =
                    (run.pow2().sum() / length as f64 + op.eps, x.pow2().sum() / length as f64);
                for (((slot, &x), &w), weight_error) in
                    run.iter_mut().zip(x).zip(op.weight.iter()).zip(&weight_errors)
                {
                    // The mean is a rounded sum, the variance may be E[x²] − mean², and a fused add and norm sees
                    // its input unrounded. All three are relative to the input before its mean is taken off.
                    let cancelled = sum_error.powi(2) * (size + (*slot * mean * mean / spread).powi(2));
                    let centring = if is_centred { cancelled + to.half_ulp(x).powi(2) } else { 0.0 };
                    *slot = ((*slot * weight_error).powi(2) + f64::from(w).powi(2) * centring) / spread;
                }
            },
        );
        if let Some(shift) = &self.shift {
            Zip::from(&mut variance).and(&self.values.output.values).and_broadcast(shift).for_each(
                |variance, &y, &b| {
                    *variance += to.half_ulp(y.into()).powi(2) + to.half_ulp(b).powi(2);
                },
            );
        }
        Some(variance)
    }
}
