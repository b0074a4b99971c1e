//! The same tokens as plain decode, in verify steps of each width, in chunks of a prefill, and again.

use layerdiff_report::BisectStage;
use layerdiff_trace::compare::{Activations, Differences};

use super::case_diff::CaseDiff;
use super::checker::{EngineResult, Explanation};
use super::explain::{not_repeatable, rollback, snapshot};
use super::moves::{each, prefill, token_by_token};
use super::sweep::Sweep;
use super::{Agreement, Bisect, BisectReport, check_size, check_tokens, seeded};
use crate::engine::{Move, Outcome, Session, StepPath};
use crate::{Engine, Error};

/// Kernels switch at and around these.
const DEFAULT_WIDTHS: [usize; 16] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 31, 32, 33, 63, 64, 65];
const PROMPT_TOKENS: usize = 33;

/// What [`Bisect::width`] runs.
#[derive(Clone, Debug)]
pub struct Widths {
    /// Primes the cache token by token, and not with one prefill.
    pub token_by_token: bool,
    /// Tokens that are decoded after the prompt, before the snapshot.
    pub prefix: Vec<u32>,
    /// The token in column 0. Without one, it is the most likely. Seeded tokens follow it.
    pub probe: Option<u32>,
    /// The widths of the verify steps. 1 is always run.
    pub widths: Vec<usize>,
    /// How often the first decode step and the widest step are run again.
    pub repeats: usize,
}

impl Default for Widths {
    fn default() -> Self {
        Self {
            token_by_token: false,
            prefix: Vec::new(),
            probe: None,
            widths: DEFAULT_WIDTHS.to_vec(),
            repeats: 2,
        }
    }
}

impl Bisect<'_> {
    /// From one snapshot, runs tokens as plain decode and in verify steps of each width, and compares every tap.
    /// Does likewise for a prefill at once and in chunks, and for repeated runs.
    pub fn width(&self, engine: &mut dyn Engine, mut options: Widths) -> Result<BisectReport, Error> {
        let session = Session::new(engine, self.allow);
        let prompt =
            self.checked_prompt(&session.info, |window| PROMPT_TOKENS.max(window.unwrap_or(0) + 1))?;
        check_tokens(options.prefix.iter().chain(&options.probe), &session.info)?;
        options.widths.push(1);
        options.widths.sort_unstable();
        options.widths.dedup();
        options.widths.iter().try_for_each(|&width| check_size("a width", width))?;
        check_size("the number of repeats", options.repeats)?;

        let mut sweep = Sweep::new(self, session, prompt.len(), options.widths.len() + 10);
        let work = sweep.width(&prompt, &options);
        sweep.finish("width", work.map_err(Error::from))
    }
}

/// The cache that every step of [`Bisect::width`] starts from. The probe is the token in column 0 of such a step.
struct Primed {
    /// What fills the cache up to `start`, where the probe goes.
    context: Vec<Move>,
    start: usize,
    /// Whether the cache gets back to `start` by a rollback, or else is filled again.
    rolls_back: bool,
}

impl Primed {
    fn then(&self, moves: impl IntoIterator<Item = Move>) -> Vec<Move> {
        self.context.iter().cloned().chain(moves).collect()
    }
}

