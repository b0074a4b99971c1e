//! The hidden `python` command, which `layerdiff.check_op` and `layerdiff.check_formula` start.

use std::io::{stdin, stdout};
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use layerdiff::{Case, Error, PythonFunction};

use super::ops;
use crate::answer::Answer;

/// The options of `ops` that choose another kernel than the function, or run none.
const OTHER_KERNELS: [&str; 6] = ["backend", "kernel", "list", "replay", "emit", "judge"];

#[derive(Args)]
#[group(skip)]
#[command(group = ArgGroup::new("python").args(["piped"]).conflicts_with_all(OTHER_KERNELS))]
pub struct Arguments {
    /// The function is at the other end of stdin and stdout
    #[arg(long, required = true)]
    piped: bool,
    /// Run this saved case alone
    #[arg(long, value_name = "CASE")]
    case: Option<PathBuf>,
    #[command(flatten)]
    pub ops: ops::Arguments,
}

impl Arguments {
    pub fn run(&self) -> Result<Answer, Error> {
        let (suite, saved) = (self.ops.suite()?, self.case.as_ref().map(Case::open).transpose()?);
        let mut python = PythonFunction::connect(stdin().lock(), stdout())?;
        let report = match &saved {
            _ if python.has_formula() => suite.run_formula(&mut python, saved.as_ref()),
            Some(case) => suite.replay(case, &mut python),
            None => suite.run(&mut python),
        };
        Ok(python.with_python_lines(report?).into())
    }
}
