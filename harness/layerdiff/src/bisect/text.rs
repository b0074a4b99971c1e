//! A bisection's cases as a terminal shows them, one to a line.

use std::fmt::{self, Formatter};

use layerdiff_model::split_layer;
use layerdiff_report::wording::{COLUMNS, count, escaped, figure, line, token, top_list};

use super::{Agreement, BisectCase, BisectRun, Symptom};
use crate::Run;

/// The widest that a column of names or tokens gets.
const LONGEST_CELL: usize = 28;

pub(super) fn cases(runs: &[Run<BisectRun>], f: &mut Formatter<'_>) -> fmt::Result {
    for run in runs.iter().filter(|run| !run.cases.is_empty()) {
        writeln!(f)?;
        line(f, 0, &format!("{}, after a prompt of {}", run.engine, count(run.prompt, "token")))?;
        table(f, &run.cases)?;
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

fn table(f: &mut Formatter<'_>, cases: &[BisectCase]) -> fmt::Result {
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
    let titles = ["case", "result", "accepted", "memory", "top two", "Δlogit", "worst", "first to differ"];
    let rows = Vec::from_iter(cases.iter().map(cells));
    let width = |column: usize| {
        let longest =
            rows.iter().map(|row| row[column].chars().count()).max().filter(|&longest| longest > 0)?;
        Some((column, longest.min(LONGEST_CELL).max(titles[column].chars().count())))
    };
    let columns = Vec::from_iter((0..titles.len()).filter_map(width));
    let write = |f: &mut Formatter<'_>, row: [&str; 8]| {
        let mut text = String::new();
        for &(column, width) in &columns {
            let left = COLUMNS.saturating_sub(text.chars().count());
            let width = if column == titles.len() - 1 { left } else { width.min(left) };
            if width > 0 {
                text += &format!("{:width$}  ", fitted(row[column], width));
            }
        }
        writeln!(f, "{}", text.trim_end())
    };
    write(f, titles)?;
    for (case, row) in cases.iter().zip(&rows) {
        write(f, row.each_ref().map(String::as_str))?;
        if !case.watched.is_empty() {
            let watched = case.watched.iter().map(|each| format!("{} {}", token(each), each.logit));
            line(f, 2, &format!("watched: {}", Vec::from_iter(watched).join(", ")))?;
        }
    }
    Ok(())
}
