//! A model's run in words, and its figures for a page.

use std::fmt::{self, Formatter};

use super::{Details, LayerError, ModelInput, ModelRun, Prediction, Run, Token, Verdict, model_text};
use crate::summary::{ErrorMap, Row, Section, Table, TopTokens};
use crate::wording::{count, grouped, titled, token};

impl Details for ModelRun {
    type Subject = ModelInput;

    fn outcome(run: &Run) -> String {
        let (judged, types) = (count(run.judged, "op"), run.coverage.types());
        match run.verdict {
            Verdict::Fail => {
                format!(
                    "{} of {judged} wrong {types}",
                    grouped(run.faults.iter().map(|fault| fault.steps).sum())
                )
            }
            _ => format!("{judged} right {types}"),
        }
    }

    fn add_to(section: &mut Section, run: &Run, input: &ModelInput) {
        let filled_in = titled("no kernel, so run by the reference and not judged", run.filled_in.join(", "));
        section.left_out.extend(filled_in);
        (section.table, section.maps, section.places) = (run.table(), run.maps(), input.places.clone());
        section.top = run.prediction.as_ref().map(|prediction| run.top_tokens(prediction));
    }

    fn tokens_mut(&mut self) -> Vec<&mut Token> {
        let Some(Prediction { top, reference, reference_top, .. }) = &mut self.prediction else {
            return Vec::new();
        };
        top.iter_mut().chain(reference).chain(reference_top).collect()
    }

    fn print(runs: &[Run], input: &ModelInput, f: &mut Formatter<'_>) -> fmt::Result {
        model_text::figures(runs, input, f)
    }
}

impl fmt::Display for ModelInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} in {}", self.model, count(self.tokens, "token"), count(self.steps.len(), "step"))
    }
}

impl Run {
    fn table(&self) -> Table {
        let row = |layer: &LayerError| Row {
            name: layer.name.clone(),
            is_wrong: layer.failed,
            errors: vec![layer.own, layer.inherited, layer.drift],
        };
        Table {
            caption: "Relative error on the worst token. Own is what a layer's ops add, each against its replay, and only \
                      that decides. Drift is the distance from the reference's own run.",
            columns: vec!["own", "drift of input", "drift of output"],
            rows: self.layers.iter().map(row).collect(),
        }
    }

    fn maps(&self) -> Vec<ErrorMap> {
        let map = |title, errors: fn(&LayerError) -> &Vec<f32>| ErrorMap {
            title,
            rows: self.layers.iter().map(|layer| errors(layer).clone()).collect(),
        };
        vec![
            map("Own error", |layer| &layer.own_by_token),
            map("Drift of the output", |layer| &layer.drift_by_token),
        ]
    }

    fn top_tokens(&self, prediction: &Prediction) -> TopTokens {
        let lists = [
            ("reference".to_owned(), prediction.reference_top.clone()),
            (self.engine.clone(), prediction.top.clone()),
        ];
        TopTokens {
            position: prediction.position,
            lists: lists.into_iter().filter(|(_, top)| !top.is_empty()).collect(),
            remark: prediction.against_reference(),
        }
    }
}

impl Prediction {
    pub(crate) fn against_reference(&self) -> Option<String> {
        let (best, kl, (agreed, all)) = (self.reference.as_ref()?, self.kl?, self.agreement?);
        let agreement = format!("the same best token at {} of {}", grouped(agreed), count(all, "position"));
        Some(format!("the reference predicts {}, KL {kl:.1e}; {agreement}", token(best)))
    }
}
