//! Holds each generated token against the logits that it was chosen from: the engine's own, or else the reference's.
//!
//! The reference is fed the engine's tokens, so a token that differs never counts against the later ones.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Encoding, Precision, Rounding, Row, Timeline};
use layerdiff_judge::{LogitsRow, ReferenceLogits, Settings, VocabularyTap};
use layerdiff_model::Model;
use layerdiff_report::wording::{count, grouped, number, numbered, token};
use layerdiff_report::{Evidence, Fault, Gap, GreedyTokens, Observed, Token};
use layerdiff_trace::Trace;
use layerdiff_trace::logits::{LOGPROBS, top_token};
use ndarray::aview1;

use super::logprobs::recorded_logits;
use super::unmodelled;

/// The tap of a fault in a token.
const TOKENS: &str = "tokens";

/// Which tokens of a run the engine has chosen.
#[derive(Clone, Copy, Debug)]
pub(super) enum Generated {
    /// Each that is a step on its own.
    InSingleSteps,
    /// Each from this position on.
    From(usize),
}

/// A token that the engine may have chosen.
#[derive(Clone)]
struct Candidate {
    row: Row,
    /// The row whose logits it was chosen from.
    parent: usize,
    /// Why it may not be the engine's choice at all.
    doubt: Option<String>,
}

/// How a token stands in the logits before it.
struct Choice {
    candidate: Candidate,
    is_exact: bool,
    best: u32,
    /// The best token has rank 1.
    rank: usize,
    /// How far its logit is below the best, and how far rounding can explain.
    distance: f64,
    near_tie: f64,
    /// Whether no other token is within a near tie of the best.
    has_no_rival: bool,
    /// Whether all tokens that are clearly better have come before in the run.
    yields_to_repeats: bool,
}

impl Choice {
    fn new(candidate: &Candidate, logits: &LogitsRow, is_exact: bool, timeline: &Timeline) -> Option<Self> {
        let (values, chosen) = (&logits.values, candidate.row.token as usize);
        let (best, own) = (top_token(aview1(values)) as usize, *values.get(chosen)?);
        (values[best].is_finite() && !values.iter().any(|logit| logit.is_nan())).then_some(())?;
        let others = (0..values.len()).filter(|&other| other != best);
        let second = others.max_by(|&a, &b| values[a].total_cmp(&values[b])).unwrap_or(best);
        let earlier =
            BTreeSet::from_iter(timeline.rows[..=candidate.parent].iter().map(|row| row.token as usize));
        let near_tie = logits.near_tie([best, chosen]).max(logits.near_tie([best, second]));
        Some(Self {
            candidate: candidate.clone(),
            is_exact,
            best: best as u32,
            rank: 1 + values.iter().filter(|&&logit| logit > own).count(),
            distance: f64::from(values[best]) - f64::from(own),
            near_tie,
            has_no_rival: f64::from(values[best] - values[second]) > near_tie,
            yields_to_repeats: earlier.contains(&best)
                && (0..values.len())
                    .all(|other| f64::from(values[other] - own) <= near_tie || earlier.contains(&other)),
        })
    }

    fn is_wrong(&self) -> bool {
        self.distance > self.near_tie
    }
}

/// How the engine computes, as the user has `stated` or as the layers in `evidence` show. Tokens alone do not show
/// that, and are held to the coarsest type.
pub(super) fn settings(evidence: &mut Evidence, stated: Option<Precision>) -> Settings {
    let shown = evidence.precision.filter(|_| !evidence.coverage.layers.is_empty());
    let precision = stated.or(shown).unwrap_or(Precision::Bf16);
    evidence.precision.get_or_insert(precision);
    evidence.coverage.precisions.extend(evidence.precision);
    Settings { precision, allow: evidence.allow }
}

/// The check of one run's generated tokens.
pub(super) struct Greedy<'a> {
    pub model: &'a Model,
    pub trace: &'a Trace,
    pub generated: Generated,
    /// The tap that holds the logits, if it has a name of the engine's own.
    pub logits_tap: Option<String>,
    /// How the engine computes, which sets the margin of a near tie.
    pub settings: Settings,
}

