//! A bisection's answer in words, for a terminal, a browser and CI.

use std::fmt::{self, Formatter};

use layerdiff_report::summary::{ErrorRow, ErrorTable, Section};
use layerdiff_report::wording::{count, titled};
use layerdiff_report::{Details, Token};

use super::{Agreement, BisectCase, BisectInput, BisectRun, text};
use crate::Run;

impl fmt::Display for BisectInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "bisect {}", self.check)
    }
}

impl Details for BisectRun {
    type Subject = BisectInput;

    fn outcome(run: &Run<Self>) -> String {
        let among = |least| run.cases.iter().filter(|case| case.agreement >= least).count();
        let (cases, types) = (count(among(Agreement::SameTokens), "case"), run.coverage.types());
        match (run.faults.first(), among(Agreement::WithinRounding)) {
            (Some(fault), _) => fault.summary().to_owned(),
            (None, 0) => format!("the same bits in {cases}, {types}"),
            (None, differing) => format!("{cases} {types}, none wrong; {differing} within rounding"),
        }
    }

    fn add_to(section: &mut Section, run: &Run<Self>, _: &BisectInput) {
        if let Some(fault) = run.faults.first() {
            // The first cause is the headline, and a doubt beside a fault is most often the same fault again.
            section.faults[0].causes.retain(|cause| cause != fault.summary());
            section.faults.truncate(run.faults.len());
        }
        let changes = run.cases.iter().filter(|case| case.kernel_change.is_some());
        let widths = Vec::from_iter(changes.filter_map(|case| Some(case.width?.to_string())));
        section.remarks.extend(titled("widths at which column 0 changes its bits", widths.join(", ")));
        // A backend's name stays the same on any device.
        section.name = run.engine.split(" (").next().unwrap_or_default().to_owned();
        section.table = ErrorTable {
            caption: "How far each case is from its reference: in any logit, and relatively in the worst layer.",
            columns: vec!["logits", "worst layer"],
            rows: run.cases.iter().filter(|case| case.agreement >= Agreement::SameBits).map(row).collect(),
        };
    }

    fn tokens_mut(&mut self) -> Vec<&mut Token> {
        self.cases.iter_mut().flat_map(|case| case.top.iter_mut().chain(&mut case.watched)).collect()
    }

    fn print(runs: &[Run<Self>], _: &Self::Subject, f: &mut Formatter<'_>) -> fmt::Result {
        text::cases(runs, f)
    }
}

fn row(case: &BisectCase) -> ErrorRow {
    let errors = vec![case.logit_difference.map(f64::from), case.worst_error];
    ErrorRow { name: case.name.clone(), is_wrong: case.symptom.is_some(), errors }
}
