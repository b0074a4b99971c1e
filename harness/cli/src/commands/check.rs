//! The `check` command.

use clap::Args;
use layerdiff::kernels::LaunchFile;
use layerdiff::{Check, Error, Mistake, Progress};
use serde_json::{Value, json};

use crate::answer::{Answer, with_token_text};
use crate::options::{Child, Chosen, Ignored, Kernels, ReportFiles, RunOptions, Saving};
use crate::progress::with_bar;
use crate::terminal::entry;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run: RunOptions,
    /// cpu, wgpu or cuda; wgpu:1 is a second adapter [default: each that is available]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    backend: Vec<String>,
    #[command(flatten)]
    child: Child,
    #[command(flatten)]
    ignored: Ignored,
    /// Skip the reference's own run, which gives the drift and never the verdict
    #[arg(long)]
    no_drift: bool,
    /// List the faults that --inject takes
    #[arg(long)]
    list_faults: bool,
    #[command(flatten)]
    kernels: Kernels,
    #[command(flatten)]
    saving: Saving,
    #[command(flatten)]
    pub reports: ReportFiles,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        if self.list_faults {
            return Ok(list_faults());
        } else if self.child.is_given() {
            return self.run_engine();
        }
        self.kernels.with(false, |kernels| self.run_backends(kernels))
    }

    fn run_backends(&self, kernels: &[LaunchFile]) -> Result<Answer, Error> {
        let Chosen { candidates, backends, skipped } = Chosen::open(&self.backend, kernels)?;
        let model = self.run.open()?;
        let check = self.run.check(&model)?.drift(!self.no_drift);
        with_token_text(&model, || {
            let mut report = with_bar(|progress| check.progress(progress).run_all(backends))?;
            skipped.iter().for_each(|(backend, reason)| report.add_skipped(backend, reason));
            Ok(self.saving.save(report, &candidates))
        })
    }

    fn run_engine(&self) -> Result<Answer, Error> {
        let model = self.run.open()?;
        let check = self.ignored.apply(self.run.check(&model)?, Check::ignore).drift(!self.no_drift);
        let mut engine = self.child.start()?;
        let run = |progress: Progress| check.progress(progress).run_engine(&mut engine);
        with_token_text(&model, || match with_bar(run) {
            Err(Error::CutShort { report, .. }) => Ok(self.saving.save(*report, &[])),
            result => Ok(self.saving.save(result?, &[])),
        })
    }
}

fn list_faults() -> Answer {
    let text = Mistake::all().map(|mistake| entry(mistake.id, 30, &mistake.description())).collect();
    let faults = Mistake::all().map(|mistake| json!({ "id": mistake.id, "text": mistake.description() }));
    Answer::done(text, json!({ "faults": faults.collect::<Value>() }))
}
