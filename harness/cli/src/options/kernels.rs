//! The option `--kernel`.

use clap::Args;
use layerdiff::kernels::LaunchFile;
use layerdiff::{Error, Verdict};

use crate::answer::Answer;

#[derive(Args)]
pub struct Kernels {
    /// Test the Metal, CUDA or WGSL kernel that this launch file describes; may be repeated
    #[arg(long, value_name = "LAUNCH")]
    kernel: Vec<String>,
}

impl Kernels {
    /// Reads the files for `command`, and refuses its answer if that has no fault and one of them never ran.
    pub fn with(
        &self,
        command: impl FnOnce(&[LaunchFile]) -> Result<Answer, Error>,
    ) -> Result<Answer, Error> {
        let files = self.kernel.iter().map(|argument| LaunchFile::of_argument(argument));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let answer = command(&files)?;
        if answer.summary.is_some() && answer.verdict != Verdict::Fail {
            files.iter().try_for_each(LaunchFile::check_ran)?;
        }
        Ok(answer)
    }
}
