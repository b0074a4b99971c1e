//! A forked child that reports its own crash or hang, and leaves nothing behind.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::Duration;

use layerdiff_core::BackendError;

use super::division::skip_division;
use crate::fault::Fault;
use crate::grid::Progress;

/// The CPU time between two looks at the child's progress and at its parent.
const TICK: Duration = Duration::from_millis(100);
const SIGNAL_STACK_BYTES: usize = 256 << 10;
const CRASHES: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGABRT];

/// The values of [`Report::ending`] that are not signals.
const FINISHED: i32 = -1;
const STOPPED: i32 = -2;
const HUNG: i32 = -3;

/// What the child tells its parent, in memory that they share. It starts as zeros.
pub(super) struct Report {
    pub launch: AtomicUsize,
    pub progress: Progress,
    /// It stays 0 if the child is killed.
    ending: AtomicI32,
    address: AtomicUsize,
    fault: UnsafeCell<MaybeUninit<Fault>>,
    parent: AtomicI32,
    /// The launch and group at the last tick, and for how many more ticks they may stay the same.
    last_seen: (AtomicUsize, AtomicU64),
    ticks_left: AtomicU64,
    ticks_allowed: AtomicU64,
}

pub(super) enum Ending {
    Finished,
    Stopped(Box<Fault>),
    Hung,
    Signal { signal: c_int, address: usize },
}

/// For the signal handlers. It is set only in a child.
static REPORT: AtomicPtr<Report> = AtomicPtr::new(null_mut());

/// Runs `work` in a child, and waits for it. `work` must not allocate or take a lock.
pub(super) fn run(
    report: &Report,
    hang_after: Duration,
    work: impl FnOnce() -> Result<(), Fault>,
) -> Result<Ending, BackendError> {
    let mut signal_stack = Vec::<u8>::with_capacity(SIGNAL_STACK_BYTES);
    let ticks = hang_after.div_duration_f64(TICK).ceil() as u64;
    report.ticks_allowed.store(ticks, Relaxed);
    report.ticks_left.store(ticks, Relaxed);
    report.parent.store(std::process::id() as i32, Relaxed);
    // SAFETY: the child makes only system calls and runs `work`, and exits without returning or unwinding.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            prepare(report, signal_stack.as_mut_ptr());
            let ending = match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
                Ok(Ok(())) => FINISHED,
                Ok(Err(fault)) => {
                    report.fault.get().write(MaybeUninit::new(fault));
                    STOPPED
                }
                // Only a kernel that has overwritten the scheduler's memory makes it panic.
                Err(_) => libc::SIGABRT,
            };
            end(report, ending);
        }
        child
    };
    if child < 0 {
        return Err(BackendError::OutOfMemory(format!("cannot fork: {}", io::Error::last_os_error())));
    }
    let mut status = 0;
    // SAFETY: this waits for our own child.
    while unsafe { libc::waitpid(child, &mut status, 0) } < 0
        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    {}
    Ok(match report.ending.load(Relaxed) {
        FINISHED => Ending::Finished,
        // SAFETY: the child wrote the fault before this ending, and has exited.
        STOPPED => Ending::Stopped(Box::new(unsafe { (*report.fault.get()).assume_init() })),
        HUNG => Ending::Hung,
        // The kernel has ruined the handler too.
        0 if libc::WIFSIGNALED(status) && CRASHES.contains(&libc::WTERMSIG(status)) => {
            Ending::Signal { signal: libc::WTERMSIG(status), address: usize::MAX }
        }
        0 => {
            let why = format!("the process that ran the kernel was ended from outside, with status {status}");
            return Err(BackendError::DeviceLost(why));
        }
        signal => Ending::Signal { signal, address: report.address.load(Relaxed) },
    })
}

fn end(report: &Report, ending: i32) -> ! {
    report.ending.store(ending, Relaxed);
    // SAFETY: this runs none of the parent's exit handlers, and flushes none of its buffers.
    unsafe { libc::_exit(0) }
}

/// Silences the child, and installs its handlers and its timer.
///
/// # Safety
///
/// This must be a forked child, and `signal_stack` must have [`SIGNAL_STACK_BYTES`].
unsafe fn prepare(report: &Report, signal_stack: *mut u8) {
    REPORT.store(std::ptr::from_ref(report).cast_mut(), Relaxed);
    // SAFETY: these are system calls with valid arguments, and zeros are valid for their structs.
    unsafe {
        libc::close(libc::STDOUT_FILENO);
        libc::close(libc::STDERR_FILENO);
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        let stack = libc::stack_t { ss_sp: signal_stack.cast(), ss_flags: 0, ss_size: SIGNAL_STACK_BYTES };
        libc::sigaltstack(&stack, null_mut());
        let mut action: libc::sigaction = zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        for signal in CRASHES.into_iter().chain([libc::SIGPROF]) {
            libc::sigaction(signal, &action, null_mut());
        }
        libc::sigprocmask(libc::SIG_SETMASK, &zeroed(), null_mut());
        let tick = libc::timeval { tv_sec: 0, tv_usec: TICK.as_micros() as _ };
        libc::setitimer(
            libc::ITIMER_PROF,
            &libc::itimerval { it_interval: tick, it_value: tick },
            null_mut(),
        );
    }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the report was set before this handler, and the system passes a valid `info` and `context`.
    unsafe {
        let report = &*REPORT.load(Relaxed);
        if signal == libc::SIGPROF {
            on_tick(report);
        } else if signal != libc::SIGFPE || !skip_division(context) {
            report.address.store((*info).si_addr().addr(), Relaxed);
            end(report, signal);
        }
    }
}

fn on_tick(report: &Report) {
    // SAFETY: this call has no preconditions.
    if unsafe { libc::getppid() } != report.parent.load(Relaxed) {
        end(report, 0);
    }
    let now = (report.launch.load(Relaxed), report.progress.group.load(Relaxed));
    if now != (report.last_seen.0.swap(now.0, Relaxed), report.last_seen.1.swap(now.1, Relaxed)) {
        report.ticks_left.store(report.ticks_allowed.load(Relaxed), Relaxed);
    } else if report.ticks_left.fetch_sub(1, Relaxed) <= 1 {
        end(report, HUNG);
    }
}
