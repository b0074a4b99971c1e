//! The scales of the causal convolution and of the gated delta rule.

use std::collections::VecDeque;

use layerdiff_core::{Conv, GatedDelta};
use layerdiff_cpu::fast::delta_step;
use layerdiff_cpu::reference::{DeltaHead, conv};
use layerdiff_cpu::simd::{add_scaled, dot_wide, vectorised};
use ndarray::parallel::prelude::*;
use ndarray::{Array1, Array2, Axis, Zip};

use super::parameters::{held_in, loading_error, loading_variance};
use super::{E, Effort, Expectation, constant_bias, flushed, square, stored};
use crate::case::Case;

/// Positions that the chunked form of the delta rule takes at once.
const CHUNK: usize = 64;
/// The latest writes that a screen takes one by one, so that its time is linear in the run's length.
const SCREENED_WRITES: usize = 8;

/// A sum of so few terms is often kept in the engine's own type, with each product rounded.
pub(super) fn expect_conv(op: &Conv, case: &Case) -> Expectation {
    let (value, precision) = (case.replay(), case.precision);
    let (u, taps) = (precision.unit_roundoff(), op.taps as f64);
    let squared = Conv { weight: op.weight.iter().map(|w| w * w).collect(), taps: op.taps };
    let per_term = square(u) * (taps + 1.0) / 2.0;
    let terms = case.inputs[0].mapv(|x| per_term * x * x + flushed(precision, x));
    let mut variance = conv(&squared, terms.view(), &case.positions());
    let loaded =
        Conv { weight: op.weight.iter().map(|&w| loading_variance(case, w) as f32).collect(), ..*op };
    if loaded.weight.iter().any(|&variance| variance > 0.0) {
        variance += &conv(&loaded, case.inputs[0].pow2().view(), &case.positions());
    }
    Zip::from(&mut variance).and(&value).for_each(|variance, &y| {
        *variance +=
            stored(precision, y) + square(u * y) * (taps - 1.0) / 2.0 + taps * square(precision.tiny() / 4.0);
    });
    Expectation::unbiased(value, variance, precision)
}

/// The state is a sum of past corrections, `S = Σ decay · correction · kᵀ`, so its errors are too.
pub(super) fn expect_delta(op: &GatedDelta, case: &Case, effort: Effort) -> Expectation {
    let (precision, positions) = (case.precision, case.positions());
    let (u, bias) = (precision.unit_roundoff(), constant_bias(case.op, precision));
    // A unit vector is rounded as a norm's result and again when it is scaled, and it meets a rounded operand.
    let relative =
        3.0 * square(u) + square(E) * (op.key_dim as f64 / 2.0 + CHUNK as f64) + 3.0 * square(bias);
    let mut value = Array2::zeros((positions.len(), op.value_width()));
    let mut variance = value.clone();
    let [values, variances] =
        [&mut value, &mut variance].map(|all| all.axis_chunks_iter_mut(Axis(1), op.value_dim));
    values.into_par_iter().zip(variances).enumerate().for_each(|(head, (mut value, mut variance))| {
        let mut state = vec![0.0; op.value_dim * op.key_dim];
        let most = if effort == Effort::Screen { SCREENED_WRITES } else { usize::MAX };
        let mut past = Past { writes: VecDeque::new(), most, older: Array1::zeros(op.value_dim), relative };
        // A checkpoint stores the rate's logarithm, so the error of rounding that is a relative one.
        let [rate_error, bias_error] = [op.rate[head].max(f32::MIN_POSITIVE).ln(), op.bias[head]]
            .map(|x| loading_error(held_in(case), x).abs());
        for position in 0..positions.last().map_or(0, |last| last + 1) {
            let inputs = [0, 1, 2].map(|input| case.inputs[input].row(position));
            let token = DeltaHead::new(op, head, inputs);
            let [correction, y] = delta_step(&token, &mut state, |x| x);
            // MLX rounds a + bias, which moves the softplus by at most that share of itself.
            let argument = inputs[2][head] + f64::from(op.bias[head]);
            let from_argument = precision.half_ulp(argument) / argument.max(1.0);
            let from_loading = 3.0 * square(rate_error + bias_error / argument.max(1.0));
            let decay_error =
                token.log_decay.abs() * (relative + square(from_argument) + from_loading).sqrt() + 4.0 * E;
            // A token with both gates closed leaves the state, and so its errors, as they were.
            if position == 0 || token.beta > 0.0 || token.log_decay < 0.0 {
                past.push(&token, &correction, decay_error, precision.tiny());
            }
            if let Ok(row) = positions.binary_search(&position) {
                let own = y.mapv(|y| stored(precision, y) + relative * y * y);
                variance.row_mut(row).assign(&(past.variance(&token.q, true) + own));
                value.row_mut(row).assign(&y);
            }
        }
    });
    Expectation { value, variance, bias: bias + E * op.key_dim as f64 / 8.0, shared: relative.sqrt() }
}

