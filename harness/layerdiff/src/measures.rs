//! How far one token's values are from another's, and what its logits predict.

use layerdiff_cpu::reference::softmax;
use layerdiff_cpu::simd::{fill, reduce};
use ndarray::{ArrayView1, Zip};

use crate::Token;

const TOP_TOKENS: usize = 5;

/// Sums of squares that make a relative RMS error.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Distance {
    pub error: f64,
    pub size: f64,
    pub count: usize,
}

impl Distance {
    /// Of two rows, with no slack.
    pub fn between(got: ArrayView1<f32>, expected: ArrayView1<f32>) -> Self {
        let [got, expected] = [got.as_standard_layout(), expected.as_standard_layout()];
        let [got, expected] = [&got, &expected].map(|row| row.as_slice().unwrap_or_default());
        let mut errors = vec![0.0; got.len()];
        fill(&mut errors, [got, expected], |[got, expected]| f64::from(got) - f64::from(expected));
        let error = reduce(&errors, 0.0, |error| error * error, |sum, square| sum + square);
        let size = reduce(expected, 0.0, |x| f64::from(x) * f64::from(x), |sum, square| sum + square);
        Self { error, size, count: got.len() }
    }

    /// A difference counts only as far as it passes `slack`.
    pub fn add(&mut self, got: f32, expected: f32, slack: f64) {
        let difference = (f64::from(got) - f64::from(expected)).abs();
        self.error += if difference <= slack { 0.0 } else { (difference - slack).powi(2) };
        self.size += f64::from(expected).powi(2);
        self.count += 1;
    }

    pub fn relative(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.size).sqrt().abs() }
    }
}

/// The token with the highest logit, the first of equals. NaN is never the highest.
pub(crate) fn top_token(logits: ArrayView1<f32>) -> u32 {
    let logits = logits.as_standard_layout();
    let logits = logits.as_slice().unwrap_or_default();
    let best = reduce(
        logits,
        f32::NEG_INFINITY,
        |logit| logit,
        |best, logit| if logit > best { logit } else { best },
    );
    logits.iter().position(|&logit| logit == best && best > f32::NEG_INFINITY).unwrap_or(0) as u32
}

/// The best few, best first.
pub(crate) fn top_tokens(logits: ArrayView1<f32>) -> Vec<Token> {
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
pub(crate) fn kl_divergence(trusted: ArrayView1<f32>, other: ArrayView1<f32>) -> f64 {
    let [p, q] = [trusted.mapv(f64::from), other.mapv(f64::from)].map(|logits| softmax(logits.view()));
    Zip::from(&p).and(&q).fold(0.0, |sum, &p, &q| if p > 0.0 { sum + p * (p / q).ln() } else { sum }).abs()
}
