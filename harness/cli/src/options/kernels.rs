//! The option `--kernel`, and the backends that run its files.

use clap::Args;
use layerdiff::kernels::{KernelFile, choose_backends, read_kernel};
use layerdiff::{Candidate, Error};

#[derive(Args)]
pub struct Kernels {
    /// Run your file in place of ours, as in rms_norm=my.wgsl or matmul=my.cu
    #[arg(long, value_name = "NAME=FILE")]
    kernel: Vec<String>,
}

impl Kernels {
    pub fn read(&self) -> Result<Vec<KernelFile>, Error> {
        self.kernel.iter().map(|argument| read_kernel(argument)).collect()
    }
}

/// The named backends, or else those that `kernels` need, or else the best device of each.
pub fn backends(names: &[String], kernels: &[KernelFile]) -> Result<Vec<Candidate>, Error> {
    // SAFETY: the user asked for this code to run, and it can harm no more than a program of theirs.
    unsafe { choose_backends(names, kernels) }
}
