//! What a comparison of one case with its reference gives.

use layerdiff_report::{Cause, Fault, Symptom};
use layerdiff_trace::compare::{Differences, TapToken};

use super::Agreement;
use crate::engine::Outcome;

/// What a case gave, and how that differs from its reference. A [`BisectCase`](super::BisectCase) is its summary for the report.
#[derive(Clone, Default)]
pub(super) struct CaseDiff {
    pub got: Outcome,
    pub agreement: Agreement,
    pub differences: Differences,
    /// Whether any bit that differs fails the case.
    pub is_exact: bool,
    /// Whether greedy decoding repeats one token, and the reference does not.
    pub has_collapsed: bool,
    /// Why the case proves no fault and how to tell, if it is unclear.
    pub remedy: &'static str,
    /// A value that is wrong whatever the reference has, such as a NaN.
    pub bad_value: Option<(TapToken, f32)>,
    /// The largest difference in any logit.
    pub logit_difference: Option<f32>,
    pub judged: Option<JudgedFault>,
    /// Whether the judge has found every op right.
    pub has_passed_judge: bool,
}

impl CaseDiff {
    /// The result of an outcome that later ones are held against.
    pub fn of_reference(got: Outcome) -> Self {
        let agreement = if got.non_finite.is_some() { Agreement::Wrong } else { Agreement::Reference };
        Self { agreement, bad_value: got.non_finite.clone(), got, ..Self::default() }
    }

    /// Why the case fails, if it does.
    pub fn symptom(&self) -> Option<Symptom> {
        match (&self.bad_value, self.agreement) {
            (Some((_, value)), _) if value.is_nan() => Some(Symptom::Nan),
            (Some((_, value)), _) if value.is_infinite() => Some(Symptom::Inf),
            (_, Agreement::Wrong) if self.has_collapsed => Some(Symptom::Collapse),
            (_, Agreement::Wrong) => Some(Symptom::Mismatch),
            (_, Agreement::WithinRounding | Agreement::Unclear) if self.is_exact => Some(Symptom::Bits),
            _ => None,
        }
    }

    pub fn fails(&self) -> bool {
        self.symptom().is_some()
    }

    /// Whether a retry shows what `original` does, and not only the rounding beside it.
    pub fn is_like(&self, original: &Self) -> bool {
        self.agreement >= original.agreement.clamp(Agreement::WithinRounding, Agreement::Unclear)
    }

    /// Where the case goes wrong, or else where its bits first differ.
    pub fn location(&self) -> Option<&TapToken> {
        let divergence = self.differences.main_divergence().filter(|_| self.agreement >= Agreement::Unclear);
        let bad_value = self.bad_value.as_ref().map(|(at, _)| at);
        bad_value
            .or(divergence.map(|divergence| &divergence.at))
            .or(self.differences.first_other_bits.as_ref())
    }

    /// The judge's fault, if it is too small for the comparison to show.
    pub fn only_judged(&self) -> Option<&JudgedFault> {
        self.judged.as_ref().filter(|_| self.differences.divergences.is_empty())
    }
}

/// An op that the judge finds wrong in only one of two outcomes.
#[derive(Clone)]
pub(super) struct JudgedFault {
    pub fault: Fault,
    /// Whether that outcome is the reference.
    pub is_in_reference: bool,
}

impl JudgedFault {
    /// Puts the op and its causes into the fault of a case.
    pub fn add_to(&self, fault: &mut Fault) {
        let judged = &self.fault;
        if judged.tap != fault.tap || fault.error.is_none() {
            (fault.tap, fault.step, fault.position) = (judged.tap.clone(), judged.step, judged.position);
            (fault.error, fault.limit) = (judged.error, None);
        }
        fault.sequence = judged.sequence.filter(|_| !self.is_in_reference);
        (fault.op, fault.layer) = (judged.op.clone(), judged.layer);
        if self.is_in_reference {
            let text = "by the judge, the op is wrong in the reference case and right in this one";
            fault.causes.push(Cause::new("reference-is-wrong", text));
        }
        fault.causes.extend(judged.causes.iter().cloned());
        fault.observed.extend(judged.observed.iter().cloned());
    }
}
