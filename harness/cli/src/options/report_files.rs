//! The files that a report is also written to.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Error, Summary};
use layerdiff_trace::WholeFile;

use crate::answer::Answer;
use crate::invocation::Given;

type ReportFormat = fn(&Summary) -> String;

#[derive(Args)]
#[command(next_help_heading = "Reports")]
pub struct ReportFiles {
    /// Also write one page for a bug report, with heat maps and a small saved case (weights and activations)
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write JUnit XML, for CI
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write Markdown, for a job's summary or a pull request
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
}

impl ReportFiles {
    /// Writes what `work` answers, or that it could not run. A file that cannot be made is refused before the work.
    pub fn around(
        &self,
        given: &Given,
        work: impl FnOnce() -> Result<Answer, Error>,
    ) -> Result<Answer, Error> {
        let forms: [(_, ReportFormat); 3] =
            [(&self.html, Summary::html), (&self.junit, Summary::junit), (&self.markdown, Summary::markdown)];
        let files = || forms.iter().filter_map(|(path, form)| Some((path.as_deref()?, form)));
        // Each is dropped at once, so that a run that is killed leaves nothing behind.
        files().try_for_each(|(path, _)| WholeFile::create(path).map(drop))?;
        let mut answer = work();
        let summary = answer
            .as_mut()
            .map_or_else(|error| Some(Summary::of_error(error)), |answer| answer.summary.take());
        if let Some(summary) = summary.map(|summary| given.added_to(summary, self.html.as_deref())) {
            for (path, form) in files() {
                let mut file = WholeFile::create(path)?;
                file.write(form(&summary).as_bytes())?;
                file.finish()?;
            }
        }
        answer
    }
}
