//! The [`Runner`] of every language on the host. Only the translation to C++ differs between them.

use std::time::Duration;

use layerdiff_core::{BackendError, Description};
pub(crate) use layerdiff_cuda::Limits;
use layerdiff_cuda::check_arguments;
use layerdiff_gpu::runner::{Dispatch, Program, Runner, Signature};

use crate::compiler::{Compiler, Kernel};
use crate::grid::Scheduler;

/// The CPU time after which one group is taken to hang.
const HANG_AFTER: Duration = Duration::from_secs(10);

/// Turns one language into C++.
pub(crate) trait FrontEnd {
    /// Those of the devices that the language runs on.
    const LIMITS: Limits;

    fn describe(&self) -> Description;

    fn translate(&self, program: &Program) -> Result<Translation, BackendError>;
}

/// One entry point in C++.
pub(crate) struct Translation {
    pub compiler: Compiler,
    /// It defines `layerdiff_run` and `layerdiff_describe`, as `call.h` explains, and includes no file of the user's.
    pub source: String,
    /// The names of the parameters that `layerdiff_describe` tells, or none.
    pub names: Vec<String>,
    /// See [`Signature::shared`].
    pub shared: Option<usize>,
}

/// Runs each call of [`Runner::run`] in a forked child, so that a kernel cannot take this process down.
pub(crate) struct HostRunner<F> {
    front_end: F,
    kernels: Vec<(Kernel, Signature)>,
    scheduler: Scheduler,
    pub hang_after: Duration,
}

impl<F: FrontEnd> HostRunner<F> {
    pub(crate) fn new(front_end: F) -> Result<Self, BackendError> {
        if cfg!(not(unix)) {
            return Err(unavailable());
        }
        Ok(Self { front_end, kernels: Vec::new(), scheduler: Scheduler::default(), hang_after: HANG_AFTER })
    }
}

fn unavailable() -> BackendError {
    BackendError::Unavailable("running a kernel on the host needs Linux or macOS; on Windows, use WSL".into())
}

impl<F: FrontEnd> Runner for HostRunner<F> {
    fn describe(&self) -> Description {
        self.front_end.describe()
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn compile(&mut self, program: &Program) -> Result<(usize, Signature), BackendError> {
        let Translation { compiler, source, names, shared } = self.front_end.translate(program)?;
        let kernel = compiler.compile(&source)?;
        let mut parameters = kernel.parameters()?;
        parameters.iter_mut().zip(names).for_each(|(parameter, name)| parameter.name = name);
        let signature = Signature { parameters, shared, threads: None };
        self.kernels.push((kernel, signature.clone()));
        Ok((self.kernels.len() - 1, signature))
    }

    fn run(&mut self, buffers: &mut [Vec<u8>], dispatches: &[Dispatch]) -> Result<(), BackendError> {
        let mut launches = Vec::new();
        for dispatch in dispatches {
            let kernel = self.kernels.get(dispatch.function);
            F::LIMITS.check(dispatch)?;
            check_arguments(dispatch, kernel.map(|(_, signature)| signature), buffers)?;
            launches.extend(kernel.map(|(kernel, signature)| (*kernel, signature, dispatch)));
        }
        #[cfg(unix)]
        return crate::isolated::run(&mut self.scheduler, buffers, &launches, self.hang_after);
        #[cfg(not(unix))]
        Err(unavailable())
    }
}
