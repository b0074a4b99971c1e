//! The same tokens as plain decode, in verify steps of each width, in chunks of a prefill, and again.

use layerdiff_report::BisectStage;
use layerdiff_trace::compare::Differences;

use super::case_diff::CaseDiff;
use super::checker::{Checker, EngineResult, Explanation};
use super::explain::{Explainer, not_repeatable, rollback};
use super::moves::{each, prefill, token_by_token};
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
        let session = Session::new(engine);
        let prompt =
            self.checked_prompt(&session.info, |window| PROMPT_TOKENS.max(window.unwrap_or(0) + 1))?;
        check_tokens(options.prefix.iter().chain(&options.probe), &session.info)?;
        options.widths.push(1);
        options.widths.sort_unstable();
        options.widths.dedup();
        options.widths.iter().try_for_each(|&width| check_size("a width", width))?;
        check_size("the number of repeats", options.repeats)?;

        let checker = Checker::new(self, &session, prompt.len(), options.widths.len() + 10);
        let mut context = match options.token_by_token {
            true => token_by_token(&prompt),
            false => vec![prefill(&prompt)],
        };
        context.extend(each(StepPath::Decode, &options.prefix));
        let start = prompt.len() + options.prefix.len();
        let mut sweep =
            WidthSweep { checker, session, context, start, plain: Outcome::default(), rolls_back: false };
        let work = sweep.run(&prompt, &options);
        sweep.checker.note_engine(&sweep.session);
        sweep.checker.finish("width", work.map_err(Error::from))
    }
}

/// [`Bisect::width`] in progress. The probe is the token in column 0 of every step that is compared.
struct WidthSweep<'a, 'e> {
    checker: Checker<'a>,
    session: Session<'e>,
    /// What fills the cache up to `start`, where the probe goes.
    context: Vec<Move>,
    start: usize,
    /// The probe and the tokens after it, decoded one at a time.
    plain: Outcome,
    /// Whether the cache gets back to `start` by a rollback, or else is filled again.
    rolls_back: bool,
}

impl WidthSweep<'_, '_> {
    fn run(&mut self, prompt: &[u32], options: &Widths) -> EngineResult {
        let (start, widest) = (self.start, options.widths.last().copied().unwrap_or(1));
        let short = self.session.run(&token_by_token(&prompt[..1]))?;
        let primed = self.session.run(&self.context)?;
        for (name, outcome) in [("prompt", &primed), ("one-token prompt", &short)] {
            if outcome.non_finite.is_some() {
                self.checker.add_reference(name, BisectStage::Prefill, outcome, outcome.tokens.len() - 1);
                return Ok(());
            }
        }
        let mut probes = seeded(1, widest, &self.session.info);
        probes[0] = options.probe.unwrap_or_else(|| self.session.next_token());
        self.session.each(StepPath::Decode, &probes)?;
        self.plain = self.session.outcome();
        self.checker.note_window(&self.session, start + widest);
        if !self.checker.add_reference("decode", BisectStage::Decode, &self.plain, start) {
            return Ok(());
        }

        // Only now, so that a snapshot which harms the cache cannot spoil the reference.
        self.rolls_back = self.session.snapshot()?;
        if !self.rolls_back {
            self.checker.skip("rollback: the engine has none, so its cache was filled again each time");
        }
        let decode = Move::Step(StepPath::Decode, probes[..1].to_vec());
        let script = [&self.context[..], std::slice::from_ref(&decode)].concat();
        let is_steady =
            self.repeat("decode, repeated", &script, &self.plain.clone(), options.repeats, start)?
                && self.repeat("short after long", &short.script, &short, 1, 0)?;
        if !is_steady {
            self.checker.skip("widths and chunks: the engine does not agree with itself even without them");
            return Ok(());
        }
        let widest = self.widths(&probes, &options.widths)?;
        if self.rolls_back {
            let (got, result) = self.attempt(&decode)?;
            let name = "decode, rolled back";
            let is_first_fault = self.checker.evidence.proven().next().is_none();
            self.checker.add_case(name, &result, &got, start);
            if result.fails() && is_first_fault {
                self.add_fault(name, (&got, &result), |_| Ok(not_repeatable(BisectStage::Reset)))?;
            }
        }
        if let Some((step, first)) = widest {
            let name = format!("width {}, repeated", probes.len());
            self.repeat(&name, &[&self.context[..], &[step]].concat(), &first, options.repeats, start)?;
        }
        self.checker.chunks(&mut self.session, prompt, &decode)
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
        let mut worst = (Outcome::default(), CaseDiff::default());
        for _ in 0..times {
            let got = self.session.run(script)?;
            let result = self.checker.compare(&self.session, first, &got, 0);
            if result.agreement > worst.1.agreement {
                worst = (got, result);
            }
        }
        let (got, result) = worst;
        self.checker.add_case(name, &result, &got, shown);
        if result.fails() {
            self.checker.add_fault(name, &result, not_repeatable(BisectStage::Reset));
        }
        Ok(!result.fails())
    }

