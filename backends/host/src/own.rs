//! Launches one of our own kernels. They are trusted, so they run in this process.

use std::cell::RefCell;
use std::sync::PoisonError;

use layerdiff_core::BackendError;
use layerdiff_cuda::{KernelArguments, Limits};
use layerdiff_gpu::runner::Dispatch;

use crate::compiler::Kernel;
use crate::grid::{Grid, Job, Progress, Scheduler};
use crate::shared::SharedMemory;

thread_local! {
    /// Mapping a stack costs far more than running a thread on it.
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
}

/// # Safety
///
/// With these arguments, the kernel must touch only live memory.
pub(crate) unsafe fn launch(
    kernel: Kernel,
    groups: [u32; 3],
    threads: u32,
    arguments: &KernelArguments,
) -> Result<(), BackendError> {
    let threads = [threads, 1, 1];
    let size = [0, 1, 2].map(|axis| u64::from(groups[axis]) * u64::from(threads[axis]));
    Limits::CUDA.check(&Dispatch {
        function: 0,
        arguments: Vec::new(),
        grid: size,
        threads,
        shared: Vec::new(),
    })?;
    let job = Job {
        kernel,
        grid: Grid { size, threads },
        arguments: &[std::ptr::from_ref(arguments).cast()],
        shared: &SharedMemory::new(kernel.state, &[])?,
        seed: arguments.parameters.iter().map(|word| u64::from(word.count_ones())).sum(),
    };
    let _alone = kernel.lock.lock().unwrap_or_else(PoisonError::into_inner);
    SCHEDULER.with_borrow_mut(|scheduler| {
        scheduler.reserve(job.grid.group_threads())?;
        // SAFETY: the caller vouches for the arguments, and we hold the kernel's lock.
        Ok(unsafe { scheduler.run(&job, &Progress::default()) }?)
    })
}
