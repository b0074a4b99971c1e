//! A comparison's figures, as a terminal shows them.

use std::fmt::{self, Formatter};

use layerdiff_report::wording::{escaped, figure, line, top_list};

use super::{Comparison, DiffInput, LogitsAgreement};
use crate::Run;

pub(super) fn figures(run: &Run<Comparison>, input: &DiffInput, f: &mut Formatter<'_>) -> fmt::Result {
    writeln!(f)?;
    line(f, 0, &format!("A: {}, in {}", input.trusted, run.precisions[0]))?;
    line(f, 0, &format!("B: {}, in {}", input.other, run.precisions[1]))?;
    table(f, run)?;
    run.logits.iter().try_for_each(|logits| predictions(f, logits))
}

fn table(f: &mut Formatter<'_>, run: &Run<Comparison>) -> fmt::Result {
    let shown = Comparison::shown_taps(run);
    let width = shown.iter().map(|tap| tap.tap.len()).fold("relative error".len(), usize::max).min(60);
    let has_twin = shown.iter().any(|tap| tap.twin.is_some());
    let mut row = |title: &str, cells: [String; 4]| {
        let cells: String = cells.iter().map(|cell| format!("{cell:10}")).collect();
        writeln!(f, "{}", format!("{:width$}  {cells}", escaped(title)).trim_end())
    };
    row(
        "relative error",
        ["median", "worst", "limit", if has_twin { "twin" } else { "" }].map(str::to_owned),
    )?;
    shown.iter().try_for_each(|tap| {
        let median = figure(tap.median) + if tap.jumps { "!" } else { "" };
        row(
            &tap.tap,
            [median, figure(tap.worst), figure(tap.limit), tap.twin.map(figure).unwrap_or_default()],
        )
    })
}

fn predictions(f: &mut Formatter<'_>, logits: &LogitsAgreement) -> fmt::Result {
    writeln!(f)?;
    line(f, 0, &format!("logits: {}", logits.overall()))?;
    line(f, 2, &format!("after position {}, KL {}", logits.position, figure(logits.kl)))?;
    line(f, 2, &format!("A: {}", top_list(&logits.trusted_top)))?;
    line(f, 2, &format!("B: {}", top_list(&logits.top)))
}
