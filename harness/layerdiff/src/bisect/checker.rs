//! What every bisection does with a case: compare it with its reference, list it, and report its fault.

use layerdiff_report::wording::figure;
use layerdiff_report::{BisectStage, Cause, Evidence, Fault, Gap, Symptom, Token, op_by_name};
use layerdiff_trace::compare::{Caveat, Differences, DivergenceKind, Doubt, TapToken};
use layerdiff_trace::logits::{LOGITS, top_tokens};
use ndarray::aview1;

use super::case_diff::CaseDiff;
use super::{Agreement, Bisect, BisectCase, BisectInput, BisectReport, BisectRun};
use crate::draft::common_start;
use crate::engine::{Outcome, Session};
use crate::{EngineError, Error};

/// What a part of a bisection gives.
pub(super) type EngineResult<T = ()> = Result<T, EngineError>;

/// The stage at which something goes wrong, and what it depends on.
pub(super) type Explanation = (BisectStage, Cause);

/// The cases of one bisection so far, and its evidence. A case is one way to run some tokens, and its reference is the plainest.
pub(super) struct Checker<'a> {
    pub bisect: &'a Bisect<'a>,
    pub evidence: Evidence,
    pub run: BisectRun,
    /// The cases that are planned.
    total: usize,
    /// The largest error that could have passed for rounding, in any tap of a case whose bits differ.
    highest_limit: Option<f64>,
    /// Whether the judge would be asked about rounding, if it had the model.
    wants_model: bool,
}

impl<'a> Checker<'a> {
    pub fn new(bisect: &'a Bisect, session: &Session, prompt: usize, total: usize) -> Self {
        let mut evidence = Evidence { allow: session.info.allow, ..Evidence::new(&session.info.name) };
        evidence.coverage.gpu = session.engine.is_gpu();
        let run = BisectRun { prompt, cases: Vec::new(), backend: session.engine.backend_name() };
        let wants_model = bisect.model.is_none() && session.noise_floor().is_coarse();
        Self { bisect, evidence, run, total, highest_limit: None, wants_model }
    }

    /// Compares the tokens that both outcomes have, from the position `first` on.
    pub fn compare(&self, session: &Session, expected: &Outcome, got: Outcome, first: usize) -> CaseDiff {
        let positions = first..common_start(&expected.tokens, &got.tokens);
        let runs = [&expected.taps, &got.taps];
        let differences = Differences::of_one_engine(runs, positions.clone(), session.noise_floor());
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
            got,
            ..CaseDiff::default()
        }
    }

    /// Lists a case, with what it predicts after `position`.
    pub fn add_case(&mut self, name: &str, result: &CaseDiff, position: usize) -> &mut BisectCase {
        let CaseDiff { differences, got, .. } = result;
        let logits = got.taps.row(LOGITS, position).unwrap_or_default();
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
        let done = self.run.cases.len() + 1;
        self.bisect.progress.iter().for_each(|progress| progress(done, self.total.max(done)));
        self.run.cases.push_mut(case)
    }

    /// Lists a case whose fault, if it has one, needs no retry to explain it. Says whether it is free of one.
    pub fn check_case(&mut self, name: &str, result: &CaseDiff, position: usize, why: Explanation) -> bool {
        self.add_case(name, result, position);
        if result.fails() {
            self.add_fault(name, result, why);
        }
        !result.fails()
    }

    /// Notes what the comparison behind `result` had to leave out.
    pub fn note_what_was_missed(&mut self, name: &str, result: &CaseDiff) {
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
                Caveat::NoSharedValues
                | Caveat::UnknownExpertOrder
                | Caveat::ScaledEmbedding
                | Caveat::Magnified(_) => {}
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
        let filled_in = session.engine.describe().filled_in;
        if !filled_in.is_empty() {
            // The taps' names would count what the reference ran, and do not tell every kind of op.
            let all =
                self.bisect.model.iter().flat_map(|model| &model.graph().nodes).map(|node| node.op.name());
            self.evidence.coverage.ops =
                all.filter(|op| !filled_in.contains(op)).map(str::to_owned).collect();
            let ops = filled_in.join(", ");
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

    /// Adds a warning, which does not bear on the verdict.
    pub fn note(&mut self, note: impl Into<String>) {
        self.evidence.warnings.push(note.into());
    }

    /// Keeps the run from passing, as what it is meant to check did not happen.
    pub fn add_gap(&mut self, reason: impl Into<String>) {
        self.evidence.gaps.push(Gap::new(reason));
    }

    /// Reports the fault of a case.
    pub fn add_fault(&mut self, case: &str, result: &CaseDiff, explanation: Explanation) -> &mut Fault {
        let ((stage, cause), differences) = (explanation, &result.differences);
        let symptom = result.symptom().unwrap_or(Symptom::Mismatch);
        let at =
            if symptom == Symptom::Bits { differences.first_other_bits.as_ref() } else { result.location() };
        let TapToken { tap, step, position } = at.cloned().unwrap_or_default();
        let mut fault = Fault {
            case: Some(case.to_owned()),
            stage: Some(stage),
            symptom: Some(symptom),
            op: self.op_of(&tap).unwrap_or_default().to_owned(),
            causes: vec![cause],
            step,
            position,
            ..Fault::at(&tap)
        };
        if matches!(symptom, Symptom::Mismatch | Symptom::Collapse)
            && let Some(divergence) = differences.main_divergence()
            && let DivergenceKind::Jump { error, limit, .. } = divergence.kind
        {
            (fault.error, fault.limit) = (Some(error), Some(limit));
        }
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
            Err(error) if self.run.cases.is_empty() => return Err(error),
            work => self.evidence.error = work.err().map(|error| error.to_string()),
        }
        let precision = self.evidence.precision.unwrap_or_default();
        self.evidence.faults.iter_mut().for_each(|fault| fault.precision = precision);
        if let Some(limit) = self.highest_limit.filter(|_| self.evidence.proven().next().is_none()) {
            let remedy = if self.wants_model { "giving MODEL sharpens that" } else { "`check` is sharper" };
            self.note(format!("a relative error of up to {} can pass for rounding; {remedy}", figure(limit)));
        }
        let run = self.evidence.conclude(&self.bisect.ignore, self.run);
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
