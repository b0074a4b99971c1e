//! The options that say where a fault is saved.

use std::path::PathBuf;

use clap::Args;
use layerdiff::suite::CASES_FOLDER;
use layerdiff::{Candidate, Report};

#[derive(Args)]
pub struct Saving {
    /// Where a fault is saved, as a case that `ops --replay` takes
    #[arg(long, value_name = "FOLDER", default_value = CASES_FOLDER)]
    save: PathBuf,
    /// Save no cases
    #[arg(long, conflicts_with = "save")]
    no_save: bool,
}

impl Saving {
    /// `report`, with its faults saved. `backends` are those that it ran on.
    pub fn save(&self, mut report: Report, backends: &[Candidate]) -> Report {
        self.folder().iter().for_each(|folder| report.save_cases(folder, backends));
        report
    }

    /// `None` if nothing is saved.
    pub fn folder(&self) -> Option<PathBuf> {
        (!self.no_save).then(|| self.save.clone())
    }
}
