//! Runs a grid group by group, with each thread of a group as a fiber that yields at barriers and collectives.
//!
//! A warp runs alone up to its next barrier, so a missing barrier lets it see memory too early or too late. The order of
//! the warps varies. The lanes of a warp always run in rising order, which spares the commonest code that relies on
//! lockstep: the first lane writes, and the others read.

use std::ffi::{CStr, c_void};
use std::ptr::null;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use corosensei::stack::{DefaultStack, Stack};
use corosensei::{Coroutine, Yielder};
use layerdiff_core::BackendError;

use crate::abi::{ABORT, BARRIER, COLLECTIVE, Group, LANES, Request, SHARED_GUARD, Thread};
use crate::compiler::Kernel;
use crate::fault::{Cause, Fault};
use crate::shared::SharedMemory;

/// CUDA gives a thread at most 512 KiB of local memory. Only the pages that are used cost anything.
const STACK_BYTES: usize = 576 << 10;
/// How much of each guard of shared memory is checked after every group. The rest is checked after the last.
const NEAR_GUARD: usize = 256;

/// The size of a launch, within a device's limits.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    /// The threads of the grid.
    pub size: [u64; 3],
    /// The threads of a whole group.
    pub threads: [u32; 3],
}

impl Grid {
    pub(crate) fn groups(self) -> [u32; 3] {
        std::array::from_fn(|axis| self.size[axis].div_ceil(self.threads[axis].into()) as u32)
    }

    pub(crate) fn group_threads(self) -> usize {
        self.threads.iter().product::<u32>() as usize
    }

    fn group(self, index: u64) -> Group {
        let (groups, full_threads) = (self.groups(), self.threads);
        let position = position(index, groups);
        let threads = std::array::from_fn(|axis| {
            let full = u64::from(full_threads[axis]);
            (self.size[axis] - u64::from(position[axis]) * full).min(full) as u32
        });
        Group { position, groups, threads, full_threads, grid: self.size, votes: 0 }
    }

    /// Names the thread that was running.
    pub(crate) fn locate(self, progress: &Progress) -> String {
        let group = self.group(progress.group.load(Relaxed));
        format!(
            "thread {:?} of group {:?}",
            position(progress.thread.load(Relaxed), group.threads),
            group.position
        )
    }
}

fn position(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, z] = size.map(u64::from);
    [index % x, index / x % y, index / x / y % z].map(|at| at as u32)
}

/// Which thread is running, for whoever has to explain its crash.
#[derive(Default)]
pub(crate) struct Progress {
    pub group: AtomicU64,
    pub thread: AtomicU64,
}

/// One launch of a kernel.
pub(crate) struct Job<'a> {
    pub kernel: Kernel,
    pub grid: Grid,
    /// The address of each argument.
    pub arguments: &'a [*const c_void],
    pub shared: &'a SharedMemory,
    /// Settles the order of the warps.
    pub seed: u64,
}

/// The stacks and fibers of a group. After [`Scheduler::reserve`], it runs a grid without allocating.
#[derive(Default)]
pub(crate) struct Scheduler {
    /// The stack that was freed last is used first, so a kernel that never waits uses only one.
    stacks: Vec<DefaultStack>,
    /// A fiber for each thread that has started and not exited.
    fibers: Vec<Option<Coroutine<(), (), ()>>>,
    threads: Vec<Thread>,
    /// For each warp, the lanes that have not exited.
    live: Vec<u32>,
}

extern "C" fn suspend(fiber: &Yielder<(), ()>) {
    fiber.suspend(());
}

fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

impl Scheduler {
    pub(crate) fn reserve(&mut self, threads: usize) -> Result<(), BackendError> {
        while self.fibers.len() < threads {
            let stack = DefaultStack::new(STACK_BYTES);
            self.stacks.push(stack.map_err(|cause| BackendError::OutOfMemory(cause.to_string()))?);
            self.fibers.push(None);
        }
        self.threads.reserve(threads.saturating_sub(self.threads.len()));
        self.live.resize(self.fibers.len().div_ceil(LANES), 0);
        Ok(())
    }

    /// Whether an address is in the inaccessible page at the end of a stack.
    pub(crate) fn is_stack_guard(&self, address: usize) -> bool {
        self.stacks.iter().any(|stack| (stack.limit().get()..stack.base().get()).contains(&address))
    }

    /// # Safety
    ///
    /// With these arguments, the kernel must touch only live memory. Nothing else may be running it.
    pub(crate) unsafe fn run(&mut self, job: &Job, progress: &Progress) -> Result<(), Fault> {
        // SAFETY: the caller vouches for the kernel. Fibers hold nothing that needs to be dropped.
        unsafe {
            job.shared.poison(SHARED_GUARD);
            for index in 0..job.grid.groups().map(u64::from).iter().product() {
                progress.group.store(index, Relaxed);
                let group = &raw mut (*job.kernel.state).group;
                group.write(job.grid.group(index));
                let result = self.run_group(job, group, index % 2 == 1, progress);
                if result.is_err() {
                    for mut fiber in self.fibers.iter_mut().filter_map(Option::take) {
                        fiber.force_reset();
                        self.stacks.push(fiber.into_stack());
                    }
                    return result;
                }
                job.shared
                    .check(NEAR_GUARD, format_args!("group {:?}", position(index, job.grid.groups())))?;
                job.shared.poison(0);
            }
            job.shared.check(SHARED_GUARD, format_args!("a group"))
        }
    }

