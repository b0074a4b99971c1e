//! The figures of a model's run, as a terminal shows them.

use std::fmt::{self, Formatter};

use super::{ModelInput, Prediction, Run};
use crate::wording::{figure, line, token, top_list};

pub(crate) fn figures(runs: &[Run], input: &ModelInput, f: &mut Formatter<'_>) -> fmt::Result {
    writeln!(f)?;
    line(f, 0, &input.to_string())?;
    let ran: Vec<&Run> = runs.iter().filter(|run| !run.layers.is_empty()).collect();
    // More than four runs do not fit side by side.
    ran.chunks(4).try_for_each(|runs| layers(f, runs))?;
    for run in ran {
        run.prediction.iter().try_for_each(|prediction| predicted(f, run, prediction))?;
    }
    Ok(())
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
    prediction.against_reference().iter().try_for_each(|remark| line(f, 2, remark))
}
