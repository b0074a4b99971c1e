//! What a comparison of two outcomes gives.

use layerdiff_report::Fault;

use super::Agreement;
use crate::diff::itself::Contrast;
use crate::engine::{Outcome, Place};

/// How one outcome differs from another.
#[derive(Clone, Default)]
pub(super) struct Finding {
    pub agreement: Agreement,
    pub contrast: Contrast,
    pub non_finite: Option<(Place, f32)>,
    pub logit_difference: Option<f32>,
    /// The op that the judge finds wrong on one side only, and whether that is the reference's side.
    pub judged: Option<(Fault, bool)>,
    /// Whether the judge has found every op right.
    pub is_cleared: bool,
}

impl Finding {
    /// Of an outcome that later ones are held against.
    pub fn alone(outcome: &Outcome) -> Self {
        let agreement = if outcome.non_finite.is_some() { Agreement::Wrong } else { Agreement::Reference };
        Self { agreement, non_finite: outcome.non_finite.clone(), ..Self::default() }
    }

    /// Of something that is wrong at `place` with no comparison. `value` is what it holds there.
    pub fn wrong_at(place: Place, value: f32) -> Self {
        Self { agreement: Agreement::Wrong, non_finite: Some((place, value)), ..Self::default() }
    }

    /// Whether a retry shows what `original` does, and not only the rounding beside it.
    pub fn is_like(&self, original: &Self) -> bool {
        self.agreement >= original.agreement.clamp(Agreement::WithinRounding, Agreement::Unclear)
    }

    pub fn place(&self) -> Option<&Place> {
        let leap = self.contrast.leap.as_ref().filter(|_| self.agreement >= Agreement::Unclear);
        let non_finite = self.non_finite.as_ref().map(|(place, _)| place);
        non_finite.or(leap.map(|leap| &leap.place)).or(self.contrast.first.as_ref())
    }
}
