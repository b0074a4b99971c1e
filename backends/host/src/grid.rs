//! Runs a grid block by block, with each thread of a block as a fiber that yields at a barrier.

use std::cell::RefCell;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};
use layerdiff_core::BackendError;
use layerdiff_cuda::KernelArguments;

/// CUDA's limits on the blocks of a grid and the threads of a block.
const MAX_BLOCKS: [u32; 3] = [(1 << 31) - 1, 65_535, 65_535];
const MAX_THREADS: u32 = 1024;
const STACK_BYTES: usize = 64 << 10;

/// Whom a thread waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    Warp,
    Block,
}

type Fiber = Yielder<(), Wait>;

/// `Thread` in `shim.h`.
#[repr(C)]
pub(crate) struct Thread<'a> {
    block: [u32; 3],
    thread: [u32; 3],
    grid: [u32; 3],
    threads: [u32; 3],
    fiber: &'a Fiber,
    barrier: extern "C" fn(&Fiber, bool),
}

/// Runs one thread of a kernel.
pub(crate) type EntryPoint = unsafe extern "C" fn(&Thread<'_>, &KernelArguments);

extern "C" fn barrier(fiber: &Fiber, is_of_block: bool) {
    fiber.suspend(if is_of_block { Wait::Block } else { Wait::Warp });
}

thread_local! {
    /// Mapping a stack costs far more than running a thread on it.
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
///
/// With these arguments, the kernel must touch only live memory.
pub(crate) unsafe fn run(
    entry: EntryPoint,
    grid: [u32; 3],
    threads: u32,
    arguments: &KernelArguments,
) -> Result<(), BackendError> {
    let fits = |(size, most): (u32, u32)| (1..=most).contains(&size);
    if !grid.into_iter().zip(MAX_BLOCKS).all(fits) || !fits((threads, MAX_THREADS)) {
        return Err(BackendError::Kernel(format!("CUDA cannot launch {grid:?} blocks of {threads} threads")));
    }
    let arguments = *arguments;
    let blocks =
        (0..grid[2]).flat_map(|z| (0..grid[1]).flat_map(move |y| (0..grid[0]).map(move |x| [x, y, z])));
    STACKS.with_borrow_mut(|stacks| {
        while stacks.len() < threads as usize {
            stacks.push(
                DefaultStack::new(STACK_BYTES)
                    .map_err(|cause| BackendError::OutOfMemory(cause.to_string()))?,
            );
        }
        for (index, block) in blocks.enumerate() {
            let fibers = (0..threads).zip(stacks.drain(..threads as usize)).map(|(turn, stack)| {
                // Every other block runs backwards, so that a missing barrier shows whichever way it races.
                let x = if index % 2 == 0 { turn } else { threads - 1 - turn };
                Coroutine::with_stack(stack, move |fiber, ()| {
                    let thread =
                        Thread { block, thread: [x, 0, 0], grid, threads: [threads, 1, 1], fiber, barrier };
                    // SAFETY: the caller vouches for the arguments.
                    unsafe { entry(&thread, &arguments) }
                })
            });
            let mut fibers: Vec<_> = fibers.collect();
            let in_step = finish(&mut fibers);
            stacks.extend(fibers.into_iter().map(Coroutine::into_stack));
            if !in_step {
                return Err(BackendError::Kernel(format!(
                    "only some threads of block {block:?} reached a barrier"
                )));
            }
        }
        Ok(())
    })
}

/// Runs all fibers from barrier to barrier to their end, and says whether each met every barrier.
fn finish(fibers: &mut [Coroutine<(), Wait, ()>]) -> bool {
    let (mut in_step, mut waits, mut due) = (true, vec![Some(Wait::Block); fibers.len()], Wait::Block);
    loop {
        for (fiber, wait) in fibers.iter_mut().zip(&mut waits).filter(|(_, wait)| **wait == Some(due)) {
            *wait = fiber.resume(()).as_yield();
        }
        if waits.iter().all(Option::is_none) {
            return in_step;
        }
        due = if waits.contains(&Some(Wait::Warp)) { Wait::Warp } else { Wait::Block };
        in_step &= due == Wait::Warp || !waits.contains(&None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(entry: EntryPoint, grid: [u32; 3], threads: u32) -> Result<(), String> {
        let arguments = KernelArguments { parameters: Default::default(), planes: [0; 3], operands: [0; 3] };
        // SAFETY: these kernels use no arguments.
        unsafe { run(entry, grid, threads, &arguments) }.map_err(|error| error.to_string())
    }

    extern "C" fn only_thread_0_waits(thread: &Thread<'_>, _: &KernelArguments) {
        if thread.thread[0] == 0 {
            barrier(thread.fiber, true);
        }
    }

    #[test]
    fn no_thread_passes_a_barrier_before_all_reach_it() {
        thread_local!(static ORDER: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) });
        extern "C" fn log(thread: &Thread<'_>, _: &KernelArguments) {
            ORDER.with_borrow_mut(|order| order.push(thread.thread[0]));
            barrier(thread.fiber, true);
            ORDER.with_borrow_mut(|order| order.push(10 + thread.thread[0]));
        }
        launch(log, [2, 1, 1], 3).unwrap();
        assert_eq!(ORDER.take(), [0, 1, 2, 10, 11, 12, 2, 1, 0, 12, 11, 10]);
    }

    #[test]
    fn a_barrier_that_some_threads_skip_is_an_error() {
        assert_eq!(launch(only_thread_0_waits, [1; 3], 1), Ok(()));
        assert!(launch(only_thread_0_waits, [1; 3], 2).unwrap_err().contains("reached a barrier"));
    }

    #[test]
    fn launches_past_the_limits_of_cuda_are_refused() {
        for (grid, threads) in [([1, 65_536, 1], 1), ([1, 1, 65_536], 1), ([0, 1, 1], 1), ([1; 3], 1025)] {
            assert!(launch(only_thread_0_waits, grid, threads).unwrap_err().contains("cannot launch"));
        }
    }
}
