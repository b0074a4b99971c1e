//! What logits predict, and the masks that engines put in them.

use std::collections::BTreeSet;

use layerdiff_cpu::reference::softmax;
use layerdiff_cpu::simd::reduce;
use layerdiff_report::Token;
use ndarray::{ArrayView1, Zip};

use crate::distance::contiguous;
use crate::{StepTensor, Values};

/// The name of the tap that holds them.
pub const LOGITS: &str = "logits";
/// The name of the tap that holds their log-softmax.
pub const LOGPROBS: &str = "logprobs";
const TOP_TOKENS: usize = 5;
/// A logit this low is a mask, if none of the others is past [`MAX_LOGIT`]. bf16 holds −10,000 as −9,984.
const MASK: f32 = -9000.0;
const MAX_LOGIT: f32 = 1000.0;

/// If `name` is the logits, `tensor` with −∞ for each finite mask. Beside a mask of −1e9, no error would count.
pub(crate) fn with_infinite_masks(name: &str, tensor: StepTensor) -> StepTensor {
    let (LOGITS, Values::Whole(precision, bytes)) = (name, &tensor.values) else { return tensor };
    let (mut values, mut has_masks) = (precision.decode(bytes), false);
    for row in values.chunks_mut(tensor.width.max(1)) {
        let is_mask = |logit: &f32| (f32::MIN..=MASK).contains(logit);
        if row.iter().any(is_mask)
            && row.iter().all(|&logit| logit <= MASK || logit.abs() < MAX_LOGIT)
            && row.iter().any(|&logit| logit > MASK)
        {
            row.iter_mut().filter(|logit| is_mask(logit)).for_each(|logit| *logit = f32::NEG_INFINITY);
            has_masks = true;
        }
    }
    if has_masks {
        StepTensor { values: Values::Whole(*precision, precision.encode(&values).into()), ..tensor }
    } else {
        tensor
    }
}

/// Whether logits favour no token, or are the same after each of `tokens` though those differ. Runs with such logits
/// agree whatever is wrong.
pub fn are_constant(logits: &[StepTensor], tokens: &[u32]) -> bool {
    let mut rows = logits.iter().flat_map(|tensor| tensor.rows.clone().map(|row| tensor.row(row).values));
    let Some(first) = rows.next() else { return false };
    let is_flat = |row: &[f32]| row.len() > 1 && row.iter().all(|&logit| logit == row[0]);
    let fed = BTreeSet::from_iter(
        logits.iter().flat_map(|tensor| tensor.rows.clone()).filter_map(|row| tokens.get(row)),
    );
    if is_flat(&first) {
        rows.all(|row| is_flat(&row))
    } else {
        fed.len() > 1 && rows.all(|row| row == first)
    }
}

/// The token with the highest logit, the first of equals. NaN is never the highest.
pub fn top_token(logits: ArrayView1<f32>) -> u32 {
    let logits = contiguous(logits);
    let best = reduce(
        &logits,
        f32::NEG_INFINITY,
        |logit| logit,
        |best, logit| if logit > best { logit } else { best },
    );
    logits.iter().position(|&logit| logit == best && best > f32::NEG_INFINITY).unwrap_or(0) as u32
}

/// The few most likely tokens, best first.
pub fn top_tokens(logits: ArrayView1<f32>) -> Vec<Token> {
    let mut left = logits.to_owned();
    let take_best = |_| {
        let id = top_token(left.view());
        left[id as usize] = f32::NEG_INFINITY;
        Token { id, text: None, logit: logits[id as usize] }
    };
    let mut top = Vec::from_iter((0..TOP_TOKENS.min(logits.len())).map(take_best));
    // Where only NaN is left, token 0 would come again and again.
    top.dedup_by_key(|token| token.id);
    top
}

/// KL(trusted ‖ other) of two rows of logits, in nats.
pub fn kl_divergence(trusted: ArrayView1<f32>, other: ArrayView1<f32>) -> f64 {
    let [p, q] = [trusted.mapv(f64::from), other.mapv(f64::from)].map(|logits| softmax(logits.view()));
    Zip::from(&p).and(&q).fold(0.0, |sum, &p, &q| if p > 0.0 { sum + p * (p / q).ln() } else { sum }).abs()
}
