//! The option `--kernel`.

use clap::Args;
use layerdiff::kernels::LaunchFile;
use layerdiff::{Error, Verdict};
use layerdiff_report::wording::escaped;

use crate::answer::Answer;

#[derive(Args)]
pub struct Kernels {
    /// Test the Metal, CUDA or WGSL kernel that this launch file describes; may be repeated
    #[arg(long, value_name = "LAUNCH")]
    kernel: Vec<String>,
}

impl Kernels {
    /// Reads the files for `command`, and refuses its answer if that has no fault and one of them never ran.
    ///
    /// A single launch that never ran is refused too if the command runs the `whole_suite`, and is otherwise noted.
    pub fn with(
        &self,
        whole_suite: bool,
        command: impl FnOnce(&[LaunchFile]) -> Result<Answer, Error>,
    ) -> Result<Answer, Error> {
        let files = self.kernel.iter().map(|argument| LaunchFile::of_argument(argument));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let mut answer = command(&files)?;
        for file in files.iter().filter(|_| answer.summary.is_some() && answer.verdict != Verdict::Fail) {
            file.check_ran()?;
            match file.check_all_ran() {
                Err(idle) if !whole_suite => {
                    answer.text += &format!("  note: {}\n", escaped(&idle.to_string()))
                }
                result => result?,
            }
        }
        Ok(answer)
    }
}
