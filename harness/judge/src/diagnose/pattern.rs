//! Says in words where an op is wrong: at which positions, in which steps, heads and columns.

use std::collections::BTreeSet;

use layerdiff_core::Row;
use layerdiff_report::wording::numbered;
use layerdiff_report::{Fault, WorstElement};

use crate::stats::{RowSums, Tally, USUAL_RMS, rms_limit};

/// A fault that says where `tally` is wrong, and nothing else yet.
pub(crate) fn locate(tap: &str, tally: &Tally, head_width: Option<usize>) -> Option<Fault> {
    let (mut wrong, &RowSums { row, farthest: worst, .. }) = (tally.wrong_rows(), tally.farthest()?);
    if wrong.is_empty() {
        wrong = tally.rows.iter().collect();
    }
    let error = |sums: &&RowSums| if sums.non_finite > 0 { f64::INFINITY } else { sums.relative_error() };
    Some(Fault {
        error: wrong.iter().map(error).reduce(f64::max),
        step: wrong[0].row.step,
        sequence: wrong[0].row.named_sequence(),
        position: wrong[0].row.position,
        steps: wrong.chunk_by(|a, b| a.row.step == b.row.step).count(),
        worst: Some(WorstElement {
            step: row.step,
            position: row.position,
            column: worst.column,
            got: worst.got,
            expected: worst.expected,
            ratio: worst.z,
        }),
        pattern: describe(tally, head_width),
        ..Fault::at(tap)
    })
}

fn describe(tally: &Tally, head_width: Option<usize>) -> String {
    let (wrong, all) = (tally.wrong_rows(), &tally.rows);
    if wrong.is_empty() {
        return statistic(tally);
    }
    let non_finite: Vec<&RowSums> = wrong.iter().copied().filter(|sums| sums.non_finite > 0).collect();
    let mut parts = Vec::new();
    if !non_finite.is_empty() {
        parts.push(format!(
            "NaN or infinity is born here, at {}",
            numbered("position", positions(&non_finite))
        ));
    }
    if non_finite.len() < wrong.len() {
        parts.push(rows(&wrong, all));
    }
    parts.extend(sequences(&wrong, all));
    parts.extend(steps(&wrong, all));
    parts.extend(columns(tally, head_width, wrong.len()));
    if all.iter().all(|sums| sums.outliers == 0) {
        parts.push(statistic(tally));
    }
    parts.join("; ")
}

/// What shows the fault, where no single element does.
fn statistic(tally: &Tally) -> String {
    let steps = tally.steps().map(|step| (step[0].row.step, tally.rms_and_limit(step)));
    let failing = steps.filter(|(_, (rms, limit))| rms > limit);
    let statistic = if let Some((step, (rms, limit))) = failing.max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0)) {
        format!(
            "the RMS error of step {step} is {rms:.2} times the rounding scale, where {limit:.2} is the limit"
        )
    } else if let Some(slope) = tally.slope() {
        let (percent, side) = (100.0 * slope.abs(), if slope > 0.0 { "large" } else { "small" });
        // Two significant digits.
        let decimals = (1.0 - percent.log10().floor()).max(0.0) as usize;
        format!("the results are {percent:.decimals$}% too {side} on the whole, which is more than chance")
    } else if let Some(oddity) = &tally.oddity {
        oddity.clone()
    } else if let Some(rms) = tally.steady_rms().filter(|&rms| rms > USUAL_RMS) {
        format!(
            "the RMS error is {rms:.2} times the rounding scale, where healthy engines stay under {USUAL_RMS}"
        )
    } else {
        return "a small, steady error, which no single element shows".to_owned();
    };
    format!("no single element shows it, but {statistic}")
}

fn positions(rows: &[&RowSums]) -> BTreeSet<usize> {
    rows.iter().map(|sums| sums.row.position).collect()
}

