//! A bisection's answer in words, for a terminal, a browser and CI.

use super::{Agreement, BisectCase, BisectReport, BisectRun, EngineFault, Symptom};
use crate::Summary;
use crate::summary::{Finding, Row, Section, Table};
use crate::wording::{LISTED, count, figure, titled};

impl From<&BisectReport> for Summary {
    fn from(report: &BisectReport) -> Self {
        let errors = report.runs.iter().filter_map(|run| run.error.as_deref());
        Self {
            verdict: report.verdict,
            subject: format!("bisect {}", report.check),
            sections: report.runs.iter().map(BisectRun::section).collect(),
            notes: errors.flat_map(str::lines).map(str::to_owned).collect(),
        }
    }
}

impl BisectRun {
    pub(super) fn section(&self) -> Section {
        // Beside a fault, a doubt is most often the same fault again.
        let doubts = if self.faults.is_empty() { &self.doubts[..] } else { &[] };
        let mut findings = Vec::from_iter(self.faults.iter().chain(doubts.first()).map(finding));
        if !self.faults.is_empty() {
            // That is the headline.
            findings[0].causes.drain(..self.faults[0].causes.len().min(1));
        }
        let changes = self.cases.iter().filter(|case| case.kernel_change.is_some());
        let widths = Vec::from_iter(changes.filter_map(|case| case.name.rsplit(' ').next()));
        let remarks = [
            (doubts.len() > 1).then(|| format!("unclear too: {}", count(doubts.len() - 1, "more case"))),
            titled("widths at which column 0 changes its bits", widths.join(", ")),
            titled("allowed", self.allow.join(", ")),
        ];
        // A backend's name stays the same on any device.
        let name = self.engine.split(" (").next().unwrap_or_default();
        Section {
            findings,
            remarks: remarks.into_iter().flatten().collect(),
            left_out: listed("not checked", &self.unjudged),
            notes: listed("note", &self.warnings),
            table: Table {
                caption: "How far each case is from its reference: in any logit, and relatively in the worst layer.",
                columns: vec!["logits", "worst layer"],
                rows: self
                    .cases
                    .iter()
                    .filter(|case| case.agreement >= Agreement::SameBits)
                    .map(row)
                    .collect(),
            },
            ..Section::new(name, self.verdict, format!("{}: {}", self.engine, self.headline()))
        }
    }

    fn headline(&self) -> String {
        let among = |least| self.cases.iter().filter(|case| case.agreement >= least).count();
        let (cases, precision) =
            (count(among(Agreement::SameTokens), "case"), self.precision.unwrap_or_default());
        match (self.faults.first().and_then(|fault| fault.causes.first()), &self.reason) {
            (Some(cause), _) => cause.text.clone(),
            (None, Some(reason)) => reason.clone(),
            _ => match among(Agreement::WithinRounding) {
                0 => format!("the same bits in {cases}, in {precision}"),
                differing => format!("{cases} in {precision}, none wrong; {differing} within rounding"),
            },
        }
    }
}

fn listed(title: &str, notes: &[String]) -> Vec<String> {
    let rest = (notes.len() > LISTED).then(|| format!("{} more, which --json lists", notes.len() - LISTED));
    notes.iter().take(LISTED).chain(&rest).map(|note| format!("{title}: {note}")).collect()
}

fn row(case: &BisectCase) -> Row {
    let errors = vec![case.logit_difference.map(f64::from), case.worst_error];
    Row { name: case.name.clone(), is_wrong: case.symptom.is_some(), errors }
}

fn finding(fault: &EngineFault) -> Finding {
    let what = match (fault.symptom, fault.error.zip(fault.limit)) {
        (Symptom::Nan, _) => "NaN".to_owned(),
        (Symptom::Inf, _) => "Inf".to_owned(),
        (Symptom::Bits, _) => "the first bits that differ".to_owned(),
        (Symptom::Collapse, _) => "the probe collapses to one repeated token".to_owned(),
        (_, Some((error, limit))) => format!("relative error {}, past {}", figure(error), figure(limit)),
        _ => "a mismatch".to_owned(),
    };
    let (doubts, causes): (Vec<_>, Vec<_>) = fault.causes.iter().partition(|cause| cause.id == "unclear");
    let stage = if doubts.is_empty() { format!("stage {}, ", fault.stage) } else { String::new() };
    let op = fault.op.map(|op| format!("{op}, ")).unwrap_or_default();
    let fewest = titled("fewest steps that break it", fault.set_up.join(", "));
    Finding {
        tap: fault.tap.clone(),
        place: format!("{op}step {}, from position {}", fault.step, fault.position),
        evidence: [format!("{stage}case \"{}\": {what}", fault.case)].into_iter().chain(fewest).collect(),
        causes: causes.iter().map(|cause| cause.text.clone()).collect(),
        advice: doubts.iter().map(|doubt| format!("no proof: {}", doubt.text)).collect(),
        picture: None,
    }
}
