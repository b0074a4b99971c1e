//! A trace's steps, and a line for each of its taps.

use std::fmt::{self, Formatter};

use layerdiff_cpu::parallel;
use layerdiff_model::graph_order;
use layerdiff_report::Token;
use layerdiff_report::wording::{Align, COLUMNS, count, escaped, line, list, table, titled, top_list};
use layerdiff_trace::Trace;
use layerdiff_trace::logits::{LOGITS, top_tokens};
use serde::Serialize;

use super::{Statistics, check_step, positions, tensors};
use crate::Error;

/// Steps, and ids in a step, that the text spells out.
const SHOWN: usize = 16;

/// What a trace holds. It prints as `layerdiff show` does, and serializes as its `--json`.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    trace: String,
    engine: Option<String>,
    allow: Vec<String>,
    steps: Vec<StepView>,
    /// In graph order.
    taps: Vec<Statistics>,
    warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
struct StepView {
    step: usize,
    /// The first token's, if the trace tells.
    position: Option<usize>,
    tokens: Vec<Option<u32>>,
    /// The best next tokens, if the step has whole logits.
    top: Vec<Token>,
}

impl Overview {
    /// Reads every tap in `only` that step, or in all.
    pub fn new(trace: &Trace, only: Option<usize>) -> Result<Self, Error> {
        check_step(trace, only)?;
        let (info, positions, logits) = (trace.import_info(), positions(trace), trace.tensors(LOGITS));
        let steps =
            trace.schedule().spans().enumerate().filter(|(step, _)| only.is_none_or(|only| only == *step));
        let steps = steps.map(|(step, (fed, rows))| {
            let found = logits.binary_search_by_key(&step, |tensor| tensor.step).ok();
            let whole = found.map(|index| &logits[index]).filter(|tensor| !tensor.values.is_printed());
            let top =
                whole.map_or_else(Vec::new, |tensor| top_tokens((&tensor.row(rows.end - 1).values).into()));
            let ids = rows.zip(&fed.tokens).map(|(row, &id)| (row < info.known_tokens).then_some(id));
            StepView { step, position: info.has_positions.then_some(fed.start()), tokens: ids.collect(), top }
        });
        let mut names = Vec::from_iter(trace.all_taps());
        names.sort_by_cached_key(|(name, _)| graph_order(name));
        let statistics = |&(name, own): &(&str, &str)| {
            let mut tensors = tensors(trace, name, only);
            // Each step's cache holds the earlier ones, so only the latest counts.
            tensors.reverse();
            tensors.dedup_by(|earlier, later| later.rows.start < earlier.rows.end);
            tensors.reverse();
            (!tensors.is_empty()).then(|| Statistics::new(own, &tensors, &positions))
        };
        let mut warnings = info.remarks();
        let unreadable = names.iter().filter(|(name, _)| trace.tensors(name).is_empty()).map(|(_, own)| *own);
        let unread = Vec::from_iter(unreadable);
        warnings.extend(titled("not shown, for want of a step, a type or a shape", list(&unread)));
        Ok(Self {
            trace: trace.path().display().to_string(),
            engine: trace.metadata().engine.clone(),
            allow: trace.metadata().allow.clone(),
            steps: steps.collect(),
            taps: parallel::map(&names, statistics).into_iter().flatten().collect(),
            warnings,
        })
    }

    /// The lines between the steps and the taps.
    fn remarks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.steps.len() > SHOWN {
            lines.push(format!("--step and --json have {}", count(self.steps.len() - SHOWN, "more step")));
        }
        let not_finite = self.taps.iter().filter_map(|tap| Some((tap, tap.non_finite()?)));
        // The cache carries a NaN into the earlier taps of later steps.
        let first = not_finite.min_by_key(|(tap, _)| tap.first_non_finite.map_or(0, |at| at[0]));
        lines.extend(first.map(|(tap, non_finite)| format!("first not finite: {}: {non_finite}", tap.tap)));
        lines.extend(titled("allowed", self.allow.join(", ")));
        let printed = Vec::from_iter(self.taps.iter().filter(|tap| tap.precision.is_none()));
        if !printed.is_empty() {
            let known: usize = printed.iter().map(|tap| tap.known).sum();
            let all = count(printed.iter().map(|tap| tap.values()).fold(0, usize::saturating_add), "value");
            let note = format!("the text holds {known} of {all}, to four decimals; its figures are of those");
            lines.extend(titled("note", note));
        }
        lines.extend(self.warnings.iter().map(|note| format!("note: {note}")));
        lines
    }

    fn write_taps(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let head = ["shape", "type", "min", "max", "mean", "rms"].map(str::to_owned).to_vec();
        let cells = |tap: &Statistics| {
            [&[format!("{:?}", tap.shape), tap.kind().to_owned()][..], &tap.figures()].concat()
        };
        let figures =
            table(&Vec::from_iter([head].into_iter().chain(self.taps.iter().map(cells))), Align::Right);
        let taps = self.taps.iter().map(|tap| (escaped(&tap.tap), tap.non_finite()));
        let rows = Vec::from_iter([("tap".to_owned(), None)].into_iter().chain(taps));
        let room = COLUMNS.saturating_sub(figures[0].len());
        let width =
            rows.iter().map(|row| row.0.chars().count()).filter(|&length| length <= room).max().unwrap_or(0);
        for ((name, non_finite), cells) in rows.iter().zip(figures) {
            // A name that leaves no room for its figures has them in the next line.
            let gap = if name.chars().count() > width { format!("\n{:width$}", "") } else { String::new() };
            writeln!(f, "{name:width$}{gap}{cells}")?;
            non_finite.iter().try_for_each(|non_finite| line(f, 2, non_finite))?;
        }
        Ok(())
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let engine = self.engine.as_ref().map_or(String::new(), |engine| format!(" ({engine})"));
        let (steps, taps) = (count(self.steps.len(), "step"), count(self.taps.len(), "tap"));
        line(f, 0, &format!("{}{engine}: {steps}, {taps}", self.trace))?;
        self.steps.iter().take(SHOWN).try_for_each(|step| step.write(f))?;
        self.remarks().iter().try_for_each(|remark| line(f, 2, remark))?;
        writeln!(f)?;
        self.write_taps(f)
    }
}

impl StepView {
    fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let id = |id: &Option<u32>| id.map_or("?".to_owned(), |id| id.to_string());
        let ids = Vec::from_iter(self.tokens.iter().take(SHOWN).map(id)).join(" ");
        let more = if self.tokens.len() > SHOWN { " ..." } else { "" };
        let fed = self.position.map_or("unknown tokens; give --tokens".to_owned(), |position| {
            format!("{} from position {position}: {ids}{more}", count(self.tokens.len(), "token"))
        });
        line(f, 2, &format!("step {}: {fed}", self.step))?;
        if self.top.is_empty() { Ok(()) } else { line(f, 4, &format!("top logits: {}", top_list(&self.top))) }
    }
}
