//! Compares outcomes, and gathers one engine's report.

use layerdiff_core::{Allow, Precision};
use layerdiff_report::wording::figure;
use layerdiff_report::{Cause, Evidence, Fault, Gap};
use layerdiff_trace::logits::{LOGITS, are_constant, top_tokens};
use ndarray::aview1;

use super::finding::Finding;
use super::{Agreement, Bisect, BisectCase, BisectInput, BisectReport, BisectRun, Symptom};
use crate::diff::itself::Yardstick;
use crate::draft::common_start;
use crate::engine::{Outcome, Place, Session};
use crate::{EngineError, Error, Token};

pub(super) struct Examiner<'a> {
    pub bisect: &'a Bisect<'a>,
    pub run: Evidence,
    pub cases: Vec<BisectCase>,
    /// Tokens in the prompt.
    prompt: usize,
    /// The tokens that the judge may still replay.
    pub budget: usize,
    /// The cases that are planned.
    pub total: usize,
    /// The smallest error that shows in a case that differs, at its bluntest tap.
    bluntest: Option<f64>,
    /// Whether the judge would be asked about rounding, if it had the model.
    wants_model: bool,
}

impl<'a> Examiner<'a> {
    pub fn new(bisect: &'a Bisect, session: &Session, prompt: usize, total: usize) -> Self {
        let mut run = Evidence::new(&session.info.name);
        run.coverage.gpu = session.engine.is_gpu();
        let mut examiner = Self {
            bisect,
            run,
            cases: Vec::new(),
            prompt,
            budget: super::second_opinion::BUDGET,
            total,
            bluntest: None,
            wants_model: false,
        };
        examiner.wants_model = bisect.model.is_none() && examiner.yardstick(session).is_coarse();
        examiner.run.allow = examiner.yardstick(session).allow;
        if !session.info.filled_in.is_empty() {
            examiner
                .skip(format!("{}: no kernel, so run by the reference", session.info.filled_in.join(", ")));
        }
        examiner
    }

    pub fn yardstick(&self, session: &Session) -> Yardstick {
        let allow = Allow::from_iter(self.bisect.allow.iter().chain(session.info.allow.iter()));
        Yardstick { precision: session.precision, allow }
    }

    /// Compares the tokens that both outcomes have, from the position `first` on.
    pub fn compare(&self, session: &Session, expected: &Outcome, got: &Outcome, first: usize) -> Finding {
        let positions = first..common_start(&expected.tokens, &got.tokens);
        let contrast = self.yardstick(session).contrast(&expected.rows, &got.rows, positions.clone());
        let agreement = match &contrast.leap {
            _ if got.non_finite.is_some() => Agreement::Wrong,
            Some(leap) if leap.doubt.is_none() => Agreement::Wrong,
            Some(_) => Agreement::Unclear,
            None if contrast.first.is_some() => Agreement::WithinRounding,
            None => Agreement::SameBits,
        };
        let largest = |position| {
            let pairs = expected.rows.row(LOGITS, position)?.into_iter().zip(got.rows.row(LOGITS, position)?);
            pairs.map(|(a, b)| if a == b { 0.0 } else { (a - b).abs() }).max_by(f32::total_cmp)
        };
        let logit_difference = positions.filter_map(largest).max_by(f32::total_cmp);
        Finding {
            agreement,
            contrast,
            non_finite: got.non_finite.clone(),
            logit_difference,
            ..Finding::default()
        }
    }

    pub fn symptom(&self, finding: &Finding) -> Option<Symptom> {
        match (&finding.non_finite, finding.agreement) {
            (Some((_, value)), _) if value.is_nan() => Some(Symptom::Nan),
            (Some((_, value)), _) if value.is_infinite() => Some(Symptom::Inf),
            (_, Agreement::Wrong) => Some(Symptom::Mismatch),
            (_, Agreement::WithinRounding | Agreement::Unclear) if self.bisect.exact => Some(Symptom::Bits),
            _ => None,
        }
    }

    pub fn fails(&self, finding: &Finding) -> bool {
        self.symptom(finding).is_some()
    }

    /// Lists a case, with what `got` predicts after `position`.
    pub fn add_case(
        &mut self,
        name: &str,
        finding: &Finding,
        got: &Outcome,
        position: usize,
    ) -> &mut BisectCase {
        let (contrast, logits) = (&finding.contrast, got.rows.row(LOGITS, position).unwrap_or_default());
        self.run.judged += contrast.taps.len();
        contrast.taps.iter().for_each(|tap| self.run.coverage.add_tap(&tap.tap));
        self.note_blind_spots(name, finding);
        if let (Agreement::Unclear, false) = (finding.agreement, self.fails(finding)) {
            let remedy = contrast.leap.as_ref().and_then(|leap| leap.doubt).unwrap_or_default();
            let fault = self.fault(name, "compare", finding, Cause::new("unclear", remedy));
            self.run.faults.push(Fault { doubt: Some(remedy.to_owned()), ..fault });
        }
        let watch = |&id: &u32| Some(Token { id, text: None, logit: *logits.get(id as usize)? });
        let case = BisectCase {
            name: name.to_owned(),
            agreement: finding.agreement,
            symptom: self.symptom(finding),
            top: top_tokens(aview1(&logits))
                .into_iter()
                .filter(|token| !token.logit.is_nan())
                .take(2)
                .collect(),
            watched: self.bisect.watched.iter().filter_map(watch).collect(),
            logit_difference: finding.logit_difference,
            first_difference: contrast.first.as_ref().map(|place| place.tap.clone()),
            worst_layer: contrast.worst_layer().map(|(layer, _)| layer),
            worst_error: contrast.worst_layer().map(|(_, error)| error),
            ..BisectCase::default()
        };
        (self.bisect.progress)(self.cases.len() + 1, self.total.max(self.cases.len() + 1));
        self.cases.push_mut(case)
    }

