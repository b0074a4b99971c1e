//! Drives an engine, holds it to the rules, and keeps what it has computed since its last reset.

use std::collections::{BTreeMap, HashSet};

use layerdiff_core::{Allow, Append, Precision};
use layerdiff_model::canonical_path;
use layerdiff_report::wording::{escaped, shortened};
use layerdiff_trace::compare::{Activations, NoiseFloor, TapToken};
use layerdiff_trace::logits::{LOGITS, top_token};
use layerdiff_trace::{StepTensor, Values};
use ndarray::aview1;

use super::{Engine, EngineError, EngineInfo, Move, Recording, StepPath, StepRequest, Tap, offered};

/// All activations of a long prompt would take gigabytes.
const TAPPED_ROWS: usize = 65;

/// What an engine has computed since its last reset, and the moves that led there.
#[derive(Clone, Default)]
pub(crate) struct Outcome {
    /// The moves, which can be made again.
    pub script: Vec<Move>,
    /// The tokens in the cache.
    pub tokens: Vec<u32>,
    /// The taps of those tokens. A token's row is its position.
    pub taps: Activations,
    /// The first NaN or infinity that reached a token's logits, even if that token was rolled back.
    pub non_finite: Option<(TapToken, f32)>,
    /// How many steps have run.
    pub steps: usize,
    /// The slot whose tokens these are, if the moves are batches.
    pub slot: Option<usize>,
}

impl Outcome {
    /// The most likely token after `position`, among those below `vocabulary`.
    pub fn top(&self, position: usize, vocabulary: usize) -> Option<u32> {
        let logits = self.taps.row(LOGITS, position)?;
        Some(top_token(aview1(&logits[..vocabulary.min(logits.len())])))
    }

    /// A copy of one token's rows, which does not keep the steps that they are from in memory.
    pub fn taps_at(&self, position: usize) -> Activations {
        let own = |name| {
            let whole = self.taps.tensors(name).iter().rfind(|tensor| tensor.rows.contains(&position))?;
            let Values::Whole(precision, _) = whole.values else { return None };
            let values = Values::Whole(precision, precision.encode(&whole.row(position).values).into());
            Some((name, StepTensor { rows: position..position + 1, values, ..*whole }))
        };
        let mut taps = Activations::default();
        taps.add_step(self.taps.names().into_iter().filter_map(own));
        taps
    }
}

/// An engine in use. It checks what each step gives, and keeps the [`Outcome`] so far.
pub(crate) struct Session<'a> {
    pub engine: &'a mut dyn Engine,
    pub info: EngineInfo,
    pub now: Outcome,
    /// The coarsest type that the engine has declared or sent.
    pub precision: Precision,
    /// The last tokens of a prefill whose activations are asked for.
    pub tapped_rows: usize,
    /// Takes every step, with the activations of all its tokens.
    pub recording: Option<Recording>,
    /// The tokens and taps of each slot that a batch has filled.
    pub slots: BTreeMap<usize, Outcome>,
    /// The taps of an earlier run that is being [repeated](Self::run_again).
    earlier: Activations,
    /// The position of the snapshot.
    saved: Option<usize>,
}

impl<'a> Session<'a> {
    /// Takes the engine's cache to be empty. `allow` has the roundings that a user adds to those that it declares.
    pub fn new(engine: &'a mut dyn Engine, allow: Allow) -> Self {
        let mut info = engine.describe();
        info.allow = allow.iter().fold(info.allow, Allow::with);
        let (precision, now) = (info.precision, Outcome::default());
        Self {
            engine,
            info,
            now,
            precision,
            tapped_rows: TAPPED_ROWS,
            recording: None,
            slots: BTreeMap::new(),
            earlier: Activations::default(),
            saved: None,
        }
    }

    /// What rounding alone does in this engine, as far as it has shown.
    pub fn noise_floor(&self) -> NoiseFloor {
        NoiseFloor { precision: self.precision, allow: self.info.allow }
    }

    pub fn position(&self) -> usize {
        self.now.tokens.len()
    }