fn rows(wrong: &[&RowSums], all: &[RowSums]) -> String {
    let first = wrong[0].row;
    let own = BTreeSet::from_iter(wrong.iter().map(|sums| sums.row.named_sequence()));
    let all =
        Vec::from_iter(all.iter().map(|sums| sums.row).filter(|row| own.contains(&row.named_sequence())));
    let is_later = |row: &&Row| {
        if row.has_neighbours { row.position >= first.position } else { row.index >= first.index }
    };
    let later = all.iter().filter(is_later).count();
    if wrong.len() == all.len() && all.len() > 1 {
        "every position".to_owned()
    } else if wrong.len() == later && later > 2 && wrong.iter().all(|sums| is_later(&&sums.row)) {
        format!("every position from {} on", first.position)
    } else {
        numbered("position", positions(wrong))
    }
}

/// The wrong sequences, if others are right.
fn sequences(wrong: &[&RowSums], all: &[RowSums]) -> Option<String> {
    let own = wrong.iter().map(|sums| sums.row.named_sequence()).collect::<Option<BTreeSet<_>>>()?;
    all.iter()
        .any(|sums| !own.contains(&sums.row.sequence))
        .then(|| format!("only in {}", numbered("sequence", own)))
}

/// What sets the wrong steps apart from the others, if anything does.
fn steps(wrong: &[&RowSums], all: &[RowSums]) -> Option<String> {
    let wrong_steps: BTreeSet<usize> = wrong.iter().map(|sums| sums.row.step).collect();
    let (bad, good): (Vec<_>, Vec<_>) =
        all.iter().map(|sums| sums.row).partition(|row| wrong_steps.contains(&row.step));
    // A few wrong rows are better told by their positions.
    if good.is_empty() || wrong.len() * 2 < bad.len() {
        return None;
    }
    let widths: BTreeSet<usize> = bad.iter().map(|row| row.step_width).collect();
    if bad.iter().all(|row| row.step > 0) && good.iter().all(|row| row.step == 0) {
        Some("in every step but the first".to_owned())
    } else if good.iter().all(|row| !widths.contains(&row.step_width)) {
        Some(format!("only in steps of {}", numbered("width", widths)))
    } else {
        Some(format!("only in {}", numbered("step", wrong_steps)))
    }
}

/// The wrong columns or heads, if they are clearly fewer than all.
fn columns(tally: &Tally, head_width: Option<usize>, wrong_rows: usize) -> Option<String> {
    let (width, rows) = (tally.width(), tally.rows.len());
    let is_wrong = |&column: &usize| {
        tally.columns.outliers[column] > 0
            || (tally.columns.z2[column] / rows as f64).sqrt() > rms_limit(rows)
    };
    let wrong: BTreeSet<usize> = (0..width).filter(is_wrong).collect();
    let (&first, &last) = (wrong.first()?, wrong.last()?);
    let outliers: usize = tally.columns.outliers.iter().sum();
    if outliers == 1 && wrong.len() == 1 {
        return Some(format!("one element, in column {first}"));
    }
    // Where a small error only just shows, the columns that it shows in are chance.
    if outliers * 4 < wrong.len() * wrong_rows {
        return None;
    }
    let head_dim = head_width.unwrap_or(width);
    let heads: BTreeSet<usize> = wrong.iter().map(|column| column / head_dim).collect();
    let within: BTreeSet<usize> = wrong.iter().map(|column| column % head_dim).collect();
    let is_run = last - first + 1 == wrong.len();
    let period = (2..=64)
        .rev()
        .find(|period| wrong.len() > 3 && wrong.iter().all(|column| column % period == first % period));
    if wrong.len() == width {
        None
    } else if heads.len() * head_dim < width && wrong.len() * 2 > heads.len() * head_dim {
        Some(format!("only {} of {}", numbered("head", heads), width / head_dim))
    } else if is_run && last + 1 == width && wrong.len() > 1 {
        Some(format!("only the last {} of {width} columns", wrong.len()))
    } else if is_run && wrong.len() >= 8 && wrong.len().is_power_of_two() && first % wrong.len() == 0 {
        Some(format!("only columns {first}-{last}, one tile of {}", wrong.len()))
    } else if let Some(period) = period {
        Some(format!("only columns that are {} modulo {period}", first % period))
    } else if head_dim < width && heads.len() > 1 && within.len() * 4 <= head_dim * 3 {
        Some(format!("only {} of each head", numbered("column", within)))
    } else {
        (is_run || wrong.len() * 2 <= width).then(|| format!("only {} of {width}", numbered("column", wrong)))
    }
}
