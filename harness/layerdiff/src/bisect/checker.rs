//! What every bisection does with a case: compare it with its reference, list it, and report its fault.

use layerdiff_core::Allow;
use layerdiff_report::wording::figure;
use layerdiff_report::{BisectStage, Cause, Evidence, Fault, Gap, Token, op_by_name};
use layerdiff_trace::compare::{Caveat, Differences, DivergenceKind, Doubt, NoiseFloor, TapToken};
use layerdiff_trace::logits::{LOGITS, are_constant, top_tokens};
use ndarray::aview1;

use super::case_diff::CaseDiff;
use super::{Agreement, Bisect, BisectCase, BisectInput, BisectReport, BisectRun, Symptom};
use crate::draft::common_start;
use crate::engine::{Outcome, Session};
use crate::{EngineError, Error};

/// The tokens that the judge may replay for one engine.
const JUDGE_BUDGET: usize = 4096;

/// What a part of a bisection gives.
pub(super) type EngineResult<T = ()> = Result<T, EngineError>;

/// The stage at which something goes wrong, and what it depends on.
pub(super) type Explanation = (BisectStage, Cause);

/// One bisection of one engine, in progress. A case is one way to run some tokens, and its reference is the plainest.
pub(super) struct Checker<'a> {
    pub bisect: &'a Bisect<'a>,
    pub evidence: Evidence,
    pub cases: Vec<BisectCase>,
    /// Tokens in the prompt.
    prompt: usize,
    /// The tokens that the judge may still replay.
    pub budget: usize,
    /// The cases that are planned.
    total: usize,
    /// The largest error that could have passed for rounding, in any tap of a case whose bits differ.
    highest_limit: Option<f64>,
    /// Whether the judge would be asked about rounding, if it had the model.
    wants_model: bool,
}

impl<'a> Checker<'a> {
    pub fn new(bisect: &'a Bisect, session: &Session, prompt: usize, total: usize) -> Self {
        let allow = Allow::from_iter(bisect.allow.iter().chain(session.info.allow.iter()));
        let mut evidence = Evidence { allow, ..Evidence::new(&session.info.name) };
        evidence.coverage.gpu = session.engine.is_gpu();
        let wants_model =
            bisect.model.is_none() && NoiseFloor { precision: session.precision, allow }.is_coarse();
        Self {
            bisect,
            evidence,
            cases: Vec::new(),
            prompt,
            budget: JUDGE_BUDGET,
            total,
            highest_limit: None,
            wants_model,
        }
    }

    pub fn noise_floor(&self, session: &Session) -> NoiseFloor {
        NoiseFloor { precision: session.precision, allow: self.evidence.allow }
    }

    /// Compares the tokens that both outcomes have, from the position `first` on.
    pub fn compare(&self, session: &Session, expected: &Outcome, got: &Outcome, first: usize) -> CaseDiff {
        let positions = first..common_start(&expected.tokens, &got.tokens);
        let runs = [&expected.taps, &got.taps];
        let differences = Differences::of_one_engine(runs, positions.clone(), self.noise_floor(session));
        let doubt = differences.main_divergence().map(|divergence| divergence.doubt);
        let agreement = match doubt {
            _ if got.non_finite.is_some() => Agreement::Wrong,
            Some(None) => Agreement::Wrong,
            Some(Some(_)) => Agreement::Unclear,
            None if differences.first_other_bits.is_some() => Agreement::WithinRounding,
            None => Agreement::SameBits,
        };
        let largest = |position| {
            let pairs = expected.taps.row(LOGITS, position)?.into_iter().zip(got.taps.row(LOGITS, position)?);
            pairs.map(|(a, b)| if a == b { 0.0 } else { (a - b).abs() }).max_by(f32::total_cmp)
        };
        let logit_difference = positions.filter_map(largest).max_by(f32::total_cmp);
        CaseDiff {
            agreement,
            differences,
            is_exact: self.bisect.exact,
            remedy: doubt.flatten().map_or("", remedy),
            bad_value: got.non_finite.clone(),
            logit_difference,
            ..CaseDiff::default()
        }
    }