    /// The token that greedy decoding takes next.
    pub fn next_token(&self) -> u32 {
        self.now.top(self.position().saturating_sub(1), self.info.vocabulary).unwrap_or_default()
    }

    pub fn step(&mut self, path: StepPath, tokens: &[u32]) -> Result<(), EngineError> {
        let step = self.now.steps;
        let taps = self.feed(path, tokens)?;
        let end = self.position();
        self.now.taps.add_step(taps.iter().map(|tap| {
            let (rows, earlier) = (end - tap.rows..end, self.earlier.tensors(tap.name()));
            let index = earlier.partition_point(|tensor| tensor.rows.start < rows.start);
            let bytes = match earlier.get(index).map(|tensor| &tensor.values) {
                Some(Values::Whole(_, same)) if *same == tap.bytes => same,
                _ => &tap.bytes,
            };
            let values = Values::Whole(tap.precision, bytes.clone());
            (tap.name(), StepTensor { step, rows, width: tap.width(), values })
        }));
        self.now.script.push(Move::Step(path, tokens.to_vec()));
        Ok(())
    }

    /// Feeds the tokens one at a time.
    pub fn each(&mut self, path: StepPath, tokens: &[u32]) -> Result<(), EngineError> {
        tokens.chunks(1).try_for_each(|token| self.step(path, token))
    }

    /// Whether the engine has snapshots.
    pub fn snapshot(&mut self) -> Result<bool, EngineError> {
        self.saved = offered(self.engine.snapshot())?.map(|()| self.position());
        self.now.script.extend(self.saved.map(|_| Move::Snapshot));
        Ok(self.saved.is_some())
    }

    /// Whether a rollback may keep this many tokens.
    pub fn can_keep(&self, position: usize) -> bool {
        self.saved.is_some_and(|saved| (saved..=self.position()).contains(&position))
    }

    pub fn rollback(&mut self, position: usize) -> Result<(), EngineError> {
        let lacking =
            || EngineError::Failed("it has snapshots but no rollback; implement both or neither".into());
        let reached = offered(self.engine.rollback(position))?.ok_or_else(lacking)?;
        if reached > position || !self.can_keep(reached) {
            let saved = self.saved.unwrap_or_default();
            return Err(EngineError::Failed(format!(
                "a rollback to position {position} left {reached} tokens, with a snapshot at {saved}"
            )));
        }
        let again = self.now.tokens[reached..position].to_vec();
        self.now.tokens.truncate(reached);
        // The rows stay those of the step that chose the tokens, and not of their replay.
        self.now.taps.truncate(position);
        self.now.script.push(Move::Rollback(position));
        if !again.is_empty() {
            self.feed(StepPath::Verify, &again)?;
        }
        Ok(())
    }

    pub fn reset(&mut self) -> Result<(), EngineError> {
        (self.now, self.slots, self.saved) = Default::default();
        self.engine.reset()
    }

    pub fn apply(&mut self, next: &Move) -> Result<(), EngineError> {
        match next {
            Move::Step(path, tokens) => self.step(*path, tokens),
            Move::Snapshot => self.snapshot().map(drop),
            Move::Rollback(position) => self.rollback(*position),
            Move::Reset => self.reset(),
            Move::Batch(extensions) => self.batch(extensions),
            Move::Free(slot) => self.free(*slot),
        }
    }

    /// Makes the moves from an empty cache.
    pub fn run(&mut self, script: &[Move]) -> Result<Outcome, EngineError> {
        self.run_for(script, None)
    }

    /// The same for moves that gave `first` before. A tap whose bytes come out the same shares its memory with that one.
    pub fn run_again(&mut self, script: &[Move], first: &Outcome) -> Result<Outcome, EngineError> {
        self.earlier = first.taps.clone();
        let outcome = self.run(script);
        self.earlier = Activations::default();
        outcome
    }

    /// The state so far. A value that is not finite is in one outcome only.
    pub fn outcome(&mut self) -> Outcome {
        Outcome { non_finite: self.now.non_finite.take(), ..self.now.clone() }
    }