impl Greedy<'_> {
    /// Adds what the tokens show to `evidence`, and gives their counts.
    pub fn add_to(&self, evidence: &mut Evidence) -> GreedyTokens {
        let (graph, timeline) = (self.model.graph(), Timeline::new(self.trace.schedule()));
        let width = graph.nodes[graph.output()].width;
        let own = [
            recorded_logits(graph, self.trace, self.logits_tap.as_deref()),
            VocabularyTap::new(self.trace, [LOGPROBS], width),
        ];
        let candidates =
            candidates(&timeline, self.generated, &own.iter().flat_map(VocabularyTap::rows).collect());
        if candidates.is_empty() {
            let reason = match self.generated {
                Generated::InSingleSteps => {
                    "no token is a step on its own, so none counts as generated; pass --generated-from"
                }
                Generated::From(_) => "the run has no token from the position of --generated-from on",
            };
            evidence.gaps.push(Gap::new(reason));
        }
        let (mut choices, mut unrecorded, mut untold) = (Vec::new(), Vec::new(), BTreeMap::new());
        for candidate in &candidates {
            let Some((values, _)) = own.iter().find_map(|tap| tap.row(candidate.parent)) else {
                unrecorded.push(candidate.clone());
                continue;
            };
            let choice = Choice::new(candidate, &LogitsRow::recorded(values), true, &timeline);
            choices.push(choice.ok_or((
                candidate.row.position,
                "the logits before it are not finite; check the model's head",
            )));
        }
        choices.extend(self.by_reference(&unrecorded, self.settings, &timeline));
        let mut told = Vec::new();
        for choice in choices {
            match choice {
                Ok(choice) => told.push(choice),
                Err((position, why)) => _ = untold.entry(why).or_insert_with(BTreeSet::new).insert(position),
            }
        }
        told.sort_by_key(|choice| choice.candidate.row.index);
        for (why, positions) in untold {
            evidence.gaps.push(Gap::at(TOKENS, format!("at {}, {why}", numbered("position", positions))));
        }
        self.add_doubts(&mut told, &timeline);
        let wrong = told.iter().filter(|choice| choice.is_wrong());
        let (proven, unclear): (Vec<_>, Vec<_>) = wrong.partition(|choice| choice.candidate.doubt.is_none());
        evidence.faults.extend([proven, unclear].iter().filter_map(|wrong| self.fault(wrong, told.len())));

        let figures = counts(&told, self.settings);
        if figures.without_rival == 0 && !told.is_empty() {
            let reason = "at every generated token several are within a near tie, so nothing could be told; generate \
                          more, record the logits, or pass --activations";
            evidence.gaps.push(Gap::new(reason));
        }
        evidence.judged += told.len();
        figures
    }

    /// How each of `candidates` stands in the reference's logits, or else its position and why that is not known.
    fn by_reference(
        &self,
        candidates: &[Candidate],
        settings: Settings,
        timeline: &Timeline,
    ) -> Vec<Result<Choice, (usize, &'static str)>> {
        if candidates.is_empty() {
            return Vec::new();
        }
        let reference = ReferenceLogits::new(self.model.graph(), self.trace, settings);
        let parents = Vec::from_iter(candidates.iter().map(|candidate| candidate.parent));
        let choices = candidates.iter().zip(reference.rows(&parents)).map(|(candidate, logits)| {
            let choice = |logits| {
                Choice::new(candidate, &logits, false, timeline)
                    .ok_or("the reference's logits are not finite")
            };
            logits.and_then(choice).map_err(|why| (candidate.row.position, why))
        });
        choices.collect()
    }

    /// Gives a doubt to each wrong choice that a healthy engine may make on this checkpoint.
    fn add_doubts(&self, choices: &mut [Choice], timeline: &Timeline) {
        let is_proven = |choice: &Choice| choice.is_wrong() && choice.candidate.doubt.is_none();
        let penalty = choices.iter().any(is_proven).then(|| self.model.repetition_penalty()).flatten();
        let by_rule = self.model.other_choice_rule();
        let by_rule = by_rule
            .map(|rule| format!("the checkpoint's generation_config.json sets {rule}; generate without it"));
        for choice in choices.iter_mut().filter(|choice| is_proven(choice)) {
            let by_penalty = penalty.filter(|_| choice.yields_to_repeats).map(|penalty| {
                format!("the checkpoint's generation_config.json has a repetition penalty of {penalty}; generate without it")
            });
            choice.candidate.doubt =
                unmodelled(self.trace).filter(|_| !choice.is_exact).or(by_penalty).or(by_rule.clone());
        }

        // Engines that run quantized weights often quantize the activations too, and tokens cannot show that.
        let mut weights = self.model.graph().nodes.iter().flat_map(|node| node.op.matrices());
        let is_quantized = weights.any(|weight| !matches!(weight.format(), Encoding::Dense(..)));
        let intended = self.model.intended_roundings().unwrap_or_default().roundings;
        let mut open =
            Vec::from_iter(intended.iter().chain(is_quantized.then_some(Rounding::Int8Activations)));
        open.retain(|&rounding| !self.settings.allow.has(rounding));
        let wrong =
            Vec::from_iter(choices.iter_mut().filter(|it| !open.is_empty() && is_proven(it) && !it.is_exact));
        let allow = open.iter().fold(self.settings.allow, |allow, &rounding| allow.with(rounding));
        let candidates = Vec::from_iter(wrong.iter().map(|choice| choice.candidate.clone()));
        let wider = self.by_reference(&candidates, Settings { allow, ..self.settings }, timeline);
        for (choice, _) in
            wrong.into_iter().zip(wider).filter(|(_, wider)| !wider.as_ref().is_ok_and(Choice::is_wrong))
        {
            let names = allow.names().join(",");
            choice.candidate.doubt = Some(format!(
                "it is a near tie if the engine quantizes its activations; if so, pass --allow {names}"
            ));
        }
    }

    /// The fault at the first of the `wrong` choices, among this many in `all`.
    fn fault(&self, wrong: &[&Choice], all: usize) -> Option<Fault> {
        let first = wrong.first()?;
        let Row { token: chosen, step, position, .. } = first.candidate.row;
        let (whose, margin) = match first.is_exact {
            true => ("its own", String::new()),
            false => (
                "the reference's",
                format!("; a near tie in {} is {:.2e} at most", self.settings.precision, first.near_tie),
            ),
        };
        let text = format!(
            "the engine chose {}, which has rank {} in {whose} logits, {} below the best, {}{margin}",
            self.named(chosen),
            grouped(first.rank),
            number(first.distance),
            self.named(first.best)
        );
        let positions =
            numbered("position", wrong.iter().map(|choice| choice.candidate.row.position).collect());
        Some(Fault {
            step,
            sequence: first.candidate.row.named_sequence(),
            position,
            steps: wrong.len(),
            precision: self.settings.precision,
            pattern: format!("{} of {}: {positions}", grouped(wrong.len()), count(all, "generated token")),
            observed: vec![Observed::new("not-greedy", text)],
            doubt: first.candidate.doubt.clone(),
            ..Fault::at(TOKENS)
        })
    }

    /// Such as `token 7042 " Paris"`.
    fn named(&self, id: u32) -> String {
        let text = self.model.token_text(id).map(|text| token(&Token { id, text: Some(text), logit: 0.0 }));
        format!("token {id}{}", text.map(|text| format!(" {text}")).unwrap_or_default())
    }
}

