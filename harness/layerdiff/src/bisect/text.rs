//! A bisection in words: its answer, and its cases with one to a line.

use std::fmt::{self, Formatter};

use layerdiff_model::split_layer;
use layerdiff_report::summary::{ErrorRow, ErrorTable, Section};
use layerdiff_report::wording::{
    Align, COLUMNS, count, escaped, figure, line, table, titled, token, top_list,
};
use layerdiff_report::{Details, Symptom, Token};

use super::{Agreement, BisectCase, BisectInput, BisectRun};
use crate::Run;

/// The widest that a column of names or tokens gets.
const MAX_CELL: usize = 28;

impl fmt::Display for BisectInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "bisect {}", self.check)
    }
}

impl Details for BisectRun {
    type Subject = BisectInput;

    fn outcome(run: &Run<Self>) -> String {
        let among = |least| run.cases.iter().filter(|case| case.agreement >= least).count();
        let (cases, types) = (count(among(Agreement::SameTokens), "case"), run.coverage.types());
        match (run.faults.first(), among(Agreement::WithinRounding)) {
            (Some(fault), _) => fault.summary().to_owned(),
            (None, 0) => format!("the same bits in {cases}, {types}"),
            (None, differing) => format!("{cases} {types}, none wrong; {differing} within rounding"),
        }
    }

    fn add_to(section: &mut Section, run: &Run<Self>, _: &BisectInput) {
        if let Some(fault) = run.faults.first() {
            // The first cause is the headline, and a doubt beside a fault is most often the same fault again.
            section.faults[0].causes.retain(|cause| cause.text != fault.summary());
            section.faults.truncate(run.faults.len());
        }
        let changes = run.cases.iter().filter(|case| case.kernel_change.is_some());
        let widths = Vec::from_iter(changes.filter_map(|case| Some(case.width?.to_string())));
        section.remarks.extend(titled("widths at which column 0 changes its bits", widths.join(", ")));
        section.name = run.backend.as_ref().unwrap_or(&run.engine).clone();
        let compared = || run.cases.iter().filter(|case| case.agreement >= Agreement::SameBits);
        let column = |text: fn(&BisectCase) -> Option<String>| {
            compared().map(|case| text(case).unwrap_or_default()).collect()
        };
        section.table = ErrorTable {
            caption: "Each row is a case, which is held against its reference. A layer's error is relative.",
            text_columns: vec![
                ("result", column(|case| Some(result(case).to_owned()))),
                ("first tap to differ", column(|case| case.first_difference.clone())),
                ("worst layer", column(|case| Some(case.worst_layer?.to_string()))),
            ],
            columns: vec!["largest logit change", "error of the worst layer"],
            rows: compared().map(row).collect(),
            ..ErrorTable::default()
        };
    }

    fn tokens_mut(&mut self) -> Vec<&mut Token> {
        self.cases.iter_mut().flat_map(|case| case.top.iter_mut().chain(&mut case.watched)).collect()
    }

    fn print(runs: &[Run<Self>], _: &Self::Subject, f: &mut Formatter<'_>) -> fmt::Result {
        for run in runs.iter().filter(|run| !run.cases.is_empty()) {
            writeln!(f)?;
            line(f, 0, &format!("{}, after a prompt of {}", run.engine, count(run.prompt, "token")))?;
            write_cases(f, &run.cases)?;
        }
        Ok(())
    }
}

fn row(case: &BisectCase) -> ErrorRow {
    let errors = vec![case.logit_difference.map(f64::from), case.worst_error];
    ErrorRow { name: case.name.clone(), is_wrong: case.symptom.is_some(), errors, by_token: Vec::new() }
}

fn result(case: &BisectCase) -> &'static str {
    match (case.symptom, case.agreement) {
        (Some(Symptom::Nan), _) => "NaN",
        (Some(Symptom::Inf), _) => "Inf",
        (Some(Symptom::Collapse), _) => "COLLAPSED",
        (Some(Symptom::Bits), _) => "OTHER BITS",
        (_, Agreement::Reference) => "reference",
        (_, Agreement::NotReady) => "not ready",
        (_, Agreement::SameTokens) => "same tokens",
        (_, Agreement::SameBits) => "same bits",
        (_, Agreement::WithinRounding) => "rounding",
        (_, Agreement::Unclear) => "unclear",
        (_, Agreement::Wrong) => "WRONG",
    }
}

fn memory(bytes: u64) -> String {
    let (unit, shift) =
        [("GiB", 30), ("MiB", 20)].into_iter().find(|unit| bytes >> unit.1 > 0).unwrap_or(("KiB", 10));
    format!("{:.1} {unit}", bytes as f64 / f64::from(1 << shift))
}

/// A tap's name from its layer's number on, unless that is all of it.
fn from_layer(tap: &str) -> &str {
    match split_layer(tap) {
        Some((before, _, after)) if !after.is_empty() => &tap[before.len()..],
        _ => tap.trim_start_matches("model."),
    }
}

/// Cuts from the front, as a tap's name tells most at its end.
fn fitted(text: &str, width: usize) -> String {
    let length = text.chars().count();
    if length <= width {
        text.to_owned()
    } else {
        "…".chars().chain(text.chars().skip(length + 1 - width.max(1))).collect()
    }
}

fn write_cases(f: &mut Formatter<'_>, cases: &[BisectCase]) -> fmt::Result {
    let differing = |value: Option<f64>| value.filter(|&value| value != 0.0).map(figure);
    let cells = |case: &BisectCase| {
        [
            Some(case.name.clone()),
            Some(result(case).to_owned()),
            case.accepted.map(|(accepted, drafted)| format!("{accepted} of {drafted}")),
            case.memory.map(memory),
            // Speculation is about all its tokens, and the first says little.
            Some(top_list(&case.top)).filter(|_| cases.iter().all(|case| case.accepted.is_none())),
            differing(case.logit_difference.map(f64::from)),
            case.worst_layer.map(|layer| layer.to_string()),
            case.first_difference.as_ref().map(|tap| from_layer(tap).to_owned()),
        ]
        .map(|cell| escaped(&cell.unwrap_or_default()))
    };
    let mut rows = Vec::from_iter(cases.iter().map(cells));
    let titles = ["case", "result", "accepted", "memory", "top two", "Δlogit", "worst", "first to differ"];
    let title =
        |column: usize| if rows.iter().any(|row| !row[column].is_empty()) { titles[column] } else { "" };
    rows.insert(0, std::array::from_fn(|column| title(column).to_owned()));
    // The last column gets the room that the others leave.
    let cut = |[cells @ .., _]: &[String; 8]| cells.iter().map(|cell| fitted(cell, MAX_CELL)).collect();
    let starts = table(&Vec::from_iter(rows.iter().map(cut)), Align::Left);
    let mut lines = starts.iter().zip(&rows).map(|(start, [.., last])| {
        let whole = format!("{start}{}", fitted(last, COLUMNS.saturating_sub(start.chars().count())));
        whole.trim_end().chars().take(COLUMNS).collect::<String>()
    });
    writeln!(f, "{}", lines.next().unwrap_or_default())?;
    for (case, text) in cases.iter().zip(lines) {
        writeln!(f, "{text}")?;
        if !case.watched.is_empty() {
            let watched = case.watched.iter().map(|each| format!("{} {}", token(each), each.logit));
            line(f, 2, &format!("watched: {}", Vec::from_iter(watched).join(", ")))?;
        }
    }
    Ok(())
}
