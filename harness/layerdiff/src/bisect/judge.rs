//! Asks the judge about two outcomes that differ. It replays each op, so it tells which side is wrong.

use layerdiff_report::Fault;
use layerdiff_trace::logits::LOGITS;

use super::Agreement;
use super::case_diff::{CaseDiff, JudgedFault};
use super::checker::EngineResult;
use super::sweep::Sweep;
use crate::engine::{Move, Outcome, Recording, Session};
use crate::{Error, Model, Run, Verdict, Verify};

/// The part of the judge's budget that is kept for cases that look wrong. It is also the most for one case.
const RESERVE: usize = 2048;

fn replayed_tokens(outcome: &Outcome) -> usize {
    outcome.script.iter().flat_map(Move::tokens).count()
}

impl Sweep<'_> {
    /// Has the judge explain a wrong result, decide an unclear one, and look into one that coarse rounding could
    /// hide a fault in. This moves the engine's cache.
    pub fn ask_judge(&mut self, mut result: CaseDiff) -> EngineResult<CaseDiff> {
        let Some(model) = self.checker.bisect.model else { return Ok(result) };
        let (tokens, is_suspect) = (replayed_tokens(&result.got), result.agreement >= Agreement::Unclear);
        let may_hide_fault =
            result.agreement == Agreement::WithinRounding && self.session.noise_floor().is_coarse();
        let is_affordable = tokens <= RESERVE && tokens + if is_suspect { 0 } else { RESERVE } <= self.budget;
        if !(is_suspect || may_hide_fault) || !is_affordable || result.bad_value.is_some() {
            return Ok(result);
        }
        self.budget -= tokens;
        let Some(got) = judge(model, &mut self.session, &result.got)? else { return Ok(result) };
        // With few taps, the judge finds no smaller errors than the comparison does.
        let has_ops = result.differences.taps.iter().any(|tap| tap.tap.ends_with("_proj"));
        if may_hide_fault && got.faults.is_empty() {
            result.has_passed_judge = has_ops && got.verdict == Verdict::Pass;
            return Ok(result);
        }
        let Some(expected) = judge(model, &mut self.session, &self.plain)? else { return Ok(result) };
        if has_ops && [&expected, &got].iter().all(|run| run.verdict == Verdict::Pass) {
            (result.agreement, result.has_passed_judge) = (Agreement::WithinRounding, true);
            return Ok(result);
        }
        // One answer is enough, and each costs a replay.
        self.budget = 0;
        // An op that is wrong on both sides is not what sets them apart, and it may only just fail in some layers.
        let own = |side: &Run, other: &Run, is_in_reference| {
            let is_own = |fault: &&Fault| other.faults.iter().all(|shared| shared.op != fault.op);
            Some(JudgedFault { fault: side.faults.iter().find(is_own)?.clone(), is_in_reference })
        };
        result.judged = own(&got, &expected, false).or_else(|| own(&expected, &got, true));
        if result.judged.is_some() {
            result.agreement = Agreement::Wrong;
        } else if let Some(Fault { tap, .. }) = got.faults.first() {
            let reason = format!("by the judge, {tap} is wrong on every path; `layerdiff check` says how");
            self.checker.add_gap(reason);
        }
        Ok(result)
    }

    /// Whether `retry` shows what `original` does, and not only the rounding beside it.
    pub fn recurs(&mut self, original: &CaseDiff, retry: &CaseDiff) -> EngineResult<bool> {
        let judged = original.only_judged().filter(|judged| !judged.is_in_reference);
        let judged = judged.filter(|_| retry.agreement == Agreement::WithinRounding);
        let Some((judged, model)) = judged.zip(self.checker.bisect.model) else {
            return Ok(retry.is_like(original));
        };
        let run = judge(model, &mut self.session, &retry.got)?;
        Ok(run.is_some_and(|run| run.faults.iter().any(|again| again.op == judged.fault.op)))
    }
}

/// What the judge says of the moves that led to `outcome`, if they lead there again.
fn judge(model: &Model, session: &mut Session, outcome: &Outcome) -> EngineResult<Option<Run>> {
    session.recording = Some(Recording::new()?);
    let again = session.run_for(&outcome.script, outcome.slot);
    let (recording, again) = (session.recording.take(), again?);
    let is_same = |position| {
        let both = outcome.taps.row(LOGITS, position).zip(again.taps.row(LOGITS, position));
        both.is_none_or(|(first, second)| first == second)
    };
    let recording = recording.filter(|_| (0..outcome.tokens.len()).all(is_same));
    // The judge can say nothing of taps that do not fit the model, so the comparison's result stands.
    match recording.map(|all| session.judge(all, Verify::new(model).drift(false), None)) {
        Some(Ok(mut report)) => Ok(report.runs.pop()),
        Some(Err(Error::Engine(error))) => Err(error),
        _ => Ok(None),
    }
}
