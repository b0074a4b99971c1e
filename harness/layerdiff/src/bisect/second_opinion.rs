//! Asks the judge about two outcomes that differ. It replays each op, so it tells which side is wrong.

use layerdiff_report::{Cause, Fault, op_by_name};
use layerdiff_trace::logits::LOGITS;

use super::examiner::{Attempt, Examiner};
use super::finding::Finding;
use super::{Agreement, Bisect};
use crate::check_engine::judge_recording;
use crate::engine::{Move, Outcome, Recording, Session};
use crate::{Run, Verdict, Verify};

/// The tokens that the judge may replay for one engine.
pub(super) const BUDGET: usize = 4096;
/// What is kept of that for cases that look wrong. It is also the most for one of them.
const RESERVE: usize = 2048;

fn replayed_tokens(outcome: &Outcome) -> usize {
    outcome.script.iter().map(|next| if let Move::Step(_, tokens) = next { tokens.len() } else { 0 }).sum()
}

impl Examiner<'_> {
    /// Has the judge explain a wrong finding, settle an unclear one, and look into one that coarse rounding could
    /// hide a fault in. This moves the engine's cache.
    pub fn settle(
        &mut self,
        session: &mut Session,
        finding: &mut Finding,
        [expected, got]: [&Outcome; 2],
    ) -> Attempt {
        let (tokens, is_suspect) = (replayed_tokens(got), finding.agreement >= Agreement::Unclear);
        let is_blurred =
            finding.agreement == Agreement::WithinRounding && self.yardstick(session).is_coarse();
        let is_affordable = tokens <= RESERVE && tokens + if is_suspect { 0 } else { RESERVE } <= self.budget;
        if !(is_suspect || is_blurred) || !is_affordable || finding.non_finite.is_some() {
            return Ok(());
        }
        self.budget -= tokens;
        let Some(got) = self.judge(session, got)? else { return Ok(()) };
        // With few taps, the judge is no sharper than the limits.
        let has_ops = finding.contrast.taps.iter().any(|tap| tap.tap.ends_with("_proj"));
        if is_blurred && got.faults.is_empty() {
            finding.is_cleared = has_ops && got.verdict == Verdict::Pass;
            return Ok(());
        }
        let Some(expected) = self.judge(session, expected)? else { return Ok(()) };
        if has_ops && [&expected, &got].iter().all(|run| run.verdict == Verdict::Pass) {
            (finding.agreement, finding.is_cleared) = (Agreement::WithinRounding, true);
            return Ok(());
        }
        // One answer is enough, and each costs a replay.
        self.budget = 0;
        // An op that is wrong on both sides is not what sets them apart, and it may only just fail in some layers.
        let own = |side: &Run, other: &Run| {
            let is_own = |fault: &&Fault| other.faults.iter().all(|shared| shared.op != fault.op);
            side.faults.iter().find(is_own).cloned()
        };
        let in_reference = || Some((own(&expected, &got)?, true));
        finding.judged = own(&got, &expected).map(|fault| (fault, false)).or_else(in_reference);
        if finding.judged.is_some() {
            finding.agreement = Agreement::Wrong;
        } else if let Some(fault) = got.faults.first() {
            self.leave_open(format!(
                "by the judge, {} is wrong on every path; `layerdiff check` says how",
                fault.tap
            ));
        }
        Ok(())
    }

    /// Whether `retry` shows what `original` does, and not only the rounding beside it.
    pub fn recurs(
        &self,
        session: &mut Session,
        original: &Finding,
        [expected, retry]: [&Outcome; 2],
        first: usize,
    ) -> Attempt<bool> {
        let finding = self.compare(session, expected, retry, first);
        let only_judged = original.judged.as_ref().filter(|_| original.contrast.leap.is_none());
        Ok(match only_judged {
            Some((fault, false)) if finding.agreement == Agreement::WithinRounding => self
                .judge(session, retry)?
                .is_some_and(|run| run.faults.iter().any(|again| again.op == fault.op)),
            _ => finding.is_like(original),
        })
    }

    /// The judge's findings on the moves that led to `outcome`, if they lead there again.
    fn judge(&self, session: &mut Session, outcome: &Outcome) -> Attempt<Option<Run>> {
        let Some(model) = self.bisect.model else { return Ok(None) };
        session.recording = Some(Recording::new()?);
        let again = session.run(&outcome.script);
        let (recording, again) = (session.recording.take(), again?);
        let is_same = |position| {
            let both = outcome.rows.row(LOGITS, position).zip(again.rows.row(LOGITS, position));
            both.is_none_or(|(first, second)| first == second)
        };
        let recording = recording.filter(|_| (0..outcome.tokens.len()).all(is_same));
        // Taps that do not fit the model leave the judge with no opinion, and the limits' verdict stands.
        let report = recording.and_then(|all| {
            judge_recording(all, Verify::new(model).drift(false), session, self.bisect.allow, None).ok()
        });
        Ok(report.and_then(|mut report| report.runs.pop()))
    }
}

/// Puts what the judge found into `fault`.
pub(super) fn add_to(fault: &mut Fault, judged: &Fault, is_in_reference: bool) {
    if judged.tap != fault.tap || fault.error.is_none() {
        (fault.tap, fault.step, fault.position) = (judged.tap.clone(), judged.step, judged.position);
        (fault.error, fault.limit) = (None, None);
    }
    (fault.op, fault.layer) = (judged.op.clone(), judged.layer);
    if is_in_reference {
        let text = "by the judge, the op is wrong in the reference case and right in this one";
        fault.causes.push(Cause::new("reference-is-wrong", text));
    }
    fault.causes.extend(judged.causes.iter().cloned());
}

impl Bisect<'_> {
    /// The kind of op that gives a tap: by the model's graph, or else by the usual names.
    pub(super) fn op_of(&self, tap: &str) -> Option<&'static str> {
        let mut nodes = self.model.into_iter().flat_map(|model| &model.graph().nodes);
        let known = nodes.find(|node| node.names.iter().any(|name| name == tap)).map(|node| node.op.name());
        known.or_else(|| op_by_name(tap))
    }
}
