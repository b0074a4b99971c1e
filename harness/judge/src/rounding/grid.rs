//! The numbers that each declared rounding leaves, and how values are rounded to them.

use layerdiff_core::Precision;
use ndarray::{Array2, ArrayView2, ArrayViewMut1, Zip, s};

/// The numbers that values are rounded to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Grid {
    /// A float with this many fraction bits, which turns subnormal below `tiny`.
    Float { bits: i32, tiny: f64, toward_zero: bool },
    /// Integers times a scale that each block takes from its largest value, which becomes `-top`.
    Blocks { length: usize, top: f64, highest: f64, scale: Precision },
    /// E4M3 times a scale that each block takes from its largest value, which becomes 448.
    Fp8Blocks { length: usize },
    /// E2M1 times a scale for each 16 values, at which the largest becomes 6. Engines round that scale to E4M3 under
    /// a calibrated factor, which no replay knows.
    Nvfp4,
    /// E2M1 times a power of two for each 32 values, at which the largest lies between 4 and 8.
    Mxfp4,
    /// MLX's codes from 0 to `highest`, times a step, plus a bias. The bias is the block's value of the largest size,
    /// and the step is stretched so that some code gives exactly zero.
    Affine { length: usize, highest: f64 },
    /// Integers times a step, at which the value of the largest size is `top` steps from zero.
    Symmetric { top: f64, extent: Extent },
    /// Integers times a step, at which the least and the largest value are `steps` apart.
    Asymmetric { steps: f64, extent: Extent },
}

/// The values that share one scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Row,
    /// A whole matrix of weights, or all rows of a step.
    Tensor,
}

/// The least and the largest of some values and zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Bounds(f64, f64);

impl Bounds {
    /// Leaves out NaN, which stands for values that were not recorded.
    pub fn of<T: Copy + Into<f64>>(values: ArrayView2<T>) -> Self {
        values.fold(Self::default(), |bounds, &x| bounds.join(Self(x.into(), x.into())))
    }

    pub fn join(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }
}

/// Values on a grid.
pub(crate) struct Rounded {
    pub values: Array2<f64>,
    /// The square of the largest error of each.
    pub spread: Array2<f64>,
    /// The square of how far from each the engines that use this grid may be: a whole step, if it lies very near a tie.
    pub ambiguity: Array2<f64>,
}

/// The values of one block, their spread and their ambiguity.
type BlockViews<'a> = [ArrayViewMut1<'a, f64>; 3];

fn is_near_tie(steps: f64) -> bool {
    /// Engines divide or multiply by a reciprocal in f32, which moves a quotient of 255 this far.
    const NEAR_TIE: f64 = 1e-4;
    (steps.fract().abs() - 0.5).abs() < NEAR_TIE
}

impl Grid {
    /// Whether it needs the bounds of a whole tensor.
    pub fn spans_tensor(self) -> bool {
        matches!(
            self,
            Self::Symmetric { extent: Extent::Tensor, .. } | Self::Asymmetric { extent: Extent::Tensor, .. }
        )
    }

    /// `x` as an engine of this `precision` rounds it. `tensor` gives the bounds of the tensor that a row is part of.
    pub fn round(self, x: &Array2<f64>, precision: Precision, tensor: impl Fn(usize) -> Bounds) -> Rounded {
        let (mut values, mut spread, mut ambiguity) =
            (x.clone(), Array2::zeros(x.dim()), Array2::zeros(x.dim()));
        let length = match self {
            Self::Blocks { length, .. } | Self::Fp8Blocks { length } | Self::Affine { length, .. } => {
                length.min(x.ncols())
            }
            Self::Nvfp4 => 16,
            Self::Mxfp4 => 32,
            Self::Float { .. } | Self::Symmetric { .. } | Self::Asymmetric { .. } => x.ncols(),
        };
        for row in 0..x.nrows() {
            let bounds =
                || if self.spans_tensor() { tensor(row) } else { Bounds::of(x.slice(s![row..=row, ..])) };
            for first in (0..x.ncols()).step_by(length) {
                let columns = s![row, first..x.ncols().min(first + length)];
                let block = [&mut values, &mut spread, &mut ambiguity].map(|all| all.slice_mut(columns));
                match self {
                    Self::Float { bits, tiny, toward_zero } => round_floats(block, bits, tiny, toward_zero),
                    Self::Blocks { top, highest, scale, .. } => round_block(block, top, highest, scale),
                    Self::Fp8Blocks { .. } => round_fp8(block),
                    Self::Nvfp4 => round_fp4(block, |largest| largest / 6.0),
                    Self::Mxfp4 => round_fp4(block, |largest| largest.log2().floor().exp2() / 4.0),
                    Self::Affine { highest, .. } => round_affine(block, highest, precision),
                    Self::Symmetric { top, .. } => {
                        let Bounds(least, largest) = bounds();
                        round_integers(block, largest.max(-least) / top, top.floor());
                    }
                    Self::Asymmetric { steps, .. } => {
                        /// PyTorch keeps the step of activations normal in f16.
                        const MIN_STEP: f64 = 6.1e-5;
                        let Bounds(least, largest) = bounds();
                        round_integers(block, ((largest - least) / steps).max(MIN_STEP), f64::INFINITY);
                    }
                }
            }
        }
        Rounded { values, spread, ambiguity }
    }
}

