//! Small kernels for each feature and each fault. A file is compiled once, and an argument picks what it does.

mod faults;
mod features;
mod numbers;

use std::path::Path;

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::{Argument, Dispatch, Program, Runner, Signature};

use super::Cuda;
use crate::runner::HostRunner;

/// A compiled kernel. Most take `(int* data, int choice)`.
struct Subject {
    runner: HostRunner<Cuda>,
    function: usize,
    signature: Signature,
}

fn program(file: &str, entry: &str) -> Program {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/cuda/tests").join(file);
    Program { path, entry: entry.into(), ..Program::default() }
}

impl Subject {
    fn with(cuda: Cuda, program: &Program) -> Result<Self, BackendError> {
        let mut runner = HostRunner::new(cuda)?;
        let (function, signature) = runner.compile(program)?;
        Ok(Self { runner, function, signature })
    }

    fn new(file: &str, entry: &str) -> Self {
        Self::with(Cuda::new().unwrap(), &program(file, entry)).unwrap()
    }

    /// One dimension, with 64 bytes of dynamic shared memory.
    fn dispatch(&self, choice: i32, groups: u64, threads: u32) -> Dispatch {
        Dispatch {
            function: self.function,
            arguments: vec![
                Argument::Buffer { index: 0, offset: 0, bytes: 512 },
                Argument::Bytes(choice.to_le_bytes().into()),
            ],
            grid: [groups * u64::from(threads), 1, 1],
            threads: [threads, 1, 1],
            shared: vec![64],
        }
    }

    fn launch(&mut self, dispatch: Dispatch, data: &[i32]) -> Result<Vec<i32>, BackendError> {
        let mut buffers = [Vec::from_iter(data.iter().flat_map(|word| word.to_le_bytes()))];
        self.runner.run(&mut buffers, &[dispatch])?;
        Ok(buffers[0].as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).collect())
    }

    /// Gives it a zero for each thread.
    fn run(&mut self, choice: i32, groups: u64, threads: u32) -> Result<Vec<i32>, BackendError> {
        self.launch(self.dispatch(choice, groups, threads), &vec![0; groups as usize * threads as usize])
    }
}
