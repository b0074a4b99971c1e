//! The words and figures of a model's run, for `check`, `verify` and snapshots.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use crate::shell::quoted;
use crate::summary::{ErrorRow, ErrorTable, Section, TopTokens};
use crate::wording::{
    count, figure, grouped, line, numbered, same_best, titled, token, top_list, write_table,
};
use crate::{Details, GreedyTokens, LayerError, ModelInput, ModelRun, Prediction, Run, Token, Verdict};

/// The forms and the names that a report spells out, which is enough for the taps of a layer.
const MAX_FOUND: usize = 24;

impl Details for ModelRun {
    type Subject = ModelInput;

    fn outcome(run: &Run) -> String {
        let tokens = run.greedy.as_ref().map_or(0, |greedy| greedy.positions.len());
        let (ops, types) = (run.judged - tokens, run.coverage.types());
        let judged = match (ops, tokens) {
            (_, 0) => count(ops, "op"),
            (0, _) => count(tokens, "generated token"),
            _ => format!("{} and {}", count(ops, "op"), count(tokens, "generated token")),
        };
        let wrong = |is_token: bool| {
            let faults = run.faults.iter().filter(|fault| (fault.tap == "tokens") == is_token);
            let wrong = faults.map(|fault| fault.steps).sum();
            let all = if is_token { count(tokens, "generated token") } else { count(ops, "op") };
            (wrong > 0).then(|| format!("{} of {all}", grouped(wrong)))
        };
        let wrong = Vec::from_iter([false, true].into_iter().filter_map(wrong)).join(" and ");
        match run.verdict {
            Verdict::Fail => format!("{wrong} wrong {types}"),
            _ if ops == 0 => format!("{judged} greedy within a near tie {types}; no op was judged"),
            _ => format!("{judged} right {types}"),
        }
    }

    fn add_to(section: &mut Section, run: &Run, input: &ModelInput) {
        let filled_in = titled("no kernel, so run by the reference and not judged", run.filled_in.join(", "));
        section.left_out.extend(filled_in);
        section
            .remarks
            .extend(run.greedy.iter().filter(|it| !it.positions.is_empty()).map(GreedyTokens::sentence));
        section.remarks.extend(run.forms.iter().take(MAX_FOUND).map(|form| format!("form: {}", form.text)));
        section.remarks.extend((!run.names.is_empty()).then(|| "names found from the values:".to_owned()));
        section.remarks.extend(run.names.iter().take(MAX_FOUND).map(|map| format!("--map {}", quoted(map))));
        let more = [(run.forms.len(), "more form"), (run.names.len(), "more name")].into_iter();
        let more = more.filter(|(all, _)| *all > MAX_FOUND).map(|(all, noun)| count(all - MAX_FOUND, noun));
        section.remarks.extend(more.map(|more| format!("--json has {more}")));
        section.page_headline = run.wrong_ops(input).map(|wrong| format!("{}: {wrong}", run.full_name()));
        if !run.coverage.steps.is_empty() {
            let widths = run.coverage.steps.iter().filter_map(|&step| input.steps.get(step).copied());
            let widths = Vec::from_iter(BTreeSet::from_iter(widths).into_iter().map(grouped));
            section.covered.push(("widths of steps", widths.join(", ")));
        }
        section.table = run.table(input);
        section.top = run.prediction.as_ref().map(|prediction| run.top_tokens(prediction));
    }

    fn tokens_mut(&mut self) -> Vec<&mut Token> {
        let Some(Prediction { top, reference, reference_top, .. }) = &mut self.prediction else {
            return Vec::new();
        };
        top.iter_mut().chain(reference).chain(reference_top).collect()
    }

    fn print(runs: &[Run], input: &ModelInput, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f)?;
        line(f, 0, &input.to_string())?;
        let ran: Vec<&Run> = runs.iter().filter(|run| !run.layers.is_empty()).collect();
        // More than four runs do not fit side by side.
        ran.chunks(4).try_for_each(|runs| write_layers(f, runs))?;
        for run in ran {
            run.prediction.iter().try_for_each(|prediction| write_prediction(f, run, prediction))?;
        }
        Ok(())
    }
}

impl fmt::Display for ModelInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} in {}", self.model, count(self.tokens, "token"), count(self.steps.len(), "step"))
    }
}

