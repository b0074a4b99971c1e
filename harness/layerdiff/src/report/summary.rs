//! A check's report in words and figures.

use layerdiff_core::Precision;
use layerdiff_judge::{Cause, Fault, WorstElement};

use super::{LayerError, Prediction, Report, Run, Verdict};
use crate::summary::{ErrorMap, Finding, REPRODUCE, Row, Section, Summary, Table, TopTokens};
use crate::wording::{count, grouped, list, number, titled, token};

/// Faults that are spelled out. A broken kernel is wrong in every layer, so the rest are only named.
const DETAILED_FAULTS: usize = 4;

impl From<&Report> for Summary {
    fn from(report: &Report) -> Self {
        let sections = report.runs.iter().map(|run| Section {
            table: run.table(),
            maps: run.maps(),
            places: report.places.clone(),
            top: run.prediction.as_ref().map(|prediction| run.top_tokens(prediction)),
            ..run.answer()
        });
        Self {
            verdict: report.verdict,
            subject: report.subject(),
            sections: sections.collect(),
            notes: report.warnings.clone(),
        }
    }
}

impl Report {
    pub(super) fn subject(&self) -> String {
        format!("{}: {} in {}", self.model, count(self.tokens, "token"), count(self.steps.len(), "step"))
    }
}

impl Run {
    /// The verdict and the faults, without the figures.
    pub(super) fn answer(&self) -> Section {
        let engine = self
            .device
            .as_ref()
            .map_or_else(|| self.engine.clone(), |device| format!("{} ({device})", self.engine));
        let precision = self.precision.map_or("", |precision| precision.name());
        let wrong: usize = self.faults.iter().map(|fault| fault.steps).sum();
        let outcome = match self.verdict {
            Verdict::Pass => format!("{} judged in {precision}, none wrong", count(self.judged, "op")),
            Verdict::Fail => {
                format!("{} of {} wrong in {precision}", grouped(wrong), count(self.judged, "op"))
            }
            Verdict::Inconclusive | Verdict::Skipped => self.reason.clone().unwrap_or_default(),
        };
        let mut section = Section::new(&self.engine, self.verdict, format!("{engine}: {outcome}"));
        section.findings = self.faults.iter().take(DETAILED_FAULTS).map(finding).collect();
        let more: Vec<&str> =
            self.faults.iter().skip(DETAILED_FAULTS).map(|fault| fault.tap.as_str()).collect();
        section.remarks.extend(titled("also wrong", list(&more)));
        section.remarks.extend(titled("allowed", self.allow.join(", ")));
        section.left_out.extend(titled("not judged", list(&self.unjudged)));
        section
            .left_out
            .extend(titled("no kernel, so run by the reference and not judged", self.filled_in.join(", ")));
        section.note(&self.warnings);
        section
    }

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
    pub(super) fn against_reference(&self) -> Option<String> {
        let (best, kl, (agreed, all)) = (self.reference.as_ref()?, self.kl?, self.agreement?);
        let agreement = format!("the same best token at {} of {}", grouped(agreed), count(all, "position"));
        Some(format!("the reference predicts {}, KL {kl:.1e}; {agreement}", token(best)))
    }
}

fn finding(fault: &Fault) -> Finding {
    let missing = &fault.missing_taps;
    let op = if missing.is_empty() {
        fault.op.to_owned()
    } else {
        format!("{} or an unrecorded op before it", fault.op)
    };
    let place = format!("{op}, step {}, from position {}", fault.step, fault.position);
    let worst = Some((&fault.worst, fault.precision));
    let mut finding = Finding::of_op(&fault.tap, place, worst, &fault.pattern, &fault.causes);
    finding.advice.extend(titled("to narrow it, record", list(missing)));
    finding.advice.extend(fault.reproduce.iter().map(|command| format!("{REPRODUCE}{command}")));
    finding.picture =
        fault.picture.as_deref().map(|picture| (picture.clone(), "times what rounding explains"));
    finding
}

impl Finding {
    /// What is said of any wrong op.
    pub(crate) fn of_op(
        tap: &str,
        place: String,
        worst: Option<(&WorstElement, Precision)>,
        pattern: &str,
        causes: &[Cause],
    ) -> Self {
        let worst = worst.map(|(worst, precision)| {
            let ratio = match worst.ratio {
                ratio @ ..10.0 => format!(", {ratio:.1} times what {precision} rounding explains"),
                ratio @ ..1e9 => {
                    format!(", {} times what {precision} rounding explains", grouped(ratio as usize))
                }
                _ => String::new(),
            };
            let (got, expected) = (number(worst.got.into()), number(worst.expected));
            format!(
                "worst element [{}, {}]: got {got}, expected {expected}{ratio}",
                worst.position, worst.column
            )
        });
        Self {
            tap: tap.to_owned(),
            place,
            evidence: worst.into_iter().chain([format!("pattern: {pattern}")]).collect(),
            causes: causes.iter().map(|cause| cause.text.clone()).collect(),
            advice: Vec::from_iter(causes.is_empty().then(|| "no known mistake fits".to_owned())),
            picture: None,
        }
    }
}