    /// Runs one step from the snapshot. If a rollback is what spoils it, says so and runs it without one.
    fn attempt(&mut self, step: &Move) -> EngineResult<(Outcome, CaseDiff)> {
        let has_snapshot =
            self.session.now.script.starts_with(&self.context) && self.session.can_keep(self.start);
        let mut rolled_back = None;
        if self.rolls_back && has_snapshot {
            self.session.rollback(self.start)?;
            self.session.apply(step)?;
            let (mut got, mut result) = self.against_plain();
            if !result.fails() && result.agreement < Agreement::Unclear {
                // The steps that were rolled back need no second replay.
                got.script = [&self.context[..], &[Move::Snapshot, step.clone()]].concat();
                self.checker.ask_judge(&mut self.session, &mut result, [&self.plain, &got])?;
                return Ok((got, result));
            }
            rolled_back = Some((got, result));
        }
        let snapshot = Vec::from_iter(self.rolls_back.then_some(Move::Snapshot));
        self.session.run(&[&self.context[..], &snapshot].concat())?;
        self.session.apply(step)?;
        let (got, mut result) = self.against_plain();

        if let Some((spoiled, mut spoiling)) = rolled_back.filter(|(_, first)| !result.is_like(first)) {
            let again = self.session.run(&spoiled.script)?;
            let repeats =
                self.checker.compare(&self.session, &self.plain, &again, self.start).is_like(&spoiling);
            self.checker.ask_judge(&mut self.session, &mut spoiling, [&self.plain, &spoiled])?;
            self.checker.add_case("after a rollback", &spoiling, &spoiled, self.start);
            if spoiling.fails() {
                let explanation = if repeats { rollback() } else { not_repeatable(BisectStage::Rollback) };
                self.checker.add_fault("after a rollback", &spoiling, explanation);
                self.rolls_back = false;
            }
        }
        self.checker.ask_judge(&mut self.session, &mut result, [&self.plain, &got])?;
        // What a wrong step leaves in the cache must not count against the next.
        self.rolls_back &= result.agreement != Agreement::Wrong;
        Ok((got, result))
    }

    /// Reports the fault of a step from the snapshot. That is the cause if it spoils a decode step too, and else
    /// `explain` finds one.
    fn add_fault(
        &mut self,
        name: &str,
        (got, result): (&Outcome, &CaseDiff),
        explain: impl FnOnce(&mut Explainer) -> EngineResult<Explanation>,
    ) -> EngineResult {
        let Self { checker, session, plain, context, start, .. } = self;
        let decode = Move::Step(StepPath::Decode, vec![plain.tokens[*start]]);
        let mut explainer = Explainer { checker, session, plain, got, result };
        let explanation =
            explainer.snapshot(context, decode, *start)?.map_or_else(|| explain(&mut explainer), Ok)?;
        checker.add_fault(name, result, explanation);
        Ok(())
    }

    fn against_plain(&mut self) -> (Outcome, CaseDiff) {
        let got = self.session.outcome();
        let result = self.checker.compare(&self.session, &self.plain, &got, self.start);
        (got, result)
    }

    /// Gives the widest step and its outcome, unless that is wrong.
    fn widths(&mut self, probes: &[u32], widths: &[usize]) -> EngineResult<Option<(Move, Outcome)>> {
        let (mut previous, mut explained, mut has_changed) = (None, Agreement::Reference, false);
        // The next one last, each with its results if it has run already.
        let mut pending = Vec::from_iter(widths.iter().rev().map(|&width| (width, None)));
        let step = |width: usize| Move::Step(StepPath::Verify, probes[..width].to_vec());
        while let Some((width, results)) = pending.pop() {
            let budget = self.checker.budget;
            let (got, result) = results.map_or_else(|| self.attempt(&step(width)), Ok)?;
            let (narrower, before) =
                previous.as_ref().map_or((0, &self.plain), |(width, outcome)| (*width, outcome));
            let (noise, start) = (self.checker.noise_floor(&self.session), self.start);
            let first_column = Differences::of_one_engine([&before.taps, &got.taps], start..start + 1, noise);
            let change = first_column.first_other_bits;
            let is_new_fault = result.fails() && result.agreement > explained;
            // A fault, or the first other kernel, starts somewhere between the two widths.
            if (is_new_fault || change.is_some() && !has_changed) && width > narrower + 1 {
                pending.extend([(width, Some((got, result))), (narrower.midpoint(width), None)]);
                self.checker.budget = budget;
                continue;
            }

            let name = format!("verify, width {width}");
            has_changed |= change.is_some();
            let case = self.checker.add_case(&name, &result, &got, self.start);
            (case.width, case.kernel_change) = (Some(width), change.map(|at| at.tap));
            if is_new_fault {
                let is_path =
                    width == 1 || result.judged.as_ref().is_some_and(|judged| judged.is_in_reference);
                self.add_fault(&name, (&got, &result), |explainer| {
                    if is_path { explainer.path(&got, start) } else { explainer.width(&probes[..width]) }
                })?;
                explained = result.agreement.max(Agreement::Unclear);
            }
            previous = Some((width, got));
        }
        Ok(previous.filter(|_| explained < Agreement::Wrong).map(|(width, got)| (step(width), got)))
    }
}
