//! Runs a user's kernel in a forked child, and explains how it ended.

mod child;
mod division;
mod mapping;

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::{Argument, Dispatch, Signature};

use crate::compiler::Kernel;
use crate::fault::Cause;
use crate::grid::{Grid, Job, Scheduler};
use crate::shared::SharedMemory;
use child::{Ending, Report};
use mapping::Mapping;

/// A dispatch that fits its kernel and the device's limits.
pub(crate) type Launch<'a> = (Kernel, &'a Signature, &'a Dispatch);

pub(crate) fn run(
    scheduler: &mut Scheduler,
    buffers: &mut [Vec<u8>],
    launches: &[Launch],
    hang_after: Duration,
) -> Result<(), BackendError> {
    // Another thread may hold the allocator's lock at the fork, so all that the child needs is made here.
    let mappings = buffers.iter().map(|buffer| Mapping::new(buffer)).collect::<Result<Vec<_>, _>>()?;
    let calls = launches.iter().map(|launch| Call::new(launch, &mappings)).collect::<Result<Vec<_>, _>>()?;
    let seed = seed_of(buffers);
    let jobs = Vec::from_iter(launches.iter().zip(&calls).map(|(&(kernel, _, dispatch), call)| Job {
        kernel,
        grid: Grid { size: dispatch.grid, threads: dispatch.threads },
        arguments: &call.addresses,
        shared: &call.shared,
        seed,
    }));
    scheduler.reserve(jobs.iter().map(|job| job.grid.group_threads()).max().unwrap_or(0))?;

    let page = Mapping::new(&[0; size_of::<Report>()])?;
    // SAFETY: zeros are a valid report, and a mapping is aligned for one.
    let report = unsafe { &*page.start().cast::<Report>() };
    let ending = child::run(report, hang_after, || {
        jobs.iter().enumerate().try_for_each(|(index, job)| {
            report.launch.store(index, Relaxed);
            // SAFETY: whatever the kernel does, it does to the child.
            unsafe { scheduler.run(job, &report.progress) }
        })
    })?;

    let culprit = report.launch.load(Relaxed);
    let who = || {
        let thread = jobs.get(culprit).map_or("a thread".into(), |job| job.grid.locate(&report.progress));
        if jobs.len() > 1 { format!("{thread} in launch {}", culprit + 1) } else { thread }
    };
    match ending {
        Ending::Finished => {}
        Ending::Stopped(fault) => return Err((*fault).into()),
        Ending::Hung => {
            let seconds = hang_after.as_secs_f64();
            return Err(Cause::Hang.error(format!("{} was still running after {seconds} CPU seconds", who())));
        }
        Ending::Signal { signal, address } => {
            let what = explain(signal, address, scheduler, &mappings, launches);
            return Err(Cause::Crash.error(format!("{} {what}", who())));
        }
    }
    for (index, (mapping, buffer)) in mappings.iter().zip(buffers).enumerate() {
        if let Some(byte) = mapping.stray_write() {
            let place = place(byte, index, launches);
            return Err(Cause::WritesOutsideBuffer.error(format!("a thread wrote {place}")));
        }
        buffer.copy_from_slice(mapping.bytes());
    }
    Ok(())
}

/// The order of warps varies between cases, even in a grid of one group, and is the same whenever a case is run again.
fn seed_of(buffers: &[Vec<u8>]) -> u64 {
    let mut hasher = DefaultHasher::new();
    // Tensors lie near the start of their buffers, and guards fill the rest of a small one.
    buffers.iter().for_each(|buffer| (buffer.len(), &buffer[..buffer.len().min(1024)]).hash(&mut hasher));
    hasher.finish()
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Aligned([u8; 64]);

/// The arguments of a launch, as `call.h` takes them.
struct Call {
    addresses: Vec<*const c_void>,
    _values: Vec<Vec<Aligned>>,
    shared: SharedMemory,
}

impl Call {
    fn new(&(kernel, _, dispatch): &Launch, mappings: &[Mapping]) -> Result<Self, BackendError> {
        // A CUDA kernel that is given no block can still name one, and then every write is outside it.
        let sizes = if dispatch.shared.is_empty() { &[0] } else { &dispatch.shared[..] };
        let shared = SharedMemory::new(kernel.state, sizes)?;
        let aligned = |bytes: &[u8]| {
            let chunk = |chunk: &[u8]| Aligned(std::array::from_fn(|at| chunk.get(at).copied().unwrap_or(0)));
            Vec::from_iter(bytes.chunks(size_of::<Aligned>()).map(chunk))
        };
        let pointer = |address: usize| aligned(&address.to_ne_bytes());
        let values = dispatch.arguments.iter().map(|argument| match argument {
            Argument::Buffer { index, offset, .. } => {
                pointer(mappings[*index].start().expose_provenance() + offset)
            }
            Argument::Null => pointer(0),
            Argument::Bytes(bytes) => aligned(bytes),
        });
        let values =
            Vec::from_iter(values.chain(shared.addresses().map(|block| pointer(block.expose_provenance()))));
        Ok(Self {
            addresses: values.iter().map(|value| value.as_ptr().cast()).collect(),
            _values: values,
            shared,
        })
    }
}

/// What a thread did to get a signal.
fn explain(
    signal: i32,
    address: usize,
    scheduler: &Scheduler,
    mappings: &[Mapping],
    launches: &[Launch],
) -> String {
    /// Addresses below this are taken for an offset from a null pointer.
    const NEAR_NULL: usize = 1 << 24;
    match signal {
        libc::SIGSEGV | libc::SIGBUS if scheduler.is_stack_guard(address) => "overflowed its stack".into(),
        // An x86 processor gives no address for the last two.
        libc::SIGSEGV | libc::SIGBUS if address == 0 => "used a null, wild or misaligned pointer".into(),
        libc::SIGSEGV | libc::SIGBUS if address < NEAR_NULL => {
            format!("used byte {address} of a null pointer")
        }
        libc::SIGSEGV | libc::SIGBUS => {
            let near = mappings.iter().enumerate().find_map(|(index, mapping)| {
                Some(format!("touched {}", place(mapping.offset_of(address)?, index, launches)))
            });
            near.unwrap_or_else(|| "touched memory far from every buffer".into())
        }
        libc::SIGFPE => "divided an integer by zero".into(),
        libc::SIGILL | libc::SIGTRAP => "reached a trap, or code whose behaviour is undefined".into(),
        _ => "aborted".into(),
    }
}

/// Names a byte outside a buffer, counted from where an argument points into that buffer.
fn place(byte: isize, buffer: usize, launches: &[Launch]) -> String {
    let mut arguments = launches.iter().flat_map(|(_, signature, dispatch)| {
        signature.parameters.iter().zip(&dispatch.arguments).enumerate()
    });
    let named = arguments.find_map(|(at, (parameter, argument))| match *argument {
        Argument::Buffer { index, offset, bytes } if index == buffer => {
            let name = match &*parameter.name {
                "" => format!("argument {}", at + 1),
                name => format!("`{name}`"),
            };
            Some(format!("byte {} of the buffer of {name}, which has {bytes} bytes", byte - offset as isize))
        }
        _ => None,
    });
    named.unwrap_or_else(|| format!("byte {byte} of buffer {buffer}"))
}