/// What one token wrote to one head's state.
struct Write {
    k: Array1<f64>,
    squared_k: Array1<f64>,
    log_decay: f64,
    /// How far `log_decay` may be off. Repeated tokens round alike, so these add up in full.
    decay_error: f64,
    squared_correction: Array1<f64>,
    correction_variance: Array1<f64>,
}

struct Past {
    writes: VecDeque<Write>,
    /// How many are kept.
    most: usize,
    /// The variance of the corrections before them, as it had decayed when the first of them came.
    older: Array1<f64>,
    /// The relative variance of a product of rounded operands.
    relative: f64,
}

impl Past {
    fn push(&mut self, token: &DeltaHead, correction: &Array1<f64>, decay_error: f64, tiny: f64) {
        let nothing = Array1::zeros(correction.len());
        if self.writes.len() == self.most
            && let Some(oldest) = self.writes.pop_front()
        {
            self.older *= (2.0 * oldest.log_decay).exp();
            self.older += &oldest.correction_variance;
        }
        self.writes.push_back(Write {
            k: token.k.clone(),
            squared_k: token.k.pow2(),
            log_decay: token.log_decay,
            decay_error,
            squared_correction: nothing.clone(),
            correction_variance: nothing,
        });
        // The correction is β·v − β·S k, whose terms may cancel.
        let written = &token.v * token.beta;
        let terms = written.pow2() + (&written - correction).pow2();
        // The rule corrects errors of earlier corrections as it does any other, so they do not feed back.
        let recalled = self.variance(&token.k, false) * square(token.beta);
        let variance = terms * self.relative + recalled + (token.v.pow2() + 1.0) * square(tiny / 4.0);
        let last = self.writes.len() - 1;
        (self.writes[last].squared_correction, self.writes[last].correction_variance) =
            (correction.pow2(), variance);
    }

    /// The variance of `S x`, with or without the errors of the corrections themselves.
    fn variance(&self, x: &Array1<f64>, with_corrections: bool) -> Array1<f64> {
        /// Past this logarithm of the decay, nothing of a write is left in f32.
        const FORGOTTEN: f64 = -104.0;
        let mut variance = Array1::zeros(self.writes[0].squared_correction.len());
        // The chunked form takes each decay as the difference of two running sums.
        let running_sum: f64 = self.writes.iter().rev().take(CHUNK).map(|write| write.log_decay).sum();
        let (mut log_decay, mut decay_error) = (0.0_f64, 0.0);
        let x2 = x.pow2();
        let (spread, sums) = (x2.sum() / x.len() as f64, variance.as_slice_mut().unwrap_or_default());
        for (age, write) in self.writes.iter().rev().enumerate() {
            let (product, squares) = vectorised(
                #[inline(always)]
                || (dot_wide(flat(x), flat(&write.k)), dot_wide(flat(&x2), flat(&write.squared_k))),
            );
            // Later writes turn an error away from its own key, so any direction may meet a share of it.
            let reach = square(product) + if age > 0 { spread } else { 0.0 };
            let of_decay = square(decay_error) + square(E * running_sum) * age.min(CHUNK) as f64;
            let of_sum = squares * (self.relative + square(E) * age as f64);
            let kept = (2.0 * log_decay).exp();
            add_scaled(sums, kept * (of_sum + reach * of_decay), [flat(&write.squared_correction)], |[x]| x);
            if with_corrections {
                add_scaled(sums, kept * reach, [flat(&write.correction_variance)], |[x]| x);
            }
            (log_decay, decay_error) = (log_decay + write.log_decay, decay_error + write.decay_error);
            if log_decay < FORGOTTEN {
                return variance;
            }
        }
        if with_corrections {
            variance.scaled_add((2.0 * log_decay).exp() * spread, &self.older);
        }
        variance
    }
}

fn flat(x: &Array1<f64>) -> &[f64] {
    x.as_slice().unwrap_or_default()
}
