//! A bisection's cases as a terminal shows them, one to a line.

use std::fmt::{self, Formatter};

use layerdiff_model::split_layer;
use layerdiff_report::wording::{Align, COLUMNS, count, escaped, figure, line, table, token, top_list};

use super::{Agreement, BisectCase, BisectRun, Symptom};
use crate::Run;

/// The widest that a column of names or tokens gets.
const LONGEST_CELL: usize = 28;

pub(super) fn cases(runs: &[Run<BisectRun>], f: &mut Formatter<'_>) -> fmt::Result {
    for run in runs.iter().filter(|run| !run.cases.is_empty()) {
        writeln!(f)?;
        line(f, 0, &format!("{}, after a prompt of {}", run.engine, count(run.prompt, "token")))?;
        write_cases(f, &run.cases)?;
    }
    Ok(())
}

fn result(case: &BisectCase) -> &'static str {
    match (case.symptom, case.agreement) {
        (Some(Symptom::Nan), _) => "NaN",
        (Some(Symptom::Inf), _) => "Inf",
        (Some(Symptom::Collapse), _) => "COLLAPSED",
        (Some(Symptom::Bits), _) => "BITS",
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
    let cut = |[cells @ .., _]: &[String; 8]| cells.iter().map(|cell| fitted(cell, LONGEST_CELL)).collect();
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