impl Sweep<'_> {
    fn width(&mut self, prompt: &[u32], options: &Widths) -> EngineResult {
        let mut context = if options.token_by_token { token_by_token(prompt) } else { vec![prefill(prompt)] };
        context.extend(each(StepPath::Decode, &options.prefix));
        let (start, widest) = (prompt.len() + options.prefix.len(), *options.widths.last().unwrap_or(&1));
        let short = self.session.run(&token_by_token(&prompt[..1]))?;
        for (name, outcome) in [("prompt", &self.session.run(&context)?), ("one-token prompt", &short)] {
            if outcome.non_finite.is_some() {
                self.set_reference(name, BisectStage::Prefill, outcome.clone(), outcome.tokens.len() - 1);
                return Ok(());
            }
        }
        let mut probes = seeded(1, widest, &self.session.info);
        probes[0] = options.probe.unwrap_or_else(|| self.session.next_token());
        self.session.each(StepPath::Decode, &probes)?;
        let plain = self.session.outcome();
        self.note_window(start + widest);
        if !self.set_reference("decode", BisectStage::Decode, plain, start) {
            return Ok(());
        }

        // Only now, so that a snapshot which harms the cache cannot spoil the reference.
        let primed = &mut Primed { context, start, rolls_back: self.session.snapshot()? };
        if !primed.rolls_back {
            self.checker.skip("rollback: the engine has none, so its cache was filled again each time");
        }
        let decode = Move::Step(StepPath::Decode, probes[..1].to_vec());
        let script = primed.then([decode.clone()]);
        let is_steady =
            self.repeat("decode, repeated", &script, &self.plain.clone(), options.repeats, start)?
                && self.repeat("short after long", &short.script, &short, 1, 0)?;
        if !is_steady {
            self.checker.skip("widths and chunks: the engine does not agree with itself even without them");
            return Ok(());
        }
        let widest = self.verify_steps(primed, &probes, &options.widths)?;
        if primed.rolls_back {
            let (name, result) = ("decode, rolled back", self.attempt(primed, &decode)?);
            let is_first_fault = self.checker.evidence.proven().next().is_none();
            self.checker.add_case(name, &result, start);
            if result.fails() && is_first_fault {
                let why = self.snapshot_cause(primed, &result)?.unwrap_or(not_repeatable(BisectStage::Reset));
                self.checker.add_fault(name, &result, why);
            }
        }
        // No later case is held against it, and it has every tap of the widest step's tokens.
        self.plain.taps = Activations::default();
        if let Some(first) = widest {
            let name = format!("width {}, repeated", probes.len());
            let script = primed.then([Move::Step(StepPath::Verify, probes)]);
            self.repeat(&name, &script, &first, options.repeats, start)?;
        }
        self.chunks(prompt, &decode)
    }

    /// Runs `script` again and again, and says whether it is still worth comparing other paths.
    fn repeat(
        &mut self,
        name: &str,
        script: &[Move],
        first: &Outcome,
        times: usize,
        shown: usize,
    ) -> EngineResult<bool> {
        let mut worst = CaseDiff::default();
        for _ in 0..times {
            let got = self.session.run_again(script, first)?;
            let result = self.checker.compare(&self.session, first, got, 0);
            self.checker.note_what_was_missed(name, &result);
            if result.agreement > worst.agreement {
                worst = result;
            }
        }
        Ok(self.checker.check_case(name, &worst, shown, not_repeatable(BisectStage::Reset)))
    }

    /// Runs one step from the snapshot. If a rollback is what spoils it, says so and runs it without one.
    fn attempt(&mut self, primed: &mut Primed, step: &Move) -> EngineResult<CaseDiff> {
        let (start, mut rolled_back) = (primed.start, None);
        let has_snapshot =
            self.session.now.script.starts_with(&primed.context) && self.session.can_keep(start);
        if primed.rolls_back && has_snapshot {
            self.session.rollback(start)?;
            let mut result = self.go_on_with(step, start)?;
            if !result.fails() && result.agreement < Agreement::Unclear {
                // The steps that were rolled back need no second replay.
                result.got.script = primed.then([Move::Snapshot, step.clone()]);
                return self.ask_judge(result);
            }
            rolled_back = Some(result);
        }
        self.session.run(&primed.then(primed.rolls_back.then_some(Move::Snapshot)))?;
        let result = self.go_on_with(step, start)?;

        if let Some(spoiled) = rolled_back.filter(|first| !result.is_like(first)) {
            let repeats = self.run(&spoiled.got.script, start)?.is_like(&spoiled);
            let why = if repeats { rollback() } else { not_repeatable(BisectStage::Rollback) };
            let spoiled = self.ask_judge(spoiled)?;
            primed.rolls_back &= self.checker.check_case("after a rollback", &spoiled, start, why);
        }
        let result = self.ask_judge(result)?;
        // What a wrong step leaves in the cache must not count against the next.
        primed.rolls_back &= result.agreement != Agreement::Wrong;
        Ok(result)
    }

    /// Makes `step` on the cache as it is, and holds the tokens from `start` on against the reference.
    fn go_on_with(&mut self, step: &Move, start: usize) -> EngineResult<CaseDiff> {
        self.session.apply(step)?;
        let got = self.session.outcome();
        Ok(self.compare(got, start))
    }

    /// Explains `case` by its snapshot, if it had one, and that spoils a decode step too.
    fn snapshot_cause(&mut self, primed: &Primed, case: &CaseDiff) -> EngineResult<Option<Explanation>> {
        let decode = Move::Step(StepPath::Decode, vec![self.plain.tokens[primed.start]]);
        let is_cause = case.got.script.contains(&Move::Snapshot)
            && self.fails_like(case, &primed.then([Move::Snapshot, decode]), primed.start)?;
        Ok(is_cause.then(snapshot))
    }

    /// Runs a verify step of each width. Gives the outcome of the widest, unless any is wrong.
    fn verify_steps(
        &mut self,
        primed: &mut Primed,
        probes: &[u32],
        widths: &[usize],
    ) -> EngineResult<Option<Outcome>> {
        let (start, mut has_changed) = (primed.start, false);
        let (mut narrower, mut column, mut widest) = (0_usize, self.plain.taps_at(start), None);
        // The next one last, each with its result if it has run already.
        let mut pending = Vec::from_iter(widths.iter().rev().map(|&width| (width, None)));
        while let Some((width, result)) = pending.pop() {
            let (budget, step) = (self.budget, Move::Step(StepPath::Verify, probes[..width].to_vec()));
            let result = result.map_or_else(|| self.attempt(primed, &step), Ok)?;
            let (runs, noise) = ([&column, &result.got.taps], self.session.noise_floor());
            let change = Differences::of_one_engine(runs, start..start + 1, noise).first_other_bits;
            // A fault, or the first other kernel, starts somewhere between the two widths.
            if (self.is_new_fault(&result) || change.is_some() && !has_changed) && width > narrower + 1 {
                pending.extend([(width, Some(result)), (narrower.midpoint(width), None)]);
                self.budget = budget;
                continue;
            }

            let name = format!("verify, width {width}");
            has_changed |= change.is_some();
            let case = self.checker.add_case(&name, &result, start);
            (case.width, case.kernel_change) = (Some(width), change.map(|at| at.tap));
            if self.is_new_fault(&result) {
                let is_in_reference = result.judged.as_ref().is_some_and(|judged| judged.is_in_reference);
                let why = if let Some(chance) = self.chance_cause(&result, start)? {
                    chance
                } else if let Some(snapshot) = self.snapshot_cause(primed, &result)? {
                    snapshot
                } else if width == 1 || is_in_reference {
                    self.path_cause(&result, &result.got, start)?
                } else {
                    self.width_cause(&result, &probes[..width])?
                };
                self.add_new_fault(&name, &result, why);
            }
            (narrower, column) = (width, result.got.taps_at(start));
            widest = pending.is_empty().then_some(result.got);
        }
        Ok(widest.filter(|_| self.explained < Agreement::Wrong))
    }
}