/// The tokens that count as generated. The engine has recorded logits for the rows `with_logits`.
fn candidates(timeline: &Timeline, generated: Generated, with_logits: &BTreeSet<usize>) -> Vec<Candidate> {
    let rows = &timeline.rows;
    // A token that a rollback drops was a draft. A step at position 0 starts another sequence, and drops nothing.
    let (mut is_kept, mut earliest_later) = (vec![false; rows.len()], usize::MAX);
    for row in rows.iter().rev() {
        is_kept[row.index] = row.position < earliest_later;
        earliest_later = if row.position == 0 { usize::MAX } else { earliest_later.min(row.position) };
    }
    let parents = Vec::from_iter(timeline.schedule.parents());
    let among_others = doubts_among_sequences(rows, &parents);
    if among_others.is_some() {
        is_kept.fill(true);
    }
    let (has_drafts, mut has_prefill, mut all) = (is_kept.contains(&false), false, Vec::new());
    for (&row, parent) in rows.iter().zip(parents) {
        has_prefill = row.own_width > 1 || has_prefill && row.position > 0;
        let Some(parent) = parent.filter(|_| is_kept[row.index]) else { continue };
        let may_be_prompt = rows[parent].own_width > 1 || !has_prefill;
        let doubt = match generated {
            Generated::From(first) if row.position < first && (row.own_width > 1 || !row.has_neighbours) => {
                continue;
            }
            // The prompts may differ in length.
            Generated::From(first) if row.has_neighbours && (row.position < first || row.own_width > 1) => {
                Some("it may be a part of its own sequence's prompt; pass --greedy alone".to_owned())
            }
            Generated::From(_) => {
                let is_last = row.step == rows[rows.len() - 1].step && row.position > row.step_start;
                (has_drafts && is_last).then(|| {
                    "it may be a draft that the run ended before dropping; end with a step of one token"
                        .to_owned()
                })
            }
            Generated::InSingleSteps if row.own_width > 1 => continue,
            // An engine that records its logits has those of every token that it chose from.
            Generated::InSingleSteps
                if may_be_prompt && !with_logits.is_empty() && !with_logits.contains(&parent) =>
            {
                continue;
            }
            Generated::InSingleSteps => may_be_prompt.then(|| {
                "it may be a part of the prompt; pass --generated-from with the prompt's length".to_owned()
            }),
        };
        let doubt = doubt.or(among_others.as_ref().and_then(|doubts| doubts[row.index]).map(str::to_owned));
        all.push(Candidate { row, parent, doubt });
    }
    all
}

