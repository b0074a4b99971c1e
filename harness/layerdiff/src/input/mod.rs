//! The tokens of a run and the steps that they are cut into.

mod lists;
mod serving;

use layerdiff_core::{Op, Precision, Schedule};
use layerdiff_cpu::Cpu;
use layerdiff_model::{Graph, Model};
pub(crate) use layerdiff_trace::MAX_TOKENS;
use layerdiff_trace::logits::top_token;
pub use lists::{StepWidths, Tokens};
pub(crate) use serving::with_other_sequences;

use crate::Error;
use crate::executor::{Executor, Policy, check_positions};
use crate::random::splitmix;

/// Kernels switch at these widths, and together they pass position 256, where bf16 stops counting.
const DEFAULT_WIDTHS: [usize; 14] = [65, 1, 1, 2, 4, 5, 8, 9, 16, 31, 32, 33, 63, 64];
/// The default input grows past a sliding window up to this long.
pub(crate) const MAX_COVERED_WINDOW: usize = 1024;

/// What to feed a model. The default is long and varied enough to expose position, window and width faults.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// Without them, seeded tokens fill the steps.
    pub tokens: Option<Tokens>,
    /// Without them, given tokens run as a prefill and a few short steps.
    pub steps: Option<StepWidths>,
    /// Further steps, each with the token that the reference finds most likely.
    pub generate: usize,
}

impl Input {
    /// The steps to run on `model`. This runs the reference if there are tokens to generate.
    pub fn schedule(&self, model: &Model) -> Result<Schedule, Error> {
        let graph = model.graph();
        let widths = match (&self.steps, &self.tokens) {
            (Some(StepWidths(widths)), _) => widths.clone(),
            (None, Some(Tokens(tokens))) => match tokens.len() {
                0..=2 => vec![1; tokens.len()],
                count @ 3..16 => vec![count - 1, 1],
                count => vec![count - 7, 1, 1, 5],
            },
            (None, None) => default_widths(graph),
        };
        let steps: usize = widths.iter().sum();
        let tokens = self.tokens.clone().map_or_else(|| seeded_tokens(steps, graph), |Tokens(ids)| ids);
        if tokens.is_empty() {
            return Err(Error::NoTokens);
        } else if tokens.len() != steps {
            return Err(Error::StepsDoNotAddUp { steps, tokens: tokens.len() });
        } else if steps.saturating_add(self.generate) > MAX_TOKENS {
            return Err(Error::TooManyTokens);
        }
        let mut rest = &tokens[..];
        let mut schedule = Schedule::consecutive(widths.iter().filter_map(|&width| rest.split_off(..width)));
        check_vocabulary(&schedule, graph)?;
        check_positions(graph, steps + self.generate)?;
        check_memory(steps + self.generate, graph)?;
        generate(graph, &mut schedule, self.generate)?;
        Ok(schedule)
    }
}

/// The same `count` tokens for every run of a model.
pub(crate) fn seeded_tokens(count: usize, graph: &Graph) -> Vec<u32> {
    (0..count).map(|index| (splitmix(0, index) % graph.vocabulary as u64) as u32).collect()
}

/// Each limit on the keys that attention sees: its length, what it is, and the faults that only a longer run shows.
pub(crate) fn key_limits(graph: &Graph) -> impl Iterator<Item = (usize, &'static str, &'static str)> {
    graph.nodes.iter().flat_map(|node| {
        let (window, chunk) = node.op.as_attention().map_or((None, None), |op| (op.window, op.chunk));
        let chosen = if let Op::ChooseKeys(op) = &node.op { Some(op.width()) } else { None };
        let all = [
            (window, "sliding window", "window faults"),
            (chunk, "attention chunk", "chunk faults"),
            (chosen, "indexer's budget", "faults in its choice"),
        ];
        all.into_iter().filter_map(|(length, what, faults)| Some((length?, what, faults)))
    })
}

fn default_widths(graph: &Graph) -> Vec<usize> {
    let mut widths = DEFAULT_WIDTHS.to_vec();
    let lengths = key_limits(graph).map(|(length, ..)| length);
    let longest = lengths.filter(|&length| length <= MAX_COVERED_WINDOW).max().unwrap_or(0);
    // The first step passes the window, and the run wraps it twice.
    let later: usize = widths[1..].iter().sum();
    widths[0] = widths[0].max(longest + 1).max((2 * longest + 1).saturating_sub(later));
    // A graph that holds for few positions keeps the narrow steps, and gives up the widest.
    let limit = graph.positions.unwrap_or(usize::MAX);
    widths[0] = widths[0].min(limit.div_ceil(2).max(limit.saturating_sub(later)));
    while widths.iter().sum::<usize>() > limit {
        widths.pop();
    }
    widths
}

