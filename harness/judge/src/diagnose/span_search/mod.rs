//! Looks for the cause of a fault that may lie in any of several ops, because taps are missing.
//!
//! `attempts` lists each known mistake with the ops that may make it. `replay` runs the span with one of them on a few
//! rows, and `fit` finds the mistake's value. A short span gets every attempt. A long one, up to a whole model, gets them
//! in order of promise, until one fits or the [`SearchBudget`] is spent.

mod attempts;
mod fit;
mod replay;

use std::collections::BTreeSet;

use layerdiff_core::Row;
use layerdiff_cpu::parallel;
use layerdiff_model::{Node, NodeId};
use layerdiff_report::Cause;
use layerdiff_report::wording::{figure, grouped};

use self::attempts::{Attempt, attempts};
use self::fit::Replays;
use self::replay::SpanReplay;
use crate::budget::{SearchBudget, SpanDiagnosis};
use crate::diagnose::fitter::{Fit, best_causes};
use crate::diagnose::search::rows_to_try;
use crate::ops::{Mistake, MistakeKind, Neighbour};
use crate::replay::{Assessment, Status, UnrecordedSpan, spread};

/// A span is short if one replay of it takes no more multiply-adds than this.
const SHORT_SPAN: usize = 200_000_000;
/// Wrong rows that are enough to tell mistakes apart.
const ROWS: usize = 6;
/// The attempts whose first guesses are replayed side by side, before the most promising one is taken further.
const WAVE: usize = 6;
/// A first guess is promising if some multiple of what it changes removes this share of the squared error.
const PROMISING: f64 = 0.25;
/// After an attempt that leaves this share of the squared error, only those in the same kind of op are worth making.
const NEARLY_ALL: f64 = 1e-3;

/// The causes among `mistakes` that fit. `around_last` has the tensors that the span's last op could read by mistake.
///
/// `searched` has the nodes on which the budget was spent. It is spent once on each, whatever its batches of rows.
pub(crate) fn causes(
    span: &UnrecordedSpan,
    assessment: &Assessment,
    around_last: &[Neighbour],
    mistakes: &[&'static Mistake],
    searched: &mut BTreeSet<NodeId>,
) -> SpanDiagnosis {
    if assessment.status == Status::Suspect && !span.is_searched_if_suspect(&assessment.tally) {
        return SpanDiagnosis::default();
    }
    // A mistake at an unknown element would need a search of its own, and rounding drowns in the noise.
    let mut mistakes = mistakes.to_vec();
    mistakes.retain(|each| !each.is_local() && each.kind != MistakeKind::Rounding);
    let sample = rows_of_short_span(span, assessment);
    if let Some(replay) = SpanReplay::new(span, assessment, around_last, &sample, None) {
        let all = attempts(&replay, &mistakes);
        let fits =
            parallel::map(&all, |attempt| Some((Replays::new(attempt, &replay).completed().fit()?, attempt)));
        let mut fits = Vec::from_iter(fits.into_iter().flatten());
        // A factor on some unrecorded tensor imitates many a mistake, and says less than any.
        let is_factor = |attempt: &Attempt| attempt.mistake.kind == MistakeKind::Factor;
        let best = fits
            .iter()
            .filter(|it| !is_factor(it.1))
            .map(|((score, _), _)| *score)
            .fold(f64::INFINITY, f64::min);
        fits.retain(|((score, _), attempt)| !is_factor(attempt) || 1.1 * score + 1e-3 < best);
        let causes = best_causes(fits.iter().map(|(fit, _)| fit.clone()).collect());
        return SpanDiagnosis {
            causes: causes.into_iter().map(|it| in_any_place(it, &fits)).collect(),
            remark: None,
        };
    }
    // A run that would pass spends nothing.
    let cannot_pass = assessment.status == Status::Wrong || span.is_far(&assessment.tally);
    let Some(source) = span.source.filter(|_| cannot_pass && searched.insert(span.last())) else {
        return SpanDiagnosis::default();
    };
    let errors: f64 = assessment.tally.rows.iter().map(|sums| sums.z2.min(1e30)).sum();
    let search = LongSearch { span, assessment, around_last, budget: source.budget };
    source.budget.once((span.last(), errors.to_bits()), || search.run(&mistakes).unwrap_or_default())
}

/// `cause`, with every op in which its mistake gives the same result, as a factor does all along a product.
fn in_any_place(cause: Cause, fits: &[(Fit, &Attempt)]) -> Cause {
    let Some(((score, _), own)) = fits.iter().find(|((_, other), _)| other.text == cause.text) else {
        return cause;
    };
    let is_same = |((other_score, other), attempt): &&(Fit, &Attempt)| {
        let values = cause.value.zip(other.value);
        (other.kind, attempt.nodes.len(), own.nodes.len()) == (cause.kind, 1, 1)
            && *other_score <= 1.1 * score + 1e-3
            && values.is_none_or(|(a, b)| (a - b).abs() <= 0.01 * a.abs())
    };
    let places = Vec::from_iter(fits.iter().rev().filter(is_same).map(|(_, attempt)| attempt.place.as_str()));
    match &places[..] {
        [last, .., first] => {
            let all = format!("{last}, or as early as in {first}");
            Cause { text: cause.text.replacen(&own.place, &all, 1), ..cause }
        }
        _ => cause,
    }
}

/// The rows to compare. There are none if the span's values are no longer held, or if no wrong row is cheap enough.
fn rows_of_short_span(span: &UnrecordedSpan, assessment: &Assessment) -> Vec<Row> {
    let work = |&id: &NodeId| {
        let Node { op, width, .. } = &span.graph.nodes[id];
        // A recurrent op passes over its state several times for each token.
        width * op.terms_per_value(0) * if op.is_recurrent() { 4 } else { 1 }
    };
    let affordable = SHORT_SPAN / span.nodes.iter().map(work).sum::<usize>().max(1);
    let (mut sample, needs_earlier) = (rows_to_try(assessment), span.last_with_history().is_some());
    sample.retain(|row| {
        span.values.is_some() && if needs_earlier { row.index < affordable } else { ROWS <= affordable }
    });
    if assessment.status == Status::Suspect {
        // Small mistakes in positions and windows grow along the run.
        sample.drain(..sample.len().saturating_sub(2 * ROWS));
    } else {
        // A value that fits neighbouring rows may still change along the run.
        sample = spread(&sample, ROWS);
    }
    sample
}

/// The search of a span that takes too long to replay under every guess.
struct LongSearch<'a> {
    span: &'a UnrecordedSpan<'a>,
    assessment: &'a Assessment<'a>,
    around_last: &'a [Neighbour],
    budget: &'a SearchBudget,
}

