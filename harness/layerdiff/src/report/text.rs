//! The report as a terminal shows it: the answer first, then the figures behind it.

use std::fmt::{self, Formatter};

use layerdiff_judge::Fault;

use super::{Prediction, Report, Run, Verdict};
use crate::wording::{LISTED, count, figure, grouped, line, list, number, token, top_list};

/// Faults that are spelled out. A broken kernel is wrong in every layer, so the rest are only named.
const DETAILED_FAULTS: usize = 4;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for run in &self.runs {
            answer(f, run)?;
        }
        for warning in &self.warnings {
            line(f, 0, &format!("note: {warning}"))?;
        }
        writeln!(f)?;
        line(
            f,
            0,
            &format!(
                "{}: {} in {}",
                self.model,
                count(self.tokens, "token"),
                count(self.steps.len(), "step")
            ),
        )?;
        let ran: Vec<&Run> = self.runs.iter().filter(|run| !run.layers.is_empty()).collect();
        // More than four runs do not fit side by side.
        ran.chunks(4).try_for_each(|runs| layers(f, runs))?;
        for run in ran {
            run.prediction.iter().try_for_each(|prediction| predicted(f, run, prediction))?;
        }
        Ok(())
    }
}

fn answer(f: &mut Formatter<'_>, run: &Run) -> fmt::Result {
    let engine =
        run.device.as_ref().map_or_else(|| run.engine.clone(), |device| format!("{} ({device})", run.engine));
    let precision = run.precision.map_or("", |precision| precision.name());
    let wrong: usize = run.faults.iter().map(|fault| fault.steps).sum();
    let reason = run.reason.clone().unwrap_or_default();
    let (word, summary) = match run.verdict {
        Verdict::Pass => ("PASS", format!("{} judged in {precision}, none wrong", count(run.judged, "op"))),
        Verdict::Fail => {
            ("FAIL", format!("{} of {} wrong in {precision}", grouped(wrong), count(run.judged, "op")))
        }
        Verdict::Inconclusive => ("INCONCLUSIVE", reason),
        Verdict::Skipped => ("SKIPPED", reason),
    };
    line(f, 0, &format!("{word}  {engine}: {summary}"))?;
    run.faults.iter().take(DETAILED_FAULTS).try_for_each(|found| fault(f, found))?;
    let more: Vec<&str> = run.faults.iter().skip(DETAILED_FAULTS).map(|fault| fault.tap.as_str()).collect();
    let lists = [
        ("also wrong", list(&more)),
        ("allowed", run.allow.join(", ")),
        ("not judged", list(&run.unjudged)),
        ("no kernel, so run by the reference and not judged", run.filled_in.join(", ")),
    ];
    for (title, names) in lists.iter().filter(|(_, names)| !names.is_empty()) {
        line(f, 2, &format!("{title}: {names}"))?;
    }
    for warning in run.warnings.iter().take(LISTED) {
        line(f, 2, &format!("note: {warning}"))?;
    }
    if run.warnings.len() > LISTED {
        line(f, 2, &format!("--json has {}", count(run.warnings.len() - LISTED, "more note")))?;
    }
    Ok(())
}

fn fault(f: &mut Formatter<'_>, fault: &Fault) -> fmt::Result {
    let (worst, missing) = (&fault.worst, &fault.missing_taps);
    let op = if missing.is_empty() {
        fault.op.to_owned()
    } else {
        format!("{} or an unrecorded op before it", fault.op)
    };
    line(f, 2, &format!("{}   {op}, step {}, from position {}", fault.tap, fault.step, fault.position))?;
    let ratio = match worst.ratio {
        ratio @ ..10.0 => format!(", {ratio:.1} times what {} rounding explains", fault.precision),
        ratio @ ..1e9 => {
            format!(", {} times what {} rounding explains", grouped(ratio as usize), fault.precision)
        }
        _ => String::new(),
    };
    let (got, expected) = (number(worst.got.into()), number(worst.expected));
    line(
        f,
        4,
        &format!(
            "worst element [{}, {}]: got {got}, expected {expected}{ratio}",
            worst.position, worst.column
        ),
    )?;
    line(f, 4, &format!("pattern: {}", fault.pattern))?;
    for cause in &fault.causes {
        line(f, 4, &format!("consistent with: {}", cause.text))?;
    }
    if fault.causes.is_empty() {
        line(f, 4, "no known mistake fits")?;
    }
    if missing.is_empty() { Ok(()) } else { line(f, 4, &format!("to narrow it, record: {}", list(missing))) }
}

fn layers(f: &mut Formatter<'_>, runs: &[&Run]) -> fmt::Result {
    const CELL: usize = 19;
    let names: Vec<&str> = runs[0].layers.iter().map(|layer| layer.name.as_str()).collect();
    let width = names.iter().map(|name| name.len()).max().unwrap_or(0);
    let mut row = |title: &str, cell: &dyn Fn(&Run) -> String| {
        let cells: String = runs.iter().map(|run| format!("{:CELL$}", cell(run))).collect();
        writeln!(f, "{}", format!("{title:width$}  {cells}").trim_end())
    };
    if runs.len() > 1 {
        row("", &|run| run.engine.clone())?;
    }
    row("relative error", &|_| format!("{:8}inherited", "own"))?;
    for name in names {
        row(name, &|run| {
            let Some(layer) = run.layers.iter().find(|layer| layer.name == name) else {
                return String::new();
            };
            format!(
                "{:8}{}",
                layer.own.map_or("-".to_owned(), figure) + if layer.failed { "!" } else { "" },
                layer.inherited.map_or("-".to_owned(), figure)
            )
        })?;
    }
    Ok(())
}

fn predicted(f: &mut Formatter<'_>, run: &Run, prediction: &Prediction) -> fmt::Result {
    writeln!(f)?;
    line(
        f,
        0,
        &format!(
            "{} predicts {} by a margin of {:.2}",
            run.engine,
            token(&prediction.top[0]),
            prediction.margin
        ),
    )?;
    line(f, 2, &format!("top after position {}: {}", prediction.position, top_list(&prediction.top)))?;
    if let (Some(best), Some(kl), Some((agreed, all))) =
        (&prediction.reference, prediction.kl, prediction.agreement)
    {
        let agreement = format!("the same best token at {} of {}", grouped(agreed), count(all, "position"));
        line(f, 2, &format!("the reference predicts {}, KL {kl:.1e}; {agreement}", token(best)))?;
    }
    Ok(())
}