/// Adds `count` steps of the reference's most likely token.
fn generate(graph: &Graph, schedule: &mut Schedule, count: usize) -> Result<(), Error> {
    let mut reference = Executor::new(graph, Cpu, Precision::F32, Policy::Keep, schedule.positions() + count);
    let mut tokens = schedule.joined().steps.remove(0).tokens;
    for _ in 0..count {
        tokens = vec![top_token(reference.next_logits(&tokens, schedule.rows() - tokens.len())?.row(0))];
        schedule.push(&tokens);
        // A head may have more columns than the embedding has rows.
        check_vocabulary(schedule, graph)?;
    }
    Ok(())
}

pub(crate) fn check_vocabulary(schedule: &Schedule, graph: &Graph) -> Result<(), Error> {
    let mut tokens = schedule.steps.iter().flat_map(|step| &step.tokens);
    match tokens.find(|&&token| token as usize >= graph.vocabulary) {
        Some(&token) => Err(Error::TokenPastVocabulary { token, vocabulary: graph.vocabulary }),
        None => Ok(()),
    }
}

/// A run holds one layer's activations for all tokens, and more. Asking the system for that much, without touching
/// it, refuses at once a run that would otherwise be killed after hours.
fn check_memory(tokens: usize, graph: &Graph) -> Result<(), Error> {
    let layers = graph.blocks.iter().filter(|block| block.layer.is_some());
    let widths =
        layers.map(|block| graph.nodes[block.nodes.clone()].iter().map(|node| node.width).sum::<usize>());
    let bytes = widths.max().unwrap_or(1).saturating_mul(tokens * size_of::<f32>());
    let refusal = Error::OutOfMemory { tokens, megabytes: bytes >> 20 };
    memmap2::MmapMut::map_anon(bytes).map(drop).or(Err(refusal))
}

/// What a report notes about running `schedule` on `model`.
pub(crate) fn input_notes(schedule: &Schedule, model: &Model) -> Vec<String> {
    bos_note(schedule, model).into_iter().chain(blind_spots(schedule, model.graph())).collect()
}

/// Says so if the run lacks the BOS that the model's tokenizer adds, or has it twice. Seeded tokens are no text.
fn bos_note(schedule: &Schedule, model: &Model) -> Option<String> {
    let timeline = layerdiff_core::Timeline::new(schedule);
    let first = Vec::from_iter(timeline.histories.first()?.iter().map(|&row| timeline.rows[row].token));
    let start = &first[..first.len().min(2)];
    let bos = (*start != seeded_tokens(start.len(), model.graph())).then(|| model.added_bos())??;
    match *start {
        [first, ..] if first != bos => Some(format!(
            "the run starts with token {first}, and not with the BOS, {bos}, that this model's tokenizer adds; a model may give nonsense without it"
        )),
        [_, second] if second == bos => Some(format!(
            "the run starts with the BOS, {bos}, twice, as when a chat template and the tokenizer each add one"
        )),
        _ => None,
    }
}

/// The kinds of fault that `schedule` cannot expose.
pub(crate) fn blind_spots(schedule: &Schedule, graph: &Graph) -> Vec<String> {
    let advice = "no step follows another, so faults in the KV cache cannot show; add a second step";
    let one_step = schedule
        .steps
        .iter()
        .all(|step| step.segments().all(|rows| step.places[rows.start].position == 0))
        .then(|| advice.to_owned());
    let unreached = key_limits(graph).filter(|&(length, ..)| length >= schedule.positions());
    let short = unreached.min().map(|(length, what, faults)| {
        format!("the run is no longer than the {what} of {length}, so {faults} cannot show")
    });
    let lifted = schedule.places().any(|place| place.options.ignores_window).then(|| {
        "the caller's mask let some tokens see past the model's sliding window, and they were judged so"
            .to_owned()
    });
    one_step.into_iter().chain(short).chain(lifted).collect()
}
