//! A comparison in words and figures.

use std::fmt::{self, Formatter};

use layerdiff_model::layer_of;
use layerdiff_report::summary::{ErrorMap, Row, Section, Table, TopTokens};
use layerdiff_report::wording::{count, figure, grouped};

use super::{Comparison, DiffInput, LogitsAgreement, TapDistance, text};
use crate::{Details, Run};

impl fmt::Display for DiffInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "A: {}; B: {}", self.trusted, self.other)
    }
}

impl Details for Comparison {
    type Subject = DiffInput;

    fn outcome(run: &Run<Self>) -> String {
        let (taps, tokens) = (count(run.judged, "tap"), count(run.tokens, "token"));
        match run.faults.first().map(|fault| fault.layer) {
            None => format!("no divergence in {taps} over {tokens}"),
            Some(Some(layer)) => format!("B diverges from A in layer {layer}"),
            Some(None) => "B diverges from A".to_owned(),
        }
    }

    fn add_to(section: &mut Section, run: &Run<Self>, _: &DiffInput) {
        if run.values_compared < run.values {
            let (printed, all) = (grouped(run.values_compared), count(run.values, "value"));
            section
                .remarks
                .push(format!("text holds only corners and a sum: {printed} of {all} were compared"));
        }
        if run.faults.is_empty() {
            let [sharpest, bluntest] = run.sensitivity.map(figure);
            let range =
                if sharpest == bluntest { sharpest } else { format!("{sharpest} to {bluntest}, by tap") };
            section.remarks.push(format!("smallest relative error that could show: {range}"));
        }
        let shown = Comparison::shown_taps(run);
        let row = |tap: &&TapDistance| Row {
            name: tap.tap.clone(),
            is_wrong: run.faults.iter().any(|fault| fault.tap == tap.tap),
            errors: vec![Some(tap.median), Some(tap.worst), Some(tap.limit), tap.twin],
        };
        section.table = Table {
            caption: "Relative error of B against A. The limit is the largest median that the earlier taps explain.",
            columns: vec!["median token", "worst token", "limit", "twin"],
            rows: shown.iter().map(row).collect(),
        };
        let rows = shown.iter().map(|tap| run.detail.by_token(&tap.tap)).collect();
        section.maps = vec![ErrorMap { title: "Distance of B from A", rows }];
        section.places.clone_from(&run.detail.places);
        section.top = run.logits.as_ref().map(|logits| TopTokens {
            position: logits.position,
            lists: vec![("A".to_owned(), logits.trusted_top.clone()), ("B".to_owned(), logits.top.clone())],
            remark: Some(logits.overall()),
        });
    }

    fn print(runs: &[Run<Self>], input: &Self::Subject, f: &mut Formatter<'_>) -> fmt::Result {
        runs.iter().try_for_each(|run| text::figures(run, input, f))
    }
}

impl Comparison {
    /// The last tap of each layer, and every tap of the layer where the distance first jumps.
    pub(super) fn shown_taps(run: &Run<Self>) -> Vec<&TapDistance> {
        let layer = |tap: &TapDistance| layer_of(&tap.tap);
        let opened = run.faults.first().or(run.doubts.first());
        let is_opened = |tap: &TapDistance| opened.is_some_and(|jump| jump.layer == layer(tap));
        let layers = run.taps.chunk_by(|a, b| layer(a).is_some() && layer(a) == layer(b) && !is_opened(a));
        let last = layers.filter_map(<[_]>::last);
        last.filter(|tap| tap.jumps || !tap.tap.ends_with(":in") || tap.tap.contains("o_proj")).collect()
    }
}

impl LogitsAgreement {
    pub(super) fn overall(&self) -> String {
        let (agreed, all) = self.agreement;
        format!(
            "the same best token at {} of {}; KL at most {}",
            grouped(agreed),
            count(all, "position"),
            figure(self.worst_kl)
        )
    }
}