fn round_floats([x, spread, ambiguity]: BlockViews, bits: i32, tiny: f64, toward_zero: bool) {
    let step_of_f32 = 2_f64.powi(24 - bits);
    Zip::from(x).and(spread).and(ambiguity).for_each(|x, spread, ambiguity| {
        let step = Precision::F32.half_ulp(x.abs().max(tiny)) * step_of_f32;
        let steps = *x / step;
        // Adding 2⁵² rounds as `round_ties_even` does, which on plain x86-64 is a slow call.
        let nearest = (steps.abs() + f64::EPSILON.recip() - f64::EPSILON.recip()).copysign(steps);
        *x = step * if toward_zero { steps.trunc() } else { nearest };
        *spread = (if toward_zero { step } else { step / 2.0 }).powi(2);
        *ambiguity = if (steps - nearest).abs() == 0.5 && !toward_zero { step * step } else { 0.0 };
    });
}

/// The first value of the largest size, with its sign. `None` if all are zero.
fn largest(x: &ArrayViewMut1<f64>) -> Option<f64> {
    Some(x.fold(0.0_f64, |largest, &x| if x.abs() > largest.abs() { x } else { largest }))
        .filter(|&x| x != 0.0)
}

fn round_block([x, spread, ambiguity]: BlockViews, top: f64, highest: f64, scale: Precision) {
    let Some(largest) = largest(&x) else { return };
    let step = -largest / top;
    let stored_step = f64::from(scale.round(step as f32));
    Zip::from(x).and(spread).and(ambiguity).for_each(|x, spread, ambiguity| {
        let steps = *x / step;
        // Some engines keep the scale in f16, and some in f32.
        let from_scale = (steps * Precision::F16.half_ulp(step)).powi(2);
        *spread = from_scale + (step / 2.0).powi(2);
        *ambiguity = from_scale + if is_near_tie(steps) { step * step } else { 0.0 };
        *x = steps.round().min(highest) * stored_step;
    });
}

fn round_fp8([x, spread, ambiguity]: BlockViews) {
    let Some(largest) = largest(&x) else { return };
    let scale = largest.abs() / 448.0;
    Zip::from(x).and(spread).and(ambiguity).for_each(|x, spread, ambiguity| {
        let step = scale * Precision::F32.half_ulp((*x / scale).abs().max(1.0 / 64.0)) * 2_f64.powi(21);
        let steps = *x / step;
        *spread = (step / 2.0).powi(2);
        *ambiguity = if is_near_tie(steps) { step * step } else { 0.0 };
        *x = steps.round() * step;
    });
}

/// `scale` gives a block's scale from the size of its largest value.
fn round_fp4([x, spread, ambiguity]: BlockViews, scale: fn(f64) -> f64) {
    let Some(scale) = largest(&x).map(|largest| scale(largest.abs())) else { return };
    Zip::from(x).and(spread).and(ambiguity).for_each(|x, spread, ambiguity| {
        let step = scale * Precision::F32.half_ulp((*x / scale).abs().max(1.0)) * 2_f64.powi(23);
        let steps = *x / step;
        let rounded = (steps.round_ties_even() * step).clamp(-6.0 * scale, 6.0 * scale);
        *spread = (step / 2.0).max((*x - rounded).abs()).powi(2);
        *ambiguity = if is_near_tie(steps) { step * step } else { 0.0 };
        *x = rounded;
    });
}

fn round_affine([x, spread, ambiguity]: BlockViews, highest: f64, precision: Precision) {
    /// The step of a block whose values are all equal.
    const MIN_STEP: f64 = 1e-7;
    let (low, high) = x.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), &x| (low.min(x), high.max(x)));
    let size = ((high - low) / highest).max(MIN_STEP);
    let (edge, step) = if low.abs() > high.abs() { (low, size) } else { (high, -size) };
    let to_zero = (edge / step).round_ties_even();
    let (bias, step, is_step_ambiguous) =
        if to_zero == 0.0 { (0.0, step, false) } else { (edge, edge / to_zero, is_near_tie(edge / step)) };
    let stored_step = f64::from(precision.round(step as f32));
    Zip::from(x).and(spread).and(ambiguity).for_each(|x, spread, ambiguity| {
        let steps = (*x - bias) / step;
        let code = steps.round_ties_even().clamp(0.0, highest);
        // A kernel may round the product and the sum, or take the bias out of its loop and round neither.
        let (product, value) = (code * stored_step, code * stored_step + bias);
        let decoded = precision.half_ulp(product).powi(2) + precision.half_ulp(value).powi(2);
        // Stretching the step leaves the far end of the block more than half a step away.
        let distance = (steps - code).abs().max(0.5) * step;
        *spread = decoded + (code * precision.half_ulp(step)).powi(2) + distance * distance;
        let from_step = (code * Precision::F32.half_ulp(step)).powi(2);
        *ambiguity =
            decoded + from_step + if is_step_ambiguous || is_near_tie(steps) { step * step } else { 0.0 };
        *x = value;
    });
}

/// Rounds to multiples of `step`, of which none is more than `highest` steps above zero.
fn round_integers([x, spread, ambiguity]: BlockViews, step: f64, highest: f64) {
    if step == 0.0 {
        return;
    }
    Zip::from(x).and(spread).and(ambiguity).for_each(|x, spread, ambiguity| {
        let steps = *x / step;
        *spread = (step / 2.0).powi(2);
        *ambiguity = if is_near_tie(steps) && steps < highest { step * step } else { 0.0 };
        *x = steps.round_ties_even().min(highest) * step;
    });
}