impl Run {
    /// Such as `1 op is wrong in f16, in 14 of 19 steps`. The outcome counts an op once in each step instead.
    fn wrong_ops(&self, input: &ModelInput) -> Option<String> {
        let steps = self.faults.iter().map(|fault| fault.steps);
        let (least, most) = (steps.clone().min()?, steps.max()?);
        let ops = match self.faults.len() {
            1 => "1 op is".to_owned(),
            ops => format!("{} ops are", grouped(ops)),
        };
        let bound = if least == most { "" } else { "up to " };
        let steps = match input.steps.len() {
            1 => String::new(),
            all => format!(", in {bound}{} of {} steps", grouped(most), grouped(all)),
        };
        let is_of_ops = self.faults.iter().all(|fault| fault.tap != "tokens");
        is_of_ops.then(|| format!("{ops} wrong {}{steps}", self.coverage.types()))
    }

    fn table(&self, input: &ModelInput) -> ErrorTable {
        let row = |layer: &LayerError| ErrorRow {
            name: layer.name.clone(),
            is_wrong: layer.failed,
            errors: vec![layer.own_or_infinity(), layer.inherited, layer.drift],
            by_token: vec![layer.own_by_token.clone(), layer.drift_by_token.clone()],
        };
        ErrorTable {
            caption: "Each figure is the relative error of the worst token. A layer's own error is what its ops add, and \
                      only that decides the verdict. Drift is the distance from the reference's own run.",
            map_caption: "Each row is a layer, each column a token, and a stronger colour a larger error. A fault stands \
                          out as a row of own error, and raises the drift of all later rows.",
            text_columns: Vec::new(),
            columns: vec!["own error", "drift of input", "drift of output"],
            maps: vec!["Own error", "Drift of output"],
            places: input.places.clone(),
            rows: self.layers.iter().map(row).collect(),
        }
    }

    fn top_tokens(&self, prediction: &Prediction) -> TopTokens {
        let reference = ("reference".to_owned(), prediction.reference_top.clone());
        let mut lists = vec![reference, (self.engine.clone(), prediction.top.clone())];
        lists.retain(|(_, top)| !top.is_empty());
        TopTokens { position: prediction.position, lists, remark: prediction.against_reference() }
    }
}

impl GreedyTokens {
    fn sentence(&self) -> String {
        let (all, own) = (self.positions.len(), self.by_own_logits);
        let mut parts =
            vec![format!("generated: {}", numbered("position", self.positions.iter().copied().collect()))];
        parts.extend((own > 0).then(|| format!("{} held against the engine's own logits", grouped(own))));
        parts.extend(self.near_tie.map(|margin| {
            let (others, ties) = (grouped(all - own), grouped(self.near_ties));
            format!("{others} held against the reference's logits, of which {ties} pass only as a near tie, of at most {}", figure(margin))
        }));
        parts.extend((self.without_rival < all).then(|| {
            format!("at {}, another token would have passed too", grouped(all - self.without_rival))
        }));
        parts.join("; ")
    }
}

impl Prediction {
    fn against_reference(&self) -> Option<String> {
        let (best, kl, agreement) = (self.reference.as_ref()?, self.kl?, same_best(self.agreement?));
        Some(format!("the reference predicts {}, KL {kl:.1e}; {agreement}", token(best)))
    }
}

/// A line for each layer, with the runs side by side.
fn write_layers(f: &mut Formatter<'_>, runs: &[&Run]) -> fmt::Result {
    let row = |title: &str, cell: &dyn Fn(&Run) -> String| {
        Vec::from_iter([title.to_owned()].into_iter().chain(runs.iter().map(|run| cell(run))))
    };
    let errors = |layer: &LayerError| {
        let [own, inherited] =
            [layer.own_or_infinity(), layer.inherited].map(|error| error.map_or("-".to_owned(), figure));
        format!("{:8}{inherited}", own + if layer.failed { "!" } else { "" })
    };
    let mut rows = Vec::from_iter((runs.len() > 1).then(|| row("", &|run| run.engine.clone())));
    rows.push(row("relative error", &|_| format!("{:8}inherited", "own")));
    for LayerError { name, .. } in &runs[0].layers {
        rows.push(row(name, &|run| {
            run.layers.iter().find(|layer| layer.name == *name).map(errors).unwrap_or_default()
        }));
    }
    write_table(f, &rows)
}

fn write_prediction(f: &mut Formatter<'_>, run: &Run, prediction: &Prediction) -> fmt::Result {
    let Prediction { position, top, margin, .. } = prediction;
    writeln!(f)?;
    line(f, 0, &format!("{} predicts {} by a margin of {margin:.2}", run.engine, token(&top[0])))?;
    line(f, 2, &format!("top after position {position}: {}", top_list(top)))?;
    prediction.against_reference().iter().try_for_each(|remark| line(f, 2, remark))
}