    /// Lists a case, with what `got` predicts after `position`.
    pub fn add_case(
        &mut self,
        name: &str,
        result: &CaseDiff,
        got: &Outcome,
        position: usize,
    ) -> &mut BisectCase {
        let (differences, logits) = (&result.differences, got.taps.row(LOGITS, position).unwrap_or_default());
        self.evidence.judged += differences.taps.len();
        differences.taps.iter().for_each(|tap| self.evidence.coverage.add_tap(&tap.tap));
        self.note_what_was_missed(name, result);
        if result.agreement == Agreement::Unclear && !result.fails() {
            let explanation = (BisectStage::Compare, Cause::new("unclear", result.remedy));
            self.add_fault(name, result, explanation).doubt = Some(result.remedy.to_owned());
        }
        let top = top_tokens(aview1(&logits)).into_iter().filter(|token| !token.logit.is_nan());
        let watch = |&id: &u32| Some(Token { id, text: None, logit: *logits.get(id as usize)? });
        let case = BisectCase {
            name: name.to_owned(),
            agreement: result.agreement,
            symptom: result.symptom(),
            top: top.take(2).collect(),
            watched: self.bisect.watched.iter().filter_map(watch).collect(),
            logit_difference: result.logit_difference,
            first_difference: differences.first_other_bits.as_ref().map(|at| at.tap.clone()),
            worst_layer: differences.worst_layer().map(|(layer, _)| layer),
            worst_error: differences.worst_layer().map(|(_, error)| error),
            ..BisectCase::default()
        };
        (self.bisect.progress)(self.cases.len() + 1, self.total.max(self.cases.len() + 1));
        self.cases.push_mut(case)
    }

    fn note_what_was_missed(&mut self, name: &str, result: &CaseDiff) {
        let differences = &result.differences;
        if matches!(&differences.taps[..], [only] if only.tap == LOGITS) {
            self.skip("layers and ops: the engine gives only logits");
        }
        let remedy = "its shape or layout differs between the engine's paths; tap it alike on each";
        let mut tie = None;
        for (tap, caveat) in &differences.caveats {
            match caveat {
                Caveat::OtherWidths(_) | Caveat::OtherLayout => self.evidence.gaps.push(Gap::at(tap, remedy)),
                Caveat::Tie { position, .. } => tie = Some((tap, position)),
                Caveat::NoSharedValues | Caveat::UnknownExpertOrder | Caveat::ScaledEmbedding => {}
            }
        }
        if let Some((tap, position)) = tie.filter(|_| !result.has_passed_judge) {
            let reason = format!(
                "a near tie chose other experts at position {position} of {name:?}, so later layers and tokens were not \
                 compared; run in f32, or tap every op and give MODEL"
            );
            self.evidence.gaps.push(Gap::at(tap, reason));
        }
        if result.agreement == Agreement::WithinRounding && !result.has_passed_judge {
            let limits = differences.taps.iter().map(|tap| tap.limit);
            self.highest_limit = limits.chain(self.highest_limit).reduce(f64::max);
        }
    }

    /// Notes what an engine has shown only by running: the type that it computes in, and the ops that it declines.
    pub fn note_engine(&mut self, session: &Session) {
        self.evidence.precision = Some(session.precision);
        self.evidence.coverage.precisions.insert(session.precision);
        let ops = session.engine.describe().filled_in.join(", ");
        if !ops.is_empty() {
            self.evidence.out_of_scope.insert(0, format!("{ops}: no kernel, so run by the reference"));
        }
    }

    /// Says, once, that the engine or the prompt gives no way to check something.
    pub fn skip(&mut self, what: impl Into<String>) {
        let what = what.into();
        if !self.evidence.out_of_scope.contains(&what) {
            self.evidence.out_of_scope.push(what);
        }
    }

    /// Keeps the run from passing, as what it is meant to check did not happen.
    pub fn add_gap(&mut self, reason: impl Into<String>) {
        self.evidence.gaps.push(Gap::new(reason));
    }

