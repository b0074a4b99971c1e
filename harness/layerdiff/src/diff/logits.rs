//! What two runs' logits predict.

use std::collections::BTreeSet;

use layerdiff_trace::{Slab, Values};
use ndarray::ArrayView1;
use serde::Serialize;

use super::align::Pair;
use super::measure::Sides;
use crate::Token;
use crate::engine::LOGITS;
use crate::measures::{kl_divergence, top_token, top_tokens};

/// A logit this low is a mask, if none of the others is past [`LARGEST_LOGIT`]. bf16 holds −10,000 as −9,984.
const MASK: f32 = -9000.0;
const LARGEST_LOGIT: f32 = 1000.0;

/// If `name` is the logits, `slab` with −∞ for each finite mask. Beside a mask of −1e9, no error would count.
pub(crate) fn with_infinite_masks(name: &str, slab: Slab) -> Slab {
    let (LOGITS, Values::Whole(precision, bytes)) = (name, &slab.values) else { return slab };
    let (mut values, mut has_masks) = (precision.decode(bytes), false);
    for row in values.chunks_mut(slab.width.max(1)) {
        let is_mask = |logit: &f32| (f32::MIN..=MASK).contains(logit);
        if row.iter().any(is_mask)
            && row.iter().all(|&logit| logit <= MASK || logit.abs() < LARGEST_LOGIT)
            && row.iter().any(|&logit| logit > MASK)
        {
            row.iter_mut().filter(|logit| is_mask(logit)).for_each(|logit| *logit = f32::NEG_INFINITY);
            has_masks = true;
        }
    }
    if has_masks {
        Slab { values: Values::Whole(*precision, precision.encode(&values).into()), ..slab }
    } else {
        slab
    }
}

/// Whether logits favour no token, or are the same after each of `tokens` though those differ. Runs with such logits
/// agree whatever is wrong.
pub(crate) fn are_constant(logits: &[Slab], tokens: &[u32]) -> bool {
    let mut rows = logits.iter().flat_map(|slab| slab.rows.clone().map(|row| slab.row(row).values));
    let Some(first) = rows.next() else { return false };
    let is_flat = |row: &[f32]| row.len() > 1 && row.iter().all(|&logit| logit == row[0]);
    let fed = BTreeSet::from_iter(
        logits.iter().flat_map(|slab| slab.rows.clone()).filter_map(|row| tokens.get(row)),
    );
    if is_flat(&first) {
        rows.all(|row| is_flat(&row))
    } else {
        fed.len() > 1 && rows.all(|row| row == first)
    }
}

/// How far two runs' predictions agree. It does not decide the verdict.
#[derive(Clone, Debug, Serialize)]
pub struct LogitsAgreement {
    /// The last position at which both runs have whole logits.
    pub position: usize,
    /// The trusted run's best tokens there.
    pub trusted_top: Vec<Token>,
    /// The other run's.
    pub top: Vec<Token>,
    /// KL(trusted ‖ other) there, in nats.
    pub kl: f64,
    /// The highest KL at any position.
    pub worst_kl: f64,
    /// Of the positions with logits, how many have the same best token, and how many there are.
    pub agreement: (usize, usize),
}

pub(super) fn agreement(sides: &Sides, pairs: &[Pair]) -> Option<LogitsAgreement> {
    let whole = |&pair: &Pair| {
        let rows = sides.rows(pair).filter(|rows| rows.iter().all(|row| row.columns.is_none()))?;
        Some((pair.position, rows.map(|row| row.values)))
    };
    let (mut agreed, mut all, mut worst_kl, mut last) = (0, 0, 0.0_f64, None);
    for (position, rows) in pairs.iter().filter_map(whole) {
        let [trusted, other] = rows.each_ref().map(ArrayView1::from);
        let kl = kl_divergence(trusted, other);
        (agreed, all) = (agreed + usize::from(top_token(trusted) == top_token(other)), all + 1);
        (worst_kl, last) = (worst_kl.max(kl), Some((position, kl, rows)));
    }
    let (position, kl, rows) = last?;
    let [trusted_top, top] = rows.each_ref().map(|row| top_tokens(row.into()));
    Some(LogitsAgreement { position, trusted_top, top, kl, worst_kl, agreement: (agreed, all) })
}