    unsafe fn run_group(
        &mut self,
        job: &Job,
        group: *mut Group,
        is_odd: bool,
        progress: &Progress,
    ) -> Result<(), Fault> {
        // SAFETY: no thread is running.
        let (group_position, [width, height, depth]) = unsafe { ((*group).position, (*group).threads) };
        let request = Request { wait: BARRIER, mask: 0, site: 0, data: null(), combine: None };
        self.threads.clear();
        for (z, y) in (0..depth).flat_map(|z| (0..height).map(move |y| (z, y))) {
            let first = self.threads.len() as u32;
            self.threads.extend((0..width).map(|x| Thread {
                position: [x, y, z],
                index: first + x,
                fiber: null(),
                suspend,
                request,
            }));
        }
        let (count, warps) = (self.threads.len(), self.threads.len().div_ceil(LANES));
        for warp in 0..warps {
            self.live[warp] = u32::MAX >> (LANES - LANES.min(count - warp * LANES));
        }
        // Each group takes the warps in the reverse order of the last, so that a race shows whichever way it goes.
        let (is_reversed, first) = (is_odd != (job.seed % 2 == 1), (job.seed / 2 % warps as u64) as usize);
        loop {
            for turn in 0..warps {
                let warp = (first + if is_reversed { warps - 1 - turn } else { turn }) % warps;
                // SAFETY: the caller vouches for the kernel.
                unsafe { self.run_warp(job, warp, progress) }.map_err(|thread| {
                    let Thread { position, request, .. } = &self.threads[thread];
                    let cause = if request.wait == ABORT { Cause::Crash } else { Cause::Refused };
                    // SAFETY: a thread that gives up passes a string literal.
                    let why = unsafe { CStr::from_ptr(request.data.cast()) }.to_str().unwrap_or_default();
                    Fault::new(
                        cause,
                        format_args!("{why}, in thread {position:?} of group {group_position:?}"),
                    )
                })?;
            }
            let waiting =
                (0..warps).flat_map(|warp| lanes(self.live[warp]).map(move |lane| warp * LANES + lane));
            let mut waiting = waiting.map(|thread| &self.threads[thread]);
            let Some(one) = waiting.next() else { return Ok(()) };
            let mut votes = one.request.mask;
            for other in waiting {
                if other.request.site != one.request.site {
                    let text = format_args!(
                        "in group {group_position:?}, thread {:?} waits on line {} and thread {:?} on line {}",
                        one.position, one.request.site, other.position, other.request.site
                    );
                    return Err(Fault::new(Cause::Barrier, text));
                }
                votes += other.request.mask;
            }
            // SAFETY: no thread is running.
            unsafe { (*group).votes = votes };
        }
    }

    /// Runs a warp until each lane is at a barrier or has exited. The error is a thread that gave up.
    unsafe fn run_warp(&mut self, job: &Job, warp: usize, progress: &Progress) -> Result<(), usize> {
        let (threads, first) = (self.threads.as_mut_ptr(), warp * LANES);
        let (mut due, mut in_collective, mut slots) = (self.live[warp], 0, [null(); LANES]);
        // SAFETY: the lanes are those of the group, and a thread writes to its own entry only while it is resumed.
        unsafe {
            loop {
                for lane in lanes(due) {
                    let thread = threads.add(first + lane);
                    progress.thread.store((first + lane) as u64, Relaxed);
                    if !self.resume(job, first + lane, thread) {
                        self.live[warp] &= !(1 << lane);
                    } else if (*thread).request.wait == COLLECTIVE {
                        in_collective |= 1 << lane;
                        slots[lane] = (*thread).request.data;
                    } else if (*thread).request.wait != BARRIER {
                        return Err(first + lane);
                    }
                }
                if in_collective == 0 {
                    return Ok(());
                }
                let request = |lane: usize| &(*threads.add(first + lane)).request;
                due = next_collective(in_collective, self.live[warp], request);
                in_collective &= !due;
                if let Some(combine) = request(due.trailing_zeros() as usize).combine {
                    combine(slots.as_ptr(), due);
                }
            }
        }
    }

    /// Starts or continues a thread, and says whether it is now waiting.
    #[inline(always)]
    unsafe fn resume(&mut self, job: &Job, index: usize, thread: *mut Thread) -> bool {
        let (Kernel { run, state, .. }, arguments) = (job.kernel, job.arguments.as_ptr());
        let fiber = self.fibers[index].get_or_insert_with(|| {
            let stack = self.stacks.pop().expect("a stack is reserved for each thread");
            // SAFETY: the caller vouches for the kernel, and the fiber ends before the job does.
            Coroutine::with_stack(stack, move |fiber, ()| unsafe {
                (*thread).fiber = fiber;
                run(arguments);
            })
        });
        // SAFETY: nothing else is running the kernel.
        unsafe { ((*state).current, (*state).position) = (thread, (*thread).position) };
        let is_waiting = fiber.resume(()).as_yield().is_some();
        if !is_waiting {
            self.stacks.extend(self.fibers[index].take().map(Coroutine::into_stack));
        }
        is_waiting
    }
}

/// The lanes among `waiting` that go on together next, by the rule of `collective` in `runtime.h`.
fn next_collective<'a>(waiting: u32, live: u32, request: impl Fn(usize) -> &'a Request) -> u32 {
    let key = |lane| {
        let Request { site, mask, combine, .. } = *request(lane);
        (site, mask, combine.map_or(0, |function| function as usize))
    };
    let (mut left, mut earliest) = (waiting, (u64::MAX, 0));
    while left != 0 {
        let own @ (site, mask, _) = key(left.trailing_zeros() as usize);
        let set = lanes(left).fold(0, |set, lane| set | u32::from(key(lane) == own) << lane);
        if mask & live & !set == 0 {
            return set;
        }
        if site < earliest.0 || earliest.1 == 0 {
            earliest = (site, set);
        }
        left &= !set;
    }
    earliest.1
}