/// What the attempts so far have shown.
#[derive(Default)]
struct Progress {
    fits: Vec<Fit>,
    /// The least share of the squared error that an attempt has left, and the kind of op that it is in.
    closest: Option<(f64, &'static str)>,
    /// The same share for the closest attempt that is no cause, with what can be said of it.
    near_miss: Option<(f64, String)>,
}

impl Progress {
    /// Whether `attempt` could still change the answer.
    fn is_open(&self, attempt: &Attempt) -> bool {
        /// No other mistake imitates one so well that it leaves only this share of the squared error.
        const UNIQUE: f64 = 1e-5;
        self.closest.is_none_or(|(left, op)| attempt.op == op && (self.fits.is_empty() || left > UNIQUE))
    }
}

impl<'a> LongSearch<'a> {
    fn run(&self, mistakes: &[&'static Mistake]) -> Option<SpanDiagnosis> {
        /// With fewer replays than this, hardly any mistake is found.
        const MIN_REPLAYS: f64 = 8.0;
        let few = self.fewest_rows()?;
        let work = replay::work(self.span, few.last()?);
        if work * MIN_REPLAYS > self.budget.left() {
            let remark = format!(
                "no known mistake was tried, as each try takes about {} s; raise --search-seconds",
                figure(SearchBudget::seconds_of(work))
            );
            return Some(SpanDiagnosis { causes: Vec::new(), remark: Some(remark) });
        }
        let (narrow, wide) = (self.replay(&few)?, self.replay(&self.more_rows(&few))?);
        let all = attempts(&narrow, mistakes);
        let start = |attempt| Replays::new(attempt, if attempt.looks_ahead { &wide } else { &narrow });
        let mut waiting = Vec::from_iter(all.iter().rev().map(start));
        let (mut progress, mut begun) = (Progress::default(), Vec::<Replays>::new());
        while self.budget.left() > 0.0 && !(waiting.is_empty() && begun.is_empty()) {
            let count = ((self.budget.left() / work) as usize).clamp(1, WAVE);
            let wave = waiting.drain(waiting.len().saturating_sub(count)..).rev();
            begun.extend(parallel::map(wave, Replays::begun));
            // The sort is stable, so that of equals the likelier attempt comes first.
            begun.sort_by(|a, b| b.promise().total_cmp(&a.promise()));
            let mut taken = Vec::from_iter(begun.extract_if(.., |replays| replays.is_complete()));
            let is_due = |best: &Replays| waiting.is_empty() || best.promise() >= PROMISING;
            taken.extend(begun.first().is_some_and(is_due).then(|| begun.remove(0)));
            for replays in taken {
                if progress.is_open(replays.attempt) {
                    self.conclude(&replays.completed(), &wide, &mut progress);
                }
            }
            [&mut waiting, &mut begun]
                .into_iter()
                .for_each(|all| all.retain(|it| progress.is_open(it.attempt)));
        }
        let remark = match (progress.near_miss, waiting.len() + begun.len()) {
            _ if !progress.fits.is_empty() => None,
            (Some((_, remark)), _) => Some(remark),
            (None, 0) if self.budget.left() > 0.0 => {
                self.span.crosses_layers().then(|| "no known mistake fits if every layer makes it".to_owned())
            }
            (None, left) => Some(format!(
                "the time to search ran out after {} of {} tries of known mistakes; raise --search-seconds",
                grouped(all.len().saturating_sub(left.max(1))),
                grouped(all.len())
            )),
        };
        Some(SpanDiagnosis { causes: best_causes(progress.fits), remark })
    }

    /// Takes in a finished attempt. It is a cause only if it also fits the rows of `wide`.
    fn conclude(&self, replays: &Replays, wide: &SpanReplay, progress: &mut Progress) {
        let Some((left, cause)) =
            replays.closest().filter(|(left, _)| *left < NEARLY_ALL || replays.fit().is_some())
        else {
            return;
        };
        let confirmed = replays.fit().map(|_| replays.repeated_on(wide));
        let left = confirmed.as_ref().map_or(left, |on_more| on_more.share_left());
        if left < NEARLY_ALL || confirmed.iter().any(|on_more| on_more.fit().is_some()) {
            progress.closest =
                progress.closest.filter(|best| best.0 <= left).or(Some((left, replays.attempt.op)));
        }
        let remark = match confirmed.map(|on_more| on_more.fit()) {
            Some(Some(fit)) => return progress.fits.push(fit),
            Some(None) => format!(
                "no known mistake fits all tokens; this one fits the first wrong ones: {}",
                cause.text
            ),
            None => format!(
                "no known mistake leaves mere rounding; this one leaves {} of the error: {}; if the engine rounds \
                 more than its taps show, pass --activations or --allow",
                figure(left.sqrt()),
                cause.text
            ),
        };
        progress.near_miss = progress.near_miss.take().filter(|best| best.0 <= left).or(Some((left, remark)));
    }

    fn replay(&self, sample: &[Row]) -> Option<SpanReplay<'a>> {
        SpanReplay::new(self.span, self.assessment, self.around_last, sample, Some(self.budget))
    }