    /// Notes that a run this long stays inside the engine's window.
    pub fn note_window(&mut self, session: &Session, positions: usize) {
        if let Some(window) = session.info.window.filter(|&window| window >= positions) {
            self.skip(format!("the edge of the sliding window of {window}: give a prompt about that long"));
        }
    }

    /// Lists the case that later ones are held against, and whether it is fit for that.
    pub fn add_reference(
        &mut self,
        name: &str,
        stage: BisectStage,
        outcome: &Outcome,
        position: usize,
    ) -> bool {
        let result = CaseDiff::of_reference(outcome);
        self.add_case(name, &result, outcome, position);
        if result.fails() {
            let cause = Cause::new("plain-step", format!("a plain {stage} step is not finite"));
            self.add_fault(name, &result, (stage, cause));
            self.skip("all later cases: there is nothing sound to hold them against");
        } else if are_constant(outcome.taps.tensors(LOGITS), &outcome.tokens) {
            self.add_gap(
                "the logits do not depend on the tokens, so any two paths agree; check that the model runs",
            );
        }
        !result.fails()
    }

    /// Reports the fault of a case.
    pub fn add_fault(&mut self, case: &str, result: &CaseDiff, explanation: Explanation) -> &mut Fault {
        let ((stage, cause), differences) = (explanation, &result.differences);
        let symptom = result.symptom().unwrap_or(Symptom::Mismatch);
        let at =
            if symptom == Symptom::Bits { differences.first_other_bits.as_ref() } else { result.location() };
        let TapToken { tap, step, position } = at.cloned().unwrap_or_default();
        let (error, limit) = match (symptom, differences.main_divergence().map(|divergence| &divergence.kind))
        {
            (Symptom::Mismatch | Symptom::Collapse, Some(&DivergenceKind::Jump { error, limit, .. })) => {
                (Some(error), Some(limit))
            }
            _ => (None, None),
        };
        let mut fault = Fault {
            case: Some(case.to_owned()),
            stage: Some(stage),
            symptom: Some(symptom),
            op: self.op_of(&tap).unwrap_or_default().to_owned(),
            causes: vec![cause],
            step,
            position,
            error,
            limit,
            ..Fault::at(&tap)
        };
        result.judged.iter().for_each(|judged| judged.add_to(&mut fault));
        self.evidence.faults.push_mut(fault)
    }

    /// The kind of op that gives a tap: by the model's graph, or else by the usual names.
    fn op_of(&self, tap: &str) -> Option<&'static str> {
        let mut nodes = self.bisect.model.into_iter().flat_map(|model| &model.graph().nodes);
        let known = nodes.find(|node| node.names.iter().any(|name| name == tap)).map(|node| node.op.name());
        known.or_else(|| op_by_name(tap))
    }

    /// The report, even if the work stopped, unless it stopped before any case.
    pub fn finish(mut self, check: &'static str, work: Result<(), Error>) -> Result<BisectReport, Error> {
        match work {
            Err(error) if self.cases.is_empty() => return Err(error),
            work => self.evidence.error = work.err().map(|error| error.to_string()),
        }
        let precision = self.evidence.precision.unwrap_or_default();
        self.evidence.faults.iter_mut().for_each(|fault| fault.precision = precision);
        if let Some(limit) = self.highest_limit.filter(|_| self.evidence.proven().next().is_none()) {
            let remedy = if self.wants_model { "giving MODEL sharpens that" } else { "`check` is sharper" };
            self.evidence
                .warnings
                .push(format!("a relative error of up to {} can pass for rounding; {remedy}", figure(limit)));
        }
        let run =
            self.evidence.conclude(&self.bisect.ignore, BisectRun { prompt: self.prompt, cases: self.cases });
        Ok(BisectReport::new(BisectInput { check }, vec![run], Vec::new()))
    }
}

fn remedy(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::Routing => {
            "rounding or a near tie between experts can do this; run in f32, or tap every op and the chosen ids"
        }
        Doubt::Far => "the runs are far apart with no one jump; run in f32, or tap every op and give MODEL",
        _ => "rounding seldom grows this fast, but it can; run in f32, or tap every op and give MODEL",
    }
}