    fn note_blind_spots(&mut self, name: &str, finding: &Finding) {
        let contrast = &finding.contrast;
        if matches!(&contrast.taps[..], [only] if only.tap == LOGITS) {
            self.skip("layers and ops: the engine gives only logits".to_owned());
        }
        let unlike = "its shape or layout differs between the engine's paths; tap it alike on each";
        self.run.gaps.extend(contrast.unlike.iter().map(|tap| Gap::at(tap, unlike)));
        if let Some(Place { tap, position, .. }) = contrast.tipped.as_ref().filter(|_| !finding.is_cleared) {
            let reason = format!(
                "a near tie chose other experts at position {position} of {name:?}, so later layers and tokens were not \
                 compared; run in f32, or tap every op and give MODEL"
            );
            self.run.gaps.push(Gap::at(tap, reason));
        }
        if finding.agreement == Agreement::WithinRounding && !finding.is_cleared {
            let limits = contrast.taps.iter().map(|tap| tap.limit);
            self.bluntest = limits.chain(self.bluntest).reduce(f64::max);
        }
    }

    /// Says, once, that the engine or the prompt gives no way to check something.
    pub fn skip(&mut self, what: String) {
        if !self.run.out_of_scope.contains(&what) {
            self.run.out_of_scope.push(what);
        }
    }

    /// Keeps the run from passing, as what it is meant to check did not happen.
    pub fn leave_open(&mut self, reason: impl Into<String>) {
        self.run.gaps.push(Gap::new(reason));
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
        stage: &'static str,
        outcome: &Outcome,
        position: usize,
    ) -> bool {
        let finding = Finding::alone(outcome);
        self.add_case(name, &finding, outcome, position);
        if self.fails(&finding) {
            self.blame(
                name,
                stage,
                &finding,
                Cause::new("plain-step", format!("a plain {stage} step is not finite")),
            );
            self.skip("all later cases: there is nothing sound to hold them against".to_owned());
        } else if are_constant(outcome.rows.tensors(LOGITS), &outcome.tokens) {
            self.leave_open(
                "the logits do not depend on the tokens, so any two paths agree; check that the model runs",
            );
        }
        !self.fails(&finding)
    }

    pub fn blame(&mut self, case: &str, stage: &'static str, finding: &Finding, cause: Cause) -> &mut Fault {
        let fault = self.fault(case, stage, finding, cause);
        self.run.faults.push_mut(fault)
    }

    fn fault(&self, case: &str, stage: &'static str, finding: &Finding, first: Cause) -> Fault {
        let symptom = self.symptom(finding).unwrap_or(Symptom::Mismatch);
        let place = if symptom == Symptom::Bits { finding.contrast.first.as_ref() } else { finding.place() };
        let Place { tap, step, position } = place.cloned().unwrap_or_default();
        let leap = finding.contrast.leap.as_ref().filter(|_| symptom == Symptom::Mismatch);
        let (error, limit) = leap.and_then(|leap| leap.excess).unzip();
        let mut fault = Fault {
            case: Some(case.to_owned()),
            stage: Some(stage),
            symptom: Some(symptom),
            op: self.bisect.op_of(&tap).unwrap_or_default().to_owned(),
            causes: vec![first],
            step,
            position,
            error,
            limit,
            ..Fault::at(&tap)
        };
        if let Some((judged, is_in_reference)) = &finding.judged {
            super::second_opinion::add_to(&mut fault, judged, *is_in_reference);
        }
        fault
    }

    /// The report, even if the work stopped, unless it stopped before any case.
    pub fn finish(
        mut self,
        check: &'static str,
        precision: Precision,
        work: Result<(), Error>,
    ) -> Result<BisectReport, Error> {
        match work {
            Err(error) if self.cases.is_empty() => return Err(error),
            work => self.run.error = work.err().map(|error| error.to_string()),
        }
        self.run.precision = Some(precision);
        self.run.coverage.precisions.insert(precision);
        self.run.faults.iter_mut().for_each(|fault| fault.precision = precision);
        if let Some(limit) = self.bluntest.filter(|_| self.run.proven().next().is_none()) {
            let remedy = if self.wants_model { "giving MODEL sharpens that" } else { "`check` is sharper" };
            self.run
                .warnings
                .push(format!("a relative error of up to {} can pass for rounding; {remedy}", figure(limit)));
        }
        let run =
            self.run.conclude(&self.bisect.ignore, BisectRun { prompt: self.prompt, cases: self.cases });
        Ok(BisectReport::new(BisectInput { check }, vec![run], Vec::new()))
    }
}

/// What a part of a check gives.
pub(super) type Attempt<T = ()> = Result<T, EngineError>;