/// In a run with several sequences at once, why each row may hold a token that the engine did not choose.
fn doubts_among_sequences(rows: &[Row], parents: &[Option<usize>]) -> Option<Vec<Option<&'static str>>> {
    rows.first().filter(|row| row.has_neighbours)?;
    let (mut children, mut is_repeated) = (vec![0; rows.len()], vec![true; rows.len()]);
    for (row, parent) in parents.iter().enumerate().rev().filter_map(|(row, parent)| Some((row, (*parent)?)))
    {
        children[parent] += 1;
        is_repeated[parent] &= is_repeated[row] && rows[row].token == rows[parent].token;
    }
    let mut follows_fork = vec![false; rows.len()];
    let doubt = |(row, parent): (usize, &Option<usize>)| {
        follows_fork[row] = parent.is_some_and(|parent| follows_fork[parent] || children[parent] > 1);
        match (follows_fork[row], is_repeated[row]) {
            (true, _) => {
                Some("it comes after a fork, and may be a draft or a beam; record that sequence alone")
            }
            (_, true) => Some(
                "nothing else follows it, as when a sequence that has ended is padded; record that one alone",
            ),
            _ => None,
        }
    };
    Some(parents.iter().enumerate().map(doubt).collect())
}

fn counts(choices: &[Choice], settings: Settings) -> GreedyTokens {
    let of = |holds: fn(&Choice) -> bool| choices.iter().filter(|choice| holds(choice)).count();
    let margins = choices.iter().filter(|choice| !choice.is_exact).map(|choice| choice.near_tie);
    let near_tie = margins.reduce(f64::max);
    GreedyTokens {
        positions: choices.iter().map(|choice| choice.candidate.row.position).collect(),
        by_own_logits: of(|choice| choice.is_exact),
        without_rival: of(|choice| choice.has_no_rival || choice.is_wrong()),
        near_ties: of(|choice| choice.distance > 0.0 && !choice.is_wrong()),
        near_tie,
        precision: near_tie.map(|_| settings.precision),
    }
}
