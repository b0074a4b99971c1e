//! The files that a report is also written to.

use std::path::PathBuf;

use clap::Args;
use layerdiff::{Error, Summary};
use layerdiff_trace::WholeFile;

use crate::answer::Answer;

type ReportFormat = fn(&Summary) -> String;

#[derive(Args)]
#[command(next_help_heading = "Reports")]
pub struct ReportFiles {
    /// Also write one self-contained page, with heat maps, to attach to a bug report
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
    pub fn around(&self, work: impl FnOnce() -> Result<Answer, Error>) -> Result<Answer, Error> {
        let forms: [(_, ReportFormat); 3] =
            [(&self.html, Summary::html), (&self.junit, Summary::junit), (&self.markdown, Summary::markdown)];
        let files = || forms.iter().filter_map(|(path, form)| Some((path.as_deref()?, form)));
        // Each is dropped at once, so that a run that is killed leaves nothing behind.
        files().try_for_each(|(path, _)| WholeFile::create(path).map(drop))?;
        let answer = work();
        let failure = answer.as_ref().err().map(|error| Summary::of_error(error));
        if let Some(summary) = answer.as_ref().map_or(failure.as_ref(), |answer| answer.summary.as_ref()) {
            for (path, form) in files() {
                let mut file = WholeFile::create(path)?;
                file.write(form(summary).as_bytes())?;
                file.finish()?;
            }
        }
        answer
    }
}
