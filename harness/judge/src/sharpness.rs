//! Looks for attention whose scores are all too large or too small, where no single error shows it.
//!
//! Scores in the tens, as Gemma 4 has them, are rounded so coarsely in 16 bits that a factor on them hides within each
//! element's scale. But rounding moves each query's weights at random, and a factor moves them all one way.

use layerdiff_core::{Attention, Op, Precision};
use ndarray::Zip;

use crate::examine::{Subject, varied};
use crate::reading::Reading;
use crate::scale::Effort;

/// Rows that are looked at, which bounds the cost.
const MAX_ROWS: usize = 32;
/// The change in the scores over which the result's response is measured.
const STEP: f64 = 1.0 / 8.0;
/// A healthy kernel shows a small factor too: it may round its constants, and noisy scores flatten the weights.
const MIN_CHANGE: f64 = 0.02;
/// Past this standard error, scores are so noisy that the result no longer follows them linearly.
const MAX_STANDARD_ERROR: f64 = 0.1;
/// How many standard errors the change must reach.
const Z_LIMIT: f64 = 4.0;

/// The relative change in all scores that the errors of a 16-bit attention op follow, if it is more than chance.
pub(crate) fn change(subject: &Subject) -> Option<f64> {
    let operands = &subject.operands;
    let Op::Attention(op) = operands.op else { return None };
    if operands.precision == Precision::F32 || subject.inherited.is_some() {
        return None;
    }
    // With the errors e, their scales s and the response d to a factor, these are Σed/s² and Σd²/s².
    let (mut along, mut total) = (0.0, 0.0);
    for case in operands.cases(&varied(&subject.rows, MAX_ROWS)).map(|case| Reading::Allowed.apply(case)) {
        let (got, right) = (case.rows_of(&subject.got), subject.expect(&case, 0, Effort::Fast));
        let [flatter, sharper] = [-STEP, STEP].map(|change| {
            case.replay_as(&Op::Attention(Attention { scale: op.scale * change.exp(), ..*op }))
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
    let (change, standard_error) = (along / total, (op.head_dim as f64 / 3.0 / total).sqrt());
    (standard_error < MAX_STANDARD_ERROR && change.abs() > MIN_CHANGE + Z_LIMIT * standard_error)
        .then_some(change)
}
