//! A comparison in words and figures.

use super::{Comparison, DiffReport, Divergence, LogitsAgreement, TapDistance, layer_of};
use crate::Verdict;
use crate::summary::{ErrorMap, Finding, Row, Section, Summary, Table, TopTokens};
use crate::wording::{LISTED, count, figure, grouped, list, number, titled};

impl From<&DiffReport> for Summary {
    fn from(report: &DiffReport) -> Self {
        let [run] = &report.runs;
        let shown = run.shown_taps();
        let row = |tap: &&TapDistance| Row {
            name: tap.tap.clone(),
            is_wrong: run.faults.iter().any(|fault| fault.tap == tap.tap),
            errors: vec![Some(tap.median), Some(tap.worst), Some(tap.limit), tap.twin],
        };
        let table = Table {
            caption: "Relative error of B against A. The limit is the largest median that the earlier taps explain.",
            columns: vec!["median token", "worst token", "limit", "twin"],
            rows: shown.iter().map(row).collect(),
        };
        let map = ErrorMap {
            title: "Distance of B from A",
            rows: shown.iter().map(|tap| run.detail.by_token(&tap.tap)).collect(),
        };
        let top = run.logits.as_ref().map(|logits| TopTokens {
            position: logits.position,
            lists: vec![("A".to_owned(), logits.trusted_top.clone()), ("B".to_owned(), logits.top.clone())],
            remark: Some(logits.overall()),
        });
        let section =
            Section { table, maps: vec![map], places: run.detail.places.clone(), top, ..report.answer() };
        Self {
            verdict: report.verdict,
            subject: report.sides().join("; "),
            sections: vec![section],
            notes: Vec::new(),
        }
    }
}

impl DiffReport {
    pub(super) fn sides(&self) -> [String; 2] {
        let [run] = &self.runs;
        [
            format!("A: {}, in {}", self.trusted, run.precisions[0]),
            format!("B: {}, in {}", run.engine, run.precisions[1]),
        ]
    }

    /// The verdict and the jumps, without the figures.
    pub(super) fn answer(&self) -> Section {
        let [run] = &self.runs;
        let headline = match (run.verdict, run.faults.first()) {
            (Verdict::Pass, _) => {
                format!("no divergence in {} over {}", count(run.judged, "tap"), count(run.tokens, "token"))
            }
            (_, Some(Divergence { layer: Some(layer), .. })) => format!("B diverges from A in layer {layer}"),
            (_, Some(_)) => "B diverges from A".to_owned(),
            _ => run.reason.clone().unwrap_or_default(),
        };
        let mut section = Section::new(&run.engine, run.verdict, headline);
        section.findings =
            run.faults.iter().chain(run.doubts.iter().take(LISTED)).map(|jump| run.finding(jump)).collect();
        if run.faults.is_empty() {
            let [sharpest, bluntest] = run.sensitivity.map(figure);
            let range =
                if sharpest == bluntest { sharpest } else { format!("{sharpest} to {bluntest}, by tap") };
            section.remarks.push(format!("smallest relative error that could show: {range}"));
        }
        section.remarks.extend(titled("allowed", run.allow.join(", ")));
        section.left_out.extend(titled("not compared", list(&run.unjudged)));
        section.notes =
            run.warnings.iter().chain(&self.warnings).map(|note| format!("note: {note}")).collect();
        section
    }
}

impl Comparison {
    fn finding(&self, jump: &Divergence) -> Finding {
        let size = if jump.error.is_finite() {
            format!(
                "relative error {}, with {} past {}",
                figure(jump.error),
                count(jump.tokens, "token"),
                figure(jump.limit)
            )
        } else {
            "only one run has NaN or Inf here".to_owned()
        };
        let [got, expected] = [jump.got, jump.expected].map(|value| number(value.into()));
        Finding {
            tap: jump.tap.clone(),
            place: format!("step {}, from position {}", jump.step, jump.position),
            evidence: vec![
                size,
                format!("worst element [{}, {}]: B has {got}, A has {expected}", jump.position, jump.column),
            ],
            causes: jump.causes.iter().map(|cause| cause.text.clone()).collect(),
            advice: jump.doubt.iter().map(|doubt| format!("no proof: {doubt}")).collect(),
            picture: self
                .detail
                .pictures
                .get(&jump.tap)
                .map(|picture| (picture.clone(), "error over the token's RMS")),
        }
    }

    /// The last tap of each layer, and every tap of the layer where the distance first jumps.
    pub(super) fn shown_taps(&self) -> Vec<&TapDistance> {
        let layer = |tap: &TapDistance| layer_of(&tap.tap);
        let opened = self.faults.first().or(self.doubts.first());
        let is_opened = |tap: &TapDistance| opened.is_some_and(|jump| jump.layer == layer(tap));
        let layers = self.taps.chunk_by(|a, b| layer(a).is_some() && layer(a) == layer(b) && !is_opened(a));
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
