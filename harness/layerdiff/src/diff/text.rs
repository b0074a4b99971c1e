//! A comparison in words and figures.

use std::fmt::{self, Formatter};

use layerdiff_model::layer_of;
use layerdiff_report::Details;
use layerdiff_report::summary::{ErrorRow, ErrorTable, Section, TopTokens};
use layerdiff_report::wording::{count, figure, grouped, line, same_best, top_list, write_table};

use super::{Comparison, DiffInput, LogitsAgreement, TapDistance};
use crate::Run;

impl fmt::Display for DiffInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "A: {}; B: {}", self.trusted, self.other)
    }
}

impl Details for Comparison {
    type Subject = DiffInput;

    fn outcome(run: &Run<Self>) -> String {
        let (taps, tokens) = (count(run.judged, "tap"), count(run.tokens, "token"));
        match run.faults.first().map(|fault| fault.layer) {
            None => format!("no divergence in {taps} over {tokens}"),
            Some(Some(layer)) => format!("B diverges from A in layer {layer}"),
            Some(None) => "B diverges from A".to_owned(),
        }
    }

    fn add_to(section: &mut Section, run: &Run<Self>, _: &DiffInput) {
        if run.values_compared < run.values {
            let (printed, all) = (grouped(run.values_compared), count(run.values, "value"));
            let remark = format!("text holds only corners and a sum: {printed} of {all} were compared");
            section.remarks.push(remark);
        }
        if run.faults.is_empty() {
            let [lowest, highest] = run.sensitivity.map(figure);
            let range = if lowest == highest { lowest } else { format!("{lowest} to {highest}, by tap") };
            section.remarks.push(format!("smallest relative error that could show: {range}"));
        }
        let row = |tap: &TapDistance| ErrorRow {
            name: tap.tap.clone(),
            is_wrong: run.faults.iter().any(|fault| fault.tap == tap.tap),
            errors: vec![Some(tap.median), Some(tap.limit), Some(tap.worst), tap.twin],
            by_token: vec![tap.by_token.clone()],
        };
        section.table = ErrorTable {
            caption: "Each figure is a relative error of B against A. The limit here is that of the median token: the \
                      largest error that the earlier taps explain.",
            map_caption: "Each row is a tap, each column a token, and a stronger colour a larger error. Rounding grows \
                          slowly from row to row, and a fault is a jump.",
            text_columns: Vec::new(),
            columns: vec!["median token", "limit of the median", "worst token", "twin's median"],
            maps: vec!["Distance of B from A"],
            places: run.places.clone(),
            rows: shown_taps(run).into_iter().map(row).collect(),
        };
        section.top = run.logits.as_ref().map(|logits| TopTokens {
            position: logits.position,
            lists: vec![("A".to_owned(), logits.trusted_top.clone()), ("B".to_owned(), logits.top.clone())],
            remark: Some(logits.overall()),
        });
    }

    fn print(runs: &[Run<Self>], input: &Self::Subject, f: &mut Formatter<'_>) -> fmt::Result {
        for run in runs {
            writeln!(f)?;
            line(f, 0, &format!("A: {}, in {}", input.trusted, run.precisions[0]))?;
            line(f, 0, &format!("B: {}, in {}", input.other, run.precisions[1]))?;
            write_taps(f, &shown_taps(run))?;
            run.logits.iter().try_for_each(|logits| write_predictions(f, logits))?;
        }
        Ok(())
    }
}

/// The last tap of each layer, and every tap of the layer where the distance first jumps.
fn shown_taps(run: &Run<Comparison>) -> Vec<&TapDistance> {
    let layer = |tap: &TapDistance| layer_of(&tap.tap);
    let opened = run.faults.first().or(run.doubts.first());
    let is_opened = |tap: &TapDistance| opened.is_some_and(|jump| jump.layer == layer(tap));
    let layers = run.taps.chunk_by(|a, b| layer(a).is_some() && layer(a) == layer(b) && !is_opened(a));
    let last = layers.filter_map(<[_]>::last);
    last.filter(|tap| tap.jumps || !tap.tap.ends_with(":in") || tap.tap.contains("o_proj")).collect()
}

impl LogitsAgreement {
    fn overall(&self) -> String {
        format!("{}; KL at most {}", same_best(self.agreement), figure(self.worst_kl))
    }
}

fn write_taps(f: &mut Formatter<'_>, taps: &[&TapDistance]) -> fmt::Result {
    let twin = if taps.iter().any(|tap| tap.twin.is_some()) { "twin" } else { "" };
    let mut rows = vec![["relative error", "median", "worst", "limit", twin].map(str::to_owned).to_vec()];
    for tap in taps {
        let median = figure(tap.median) + if tap.jumps { "!" } else { "" };
        let others = [tap.worst, tap.limit].into_iter().chain(tap.twin).map(figure);
        rows.push([tap.tap.clone(), median].into_iter().chain(others).collect());
    }
    write_table(f, &rows)
}

fn write_predictions(f: &mut Formatter<'_>, logits: &LogitsAgreement) -> fmt::Result {
    writeln!(f)?;
    line(f, 0, &format!("logits: {}", logits.overall()))?;
    line(f, 2, &format!("after position {}, KL {}", logits.position, figure(logits.kl)))?;
    line(f, 2, &format!("A: {}", top_list(&logits.trusted_top)))?;
    line(f, 2, &format!("B: {}", top_list(&logits.top)))
}
