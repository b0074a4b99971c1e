//! A second reading of a trace that fails, for the roundings that its quantized checkpoint intends.
//!
//! A config that asks for rounded activations does not say that the engine obeyed, so nothing is allowed up front. That
//! keeps the verdict sharp for the many engines that only dequantize the weights.

use layerdiff_core::{Allow, Rounding};
use layerdiff_judge::{Observer, Settings, affects};
use layerdiff_model::{Graph, IntendedRoundings, canonical_path};
use layerdiff_report::{CauseKind, Evidence, Fault, ModelRun};

use super::retry::is_rare;
use crate::Error;

type Judged = (Evidence, ModelRun);

/// Judges one trace again under the roundings that its checkpoint intends.
pub(super) struct QuantizedRetry<'a> {
    pub graph: &'a Graph,
    pub observer: &'a Observer<'a>,
    pub intended: IntendedRoundings,
    pub judge: &'a dyn Fn(Settings) -> Result<Judged, Error>,
}

impl QuantizedRetry<'_> {
    /// Allows the intended roundings that are found as causes of faults, and makes doubts of the faults that the others
    /// may explain. Says whether it made a doubt.
    pub fn run(&self, settings: &mut Settings, judged: &mut Judged) -> Result<bool, Error> {
        let mut notes = Vec::new();
        // One rounding may only be found once another is allowed.
        while let Some(rounding) = self.undeclared(*settings).find(|&each| is_cause(each, &judged.0)) {
            settings.allow = settings.allow.with(rounding);
            *judged = (self.judge)(*settings)?;
            let what = rounding.description();
            notes.push(format!(
                "the trace shows {what}, as the quantized checkpoint intends, so {rounding} was allowed"
            ));
        }
        let has_noise = self.doubt_if_within_noise(settings, judged)?;
        let is_clipped = self.doubt_if_calibrated(*settings, &mut judged.0);
        if judged.0.proven().next().is_some() {
            let open = self.undeclared(*settings).filter(|rounding| !rounding.is_of_weights());
            notes.extend(open.map(|rounding| advice(Allow::from_iter([rounding]))));
        }
        judged.0.warnings.extend(notes);
        Ok(has_noise || is_clipped)
    }

    fn undeclared(&self, settings: Settings) -> impl Iterator<Item = Rounding> {
        self.intended.roundings.iter().filter(move |&rounding| !settings.allow.has(rounding))
    }

    /// Faults that go away once the roundings are taken as noise become one doubt, and `settings` then allow those.
    fn doubt_if_within_noise(&self, settings: &mut Settings, judged: &mut Judged) -> Result<bool, Error> {
        // A single matmul shows how its weights were rounded, so only a span can hide that.
        let has_span = judged.0.faults.iter().any(|fault| !fault.missing_taps.is_empty());
        let open =
            Allow::from_iter(self.undeclared(*settings).filter(|each| has_span || !each.is_of_weights()));
        let is_possible =
            |fault: &Fault| self.may_stem_from(open, fault) && !is_rare(self.observer, &judged.0, fault);
        let (possible, proven): (Vec<_>, Vec<_>) = judged.0.faults.iter().cloned().partition(is_possible);
        if possible.is_empty() {
            return Ok(false);
        }
        let with_noise = Settings { allow: open.iter().fold(settings.allow, Allow::with), ..*settings };
        let mut wider = (self.judge)(with_noise)?;
        let faults = &mut wider.0.faults;
        let is_gone = |fault: &Fault| faults.iter().all(|left| left.tap != fault.tap);
        let Some(first) = possible.into_iter().find(is_gone) else { return Ok(false) };
        let kept = Vec::from_iter(proven.into_iter().filter(is_gone));
        faults.extend(kept);
        faults.sort_by_key(|fault| {
            judged.0.faults.iter().position(|old| old.tap == fault.tap).unwrap_or(usize::MAX)
        });
        faults.insert(0, Fault { doubt: Some(advice(open)), reproducer: None, ..first });
        (*settings, *judged) = (with_noise, wider);
        Ok(true)
    }

    /// Where a calibrated scale clips values, no declared rounding bounds what a healthy engine loses.
    fn doubt_if_calibrated(&self, settings: Settings, evidence: &mut Evidence) -> bool {
        const DOUBT: &str = "the checkpoint intends activations to be rounded in a way that cannot be replayed, such \
                             as under calibrated scales; record the engine with only its weights quantized";
        let may_clip = |rounding: &Rounding| self.intended.may_lose_more && !rounding.is_of_weights();
        let intended = Allow::from_iter(self.intended.roundings.iter().filter(may_clip));
        // An engine that is known to round may clip in just one layer, where an outlier is.
        let known = Allow::from_iter(intended.iter().filter(|&rounding| settings.allow.has(rounding)));
        let is_possible = |fault: &Fault| {
            self.may_stem_from(if is_rare(self.observer, evidence, fault) { known } else { intended }, fault)
        };
        let possible = Vec::from_iter(evidence.faults.iter().map(is_possible));
        for (fault, _) in evidence.faults.iter_mut().zip(&possible).filter(|&(_, &is_possible)| is_possible) {
            (fault.doubt, fault.reproducer) = (Some(DOUBT.to_owned()), None);
        }
        possible.contains(&true)
    }

    /// Whether one of `roundings` reaches the tap of a fault that no known mistake explains.
    fn may_stem_from(&self, roundings: Allow, fault: &Fault) -> bool {
        let tap = canonical_path(&fault.tap);
        let node = self.graph.nodes.iter().find(|node| node.names.contains(&tap));
        let reaches =
            |rounding| !fault.missing_taps.is_empty() || node.is_some_and(|node| affects(rounding, &node.op));
        fault.doubt.is_none()
            && !fault.rules_out_rounding()
            && fault.worst.as_ref().is_some_and(|worst| worst.got.is_finite())
            && !fault.causes.iter().any(|cause| matches!(cause.kind, CauseKind::Mistake(_)))
            && roundings.iter().any(reaches)
    }
}

fn is_cause(rounding: Rounding, evidence: &Evidence) -> bool {
    evidence
        .faults
        .iter()
        .flat_map(|fault| &fault.causes)
        .any(|cause| cause.kind == CauseKind::Rounding(rounding))
}

fn advice(roundings: Allow) -> String {
    let what = Vec::from_iter(roundings.iter().map(Rounding::description)).join(", and ");
    format!(
        "the checkpoint intends {what}; if the engine does that, pass --allow {}",
        roundings.names().join(",")
    )
}
