//! The program's allocator. Running out of memory ends the program as any other error does, and not by an abort.

use std::alloc::{GlobalAlloc, Layout};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mimalloc::MiMalloc;

/// A run allocates and frees large tensors all the time, and the system's allocator unmaps each.
#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

struct Allocator;

// SAFETY: every call goes to mimalloc unchanged, and `checked` never unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises hold for mimalloc too.
        checked(unsafe { MiMalloc.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises hold for mimalloc too.
        checked(unsafe { MiMalloc.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the memory came from mimalloc.
        checked(unsafe { MiMalloc.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the memory came from mimalloc.
        unsafe { MiMalloc.dealloc(memory, layout) }
    }
}

fn checked(memory: *mut u8) -> *mut u8 {
    if memory.is_null() { out_of_memory() } else { memory }
}

#[cold]
fn out_of_memory() -> ! {
    static IS_ENDING: AtomicBool = AtomicBool::new(false);
    if IS_ENDING.swap(true, Ordering::Relaxed) {
        // Either another thread is cleaning up, or the clean-up itself has run out of memory.
        std::thread::sleep(Duration::from_secs(1));
    } else {
        let _ = std::io::stderr()
            .write_all(b"error: out of memory; use fewer tokens, or fewer backends at once\n");
        layerdiff_trace::WholeFile::discard_all(|| exit());
    }
    exit()
}

/// Other threads are still at work, so on Unix no library's destructors may run.
fn exit() -> ! {
    #[cfg(unix)]
    signal_hook::low_level::exit(crate::terminal::COULD_NOT_RUN.into());
    #[cfg(not(unix))]
    std::process::exit(crate::terminal::COULD_NOT_RUN.into());
}
