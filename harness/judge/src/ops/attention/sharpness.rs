//! Looks for attention whose scores are all too large or too small, where no single error shows it.
//!
//! Scores in the tens, as Gemma 4 has them, are rounded so coarsely in 16 bits that a factor on them hides within each
//! element's scale. But rounding moves each query's weights at random, and a factor moves them all one way.

use layerdiff_core::{GeneralAttention, Op, Precision};
use ndarray::Zip;

use crate::ops::shared::Sampler;

/// Rows that are looked at, which bounds the cost.
const MAX_ROWS: usize = 32;
/// The change in the scores over which the result's response is measured.
const STEP: f64 = 1.0 / 8.0;
/// A healthy kernel shows a small factor too: it may round its constants, and noisy scores flatten the weights.
const MIN_CHANGE: f64 = 0.02;
/// Past this standard error, scores are so noisy that the result no longer follows them linearly.
const MAX_STANDARD_ERROR: f64 = 0.1;
/// How many standard errors the change must reach.
const STANDARD_ERRORS: f64 = 4.0;

/// Fits a relative change in all scores to the errors of a 16-bit attention op, and says so if it is more than chance.
pub(super) fn check(op: &GeneralAttention, finest: Precision, sample: Sampler) -> Option<String> {
    if finest == Precision::F32 {
        return None;
    }
    // With the errors e, their scales s and the response d to a factor, these are Σed/s² and Σd²/s².
    let (mut along, mut total) = (0.0, 0.0);
    for (piece, got) in sample(MAX_ROWS) {
        let right = super::scale::expect(op, &piece);
        let [flatter, sharper] = [-STEP, STEP].map(|change| {
            piece.replay_fast_as(&Op::GeneralAttention(GeneralAttention {
                scale: op.scale * change.exp(),
                ..op.clone()
            }))
        });
        let response = (sharper - flatter) / (2.0 * STEP);
        Zip::from(&got).and(&right.value).and(&right.variance).and(&response).for_each(
            |got, y, variance, d| {
                if *variance > 0.0 {
                    (along, total) = (along + (got - y) * d / variance, total + d * d / variance);
                }
            },
        );
    }
    // The errors of one head may all stem from one score, and a scale is √3 standard deviations.
    let (change, standard_error) = (along / total, (op.value_dim as f64 / 3.0 / total).sqrt());
    let side = if change > 0.0 { "sharp" } else { "flat" };
    (standard_error < MAX_STANDARD_ERROR && change.abs() > MIN_CHANGE + STANDARD_ERRORS * standard_error)
        .then(|| format!("the weights of the keys are too {side} on the whole, which is more than chance"))
}