    fn feed(&mut self, path: StepPath, tokens: &[u32]) -> Result<Vec<Tap>, EngineError> {
        let is_cut = path == StepPath::Prefill && self.recording.is_none();
        let rows = if is_cut { tokens.len().min(self.tapped_rows) } else { tokens.len() };
        let request = StepRequest { tokens, start: self.position(), path, taps: rows };
        let (taps, logits) =
            (self.engine.step(&request)?, if path == StepPath::Verify { tokens.len() } else { 1 });
        let step = format!("a {path} step of width {} at position {}", tokens.len(), request.start);
        let taps =
            self.accept(taps, (tokens, &[Append::to(0, request.start, tokens.len())]), logits, &step)?;
        let now = &mut self.now;
        now.tokens.extend(tokens);
        if now.non_finite.is_none() {
            now.non_finite = first_non_finite(&taps).map(|(tap, back, value)| {
                (TapToken { tap: tap.to_owned(), step: now.steps, position: now.tokens.len() - back }, value)
            });
        }
        now.steps += 1;
        Ok(taps)
    }

    /// Checks and records the `taps` of a step, which must have so many rows of `logits`. `what` names the step in an error.
    pub(super) fn accept(
        &mut self,
        mut taps: Vec<Tap>,
        (tokens, appends): (&[u32], &[Append]),
        logits: usize,
        what: &str,
    ) -> Result<Vec<Tap>, EngineError> {
        taps.iter_mut().for_each(|tap| tap.name = canonical_path(&tap.name));
        let failed =
            |problem: String| EngineError::Failed(format!("{what} gave {}", escaped(&shortened(&problem))));
        check(&taps, tokens.len(), logits).map_err(failed)?;
        self.precision = taps.iter().map(|tap| tap.precision).fold(self.precision, Precision::max);
        self.recording.iter_mut().try_for_each(|recording| recording.add(tokens, appends, &taps))?;
        Ok(taps)
    }
}

fn check(taps: &[Tap], width: usize, rows_of_logits: usize) -> Result<(), String> {
    let mut names = HashSet::new();
    for tap in taps {
        let is_whole = tap.width() > 0 && tap.rows * tap.width() * tap.precision.size() == tap.bytes.len();
        if !is_whole || tap.rows > width {
            return Err(format!("{} in {} rows; give one row a token", tap.name, tap.rows));
        } else if !names.insert(&tap.name) {
            return Err(format!("{} twice; give each tap once", tap.name));
        }
    }
    match taps.iter().find(|tap| tap.name == LOGITS) {
        None => Err("no tap named logits".to_owned()),
        Some(logits) if logits.rows < rows_of_logits => {
            Err(format!("the logits of only {} of its tokens; this path needs them all", logits.rows))
        }
        Some(_) => Ok(()),
    }
}

/// If a token has no usable logits, the first value of the step that is not finite, with its tap and its token's
/// distance from the step's end.
///
/// Other taps do not decide, as masks and routers hold infinity on purpose. Logits may hold −∞ too.
pub(crate) fn first_non_finite(taps: &[Tap]) -> Option<(&str, usize, f32)> {
    let is_nan_or_inf = |value: &f32| value.is_nan() || *value == f32::INFINITY;
    let logits = taps.iter().find(|tap| tap.name == LOGITS)?;
    let is_usable = |row: &[f32]| !row.iter().any(is_nan_or_inf) && row.iter().any(|value| value.is_finite());
    let unusable = logits.values().chunks(logits.width().max(1)).position(|row| !is_usable(row))?;
    let found = taps.iter().find_map(|tap| {
        let (index, value) = tap.values().into_iter().enumerate().find(|(_, value)| is_nan_or_inf(value))?;
        Some((tap.name(), tap.rows - index / tap.width().max(1), value))
    });
    found.or(Some((LOGITS, logits.rows - unusable, f32::NEG_INFINITY)))
}