    /// The first wrong row, and the next few if they cost little more. A row or two that are right come with them, as
    /// those rule out most mistakes within one layer.
    fn fewest_rows(&self) -> Option<Vec<Row>> {
        let tally = &self.assessment.tally;
        let mut wrong = Vec::from_iter(tally.wrong_rows().iter().map(|sums| sums.row));
        if wrong.is_empty() {
            let most = tally.rows.iter().map(|sums| sums.z2).fold(0.0, f64::max);
            wrong.extend(tally.rows.iter().filter(|sums| 2.0 * sums.z2 >= most).map(|sums| sums.row));
        }
        let first = *wrong.first()?;
        let end = first.index + (first.index / 4).max(3);
        let operands = &self.assessment.observed.operands;
        let is_alike = |row: &&Row| operands.split(&[**row, first]).len() == 1;
        let earlier = tally.rows.iter().map(|sums| &sums.row).filter(|row| row.index < first.index);
        let later = wrong.iter().take_while(|row| row.index <= end).filter(is_alike).take(ROWS);
        Some(earlier.filter(is_alike).take(2).chain(later).copied().collect())
    }

    /// `few` with rows of later steps, as far as a small share of the budget reaches.
    fn more_rows(&self, few: &[Row]) -> Vec<Row> {
        const SHARE: f64 = 1.0 / 40.0;
        const MIN_REACH: usize = 64;
        let last = few[few.len() - 1];
        let mut rows = Vec::from_iter(self.assessment.tally.rows.iter().map(|sums| sums.row));
        rows.retain(|row| {
            row.index > last.index && (row.index < MIN_REACH.max(2 * last.index) || row.step == last.step)
        });
        rows.truncate(
            rows.partition_point(|row| replay::work(self.span, row) <= SHARE * self.budget.total()),
        );
        rows.reverse();
        let mut rows = spread(&rows, ROWS);
        rows.reverse();
        [few, &rows].concat()
    }
}
