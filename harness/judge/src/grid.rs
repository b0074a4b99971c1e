//! The numbers that each declared rounding leaves, and how values are rounded to them.

use layerdiff_core::Precision;
use ndarray::{Array2, ArrayViewMut1, Axis, Zip};

use crate::rounding::Rounding;

/// The numbers that values are rounded to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Grid {
    /// A float with this many fraction bits, which turns subnormal below `tiny`.
    Float { bits: i32, tiny: f64, toward_zero: bool },
    /// Integers times a scale that each block takes from its largest value, which becomes `-top`.
    Blocks { length: usize, top: f64, highest: f64, scale: Precision },
    /// E4M3 times a scale that each block takes from its largest value, which becomes 448.
    Fp8Blocks { length: usize },
}

const fn float(bits: i32, tiny: f64) -> Grid {
    Grid::Float { bits, tiny, toward_zero: false }
}

const fn int8(length: usize, scale: Precision) -> Grid {
    Grid::Blocks { length, top: 127.0, highest: 127.0, scale }
}

const F32_TINY: f64 = f32::MIN_POSITIVE as f64;

/// The ways in which engines are known to do a rounding. The last is the coarsest.
pub(crate) fn grids(rounding: Rounding) -> Vec<Grid> {
    match rounding {
        Rounding::F16Cache | Rounding::F16Attention | Rounding::F16Activations => {
            vec![float(10, Precision::F16.tiny())]
        }
        Rounding::Tf32 => {
            vec![float(10, F32_TINY), Grid::Float { bits: 10, tiny: F32_TINY, toward_zero: true }]
        }
        Rounding::Bf16Cache | Rounding::Bf16Activations => vec![float(7, F32_TINY)],
        Rounding::Fp8Cache => vec![float(3, 1.0 / 64.0)],
        Rounding::Int8Cache => vec![int8(32, Precision::F16)],
        Rounding::Int4Cache => {
            vec![Grid::Blocks { length: 32, top: 8.0, highest: 7.0, scale: Precision::F16 }]
        }
        // ggml's Q8_0 and Q8_1, groups of 128, ggml's Q8_K, and one scale a token.
        Rounding::Int8Activations => {
            let [f32, f16, _] = Precision::ALL;
            vec![int8(32, f16), int8(128, f32), int8(256, f32), int8(usize::MAX, f32)]
        }
        Rounding::Fp8Activations => [128, usize::MAX].map(|length| Grid::Fp8Blocks { length }).into(),
        _ => Vec::new(),
    }
}

impl Grid {
    /// The rounded values; the square of the largest error of each; and the square of the step for each
    /// that lies so near a tie that healthy engines round it either way.
    pub fn round(self, x: &Array2<f64>) -> (Array2<f64>, Array2<f64>, Array2<f64>) {
        let (mut rounded, mut spread, mut doubt) =
            (x.clone(), Array2::zeros(x.dim()), Array2::zeros(x.dim()));
        match self {
            Self::Float { bits, tiny, toward_zero } => {
                let step_of_f32 = 2_f64.powi(24 - bits);
                Zip::from(&mut rounded).and(&mut spread).and(&mut doubt).for_each(|x, spread, doubt| {
                    let step = Precision::F32.half_ulp(x.abs().max(tiny)) * step_of_f32;
                    let steps = *x / step;
                    *x = step * if toward_zero { steps.trunc() } else { steps.round_ties_even() };
                    *spread = (if toward_zero { step } else { step / 2.0 }).powi(2);
                    *doubt = if steps.fract().abs() == 0.5 && !toward_zero { step * step } else { 0.0 };
                });
            }
            Self::Blocks { length, .. } | Self::Fp8Blocks { length } => {
                Zip::from(rounded.rows_mut()).and(spread.rows_mut()).and(doubt.rows_mut()).for_each(
                    |mut x, mut spread, mut doubt| {
                        let length = length.min(x.len());
                        let [x, spread, doubt] = [&mut x, &mut spread, &mut doubt]
                            .map(|row| row.axis_chunks_iter_mut(Axis(0), length));
                        x.zip(spread)
                            .zip(doubt)
                            .for_each(|((x, spread), doubt)| self.round_block(x, spread, doubt));
                    },
                );
            }
        }
        (rounded, spread, doubt)
    }

    fn round_block(self, x: ArrayViewMut1<f64>, spread: ArrayViewMut1<f64>, doubt: ArrayViewMut1<f64>) {
        /// Engines divide or multiply by a reciprocal in f32, which moves a quotient of 127 this far.
        const NEAR_TIE: f64 = 1e-4;
        let is_near_tie = |steps: f64| (steps.fract().abs() - 0.5).abs() < NEAR_TIE;
        let largest = x.fold(0.0_f64, |largest, &x| if x.abs() > largest.abs() { x } else { largest });
        if largest == 0.0 {
            return;
        }
        let Self::Blocks { top, highest, scale, .. } = self else {
            let scale = largest.abs() / 448.0;
            return Zip::from(x).and(spread).and(doubt).for_each(|x, spread, doubt| {
                let step =
                    scale * Precision::F32.half_ulp((*x / scale).abs().max(1.0 / 64.0)) * 2_f64.powi(21);
                let steps = *x / step;
                *spread = (step / 2.0).powi(2);
                *doubt = if is_near_tie(steps) { step * step } else { 0.0 };
                *x = steps.round() * step;
            });
        };
        let step = -largest / top;
        let stored_step = f64::from(scale.round(step as f32));
        Zip::from(x).and(spread).and(doubt).for_each(|x, spread, doubt| {
            let steps = *x / step;
            // Some engines keep the scale in f16, and some in f32.
            let from_scale = (steps * Precision::F16.half_ulp(step)).powi(2);
            *spread = from_scale + (step / 2.0).powi(2);
            *doubt = from_scale + if is_near_tie(steps) { step * step } else { 0.0 };
            *x = steps.round().min(highest) * stored_step;
        });
    }
}
