//! A comparison as a terminal shows it: the answer first, then the figures behind it.

use std::fmt::{self, Formatter};

use layerdiff_trace::split_layer;

use super::{Comparison, DiffReport, Divergence, LogitsAgreement, TapDistance};
use crate::Verdict;
use crate::wording::{LISTED, count, escaped, figure, grouped, line, list, number, top_list};

impl fmt::Display for DiffReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [run] = &self.runs;
        let scope = format!("{} over {}", count(run.judged, "tap"), count(run.tokens, "token"));
        let answer = match (run.verdict, run.faults.first()) {
            (Verdict::Pass, _) => format!("PASS  no divergence in {scope}"),
            (_, Some(Divergence { layer: Some(layer), .. })) => {
                format!("FAIL  B diverges from A in layer {layer}")
            }
            (_, Some(_)) => "FAIL  B diverges from A".to_owned(),
            _ => format!("INCONCLUSIVE  {}", run.reason.as_deref().unwrap_or_default()),
        };
        line(f, 0, &answer)?;
        run.faults.iter().chain(run.doubts.iter().take(LISTED)).try_for_each(|jump| divergence(f, jump))?;
        if run.faults.is_empty() {
            let [sharpest, bluntest] = run.sensitivity.map(figure);
            let range =
                if sharpest == bluntest { sharpest } else { format!("{sharpest} to {bluntest}, by tap") };
            line(f, 2, &format!("smallest relative error that could show: {range}"))?;
        }
        for (title, names) in [("allowed", run.allow.join(", ")), ("not compared", list(&run.unjudged))] {
            if !names.is_empty() {
                line(f, 2, &format!("{title}: {names}"))?;
            }
        }
        run.warnings
            .iter()
            .chain(&self.warnings)
            .try_for_each(|note| line(f, 2, &format!("note: {note}")))?;
        writeln!(f)?;
        line(f, 0, &format!("A: {}, in {}", self.trusted, run.precisions[0]))?;
        line(f, 0, &format!("B: {}, in {}", run.engine, run.precisions[1]))?;
        table(f, run)?;
        run.logits.iter().try_for_each(|logits| predictions(f, logits))
    }
}

fn divergence(f: &mut Formatter<'_>, jump: &Divergence) -> fmt::Result {
    line(f, 2, &format!("{}   step {}, from position {}", jump.tap, jump.step, jump.position))?;
    let tokens = count(jump.tokens, "token");
    if jump.error.is_finite() {
        line(
            f,
            4,
            &format!("relative error {}, with {tokens} past {}", figure(jump.error), figure(jump.limit)),
        )?;
    } else {
        line(f, 4, "only one run has NaN or Inf here")?;
    }
    let [got, expected] = [jump.got, jump.expected].map(|value| number(value.into()));
    line(
        f,
        4,
        &format!("worst element [{}, {}]: B has {got}, A has {expected}", jump.position, jump.column),
    )?;
    jump.causes.iter().try_for_each(|cause| line(f, 4, &format!("consistent with: {}", cause.text)))?;
    jump.doubt.iter().try_for_each(|doubt| line(f, 4, &format!("no proof: {doubt}")))
}

/// The last tap of each layer, and every tap of the layer where the distance first jumps.
fn table(f: &mut Formatter<'_>, run: &Comparison) -> fmt::Result {
    let layer = |tap: &TapDistance| split_layer(&tap.tap).map(|(_, layer, _)| layer);
    let opened = run.faults.first().or(run.doubts.first());
    let is_opened = |tap: &TapDistance| opened.is_some_and(|jump| jump.layer == layer(tap));
    let layers = run.taps.chunk_by(|a, b| layer(a).is_some() && layer(a) == layer(b) && !is_opened(a));
    let shown = layers
        .filter_map(<[_]>::last)
        .filter(|tap| tap.jumps || !tap.tap.ends_with(":in") || tap.tap.contains("o_proj"));
    let shown: Vec<&TapDistance> = shown.collect();
    let width = shown.iter().map(|tap| tap.tap.len()).fold("relative error".len(), usize::max).min(80);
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
    let (agreed, all) = logits.agreement;
    let agreement = format!("the same best token at {} of {}", grouped(agreed), count(all, "position"));
    writeln!(f)?;
    line(f, 0, &format!("logits: {agreement}; KL at most {}", figure(logits.worst_kl)))?;
    line(f, 2, &format!("after position {}, KL {}", logits.position, figure(logits.kl)))?;
    line(f, 2, &format!("A: {}", top_list(&logits.trusted_top)))?;
    line(f, 2, &format!("B: {}", top_list(&logits.top)))
}
