//! Shared memory, which starts as poison in every group and lies between guards.

use std::ffi::{CStr, c_void};

use layerdiff_core::BackendError;

use crate::abi::{DYNAMIC_ARENA, MAX_SHARED_ARRAYS, POISON, SHARED_GUARD, SharedArray, State};
use crate::fault::{Cause, Fault};

/// The shared memory of one launch: the blocks that it sizes, and the arrays that its kernel has declared so far.
pub(crate) struct SharedMemory {
    state: *mut State,
    blocks: Vec<SharedArray>,
}

impl SharedMemory {
    /// Fails if the blocks do not fit, which is far past any GPU's limit.
    pub(crate) fn new(state: *mut State, sizes: &[usize]) -> Result<Self, BackendError> {
        let (mut blocks, mut end) = (Vec::new(), 0);
        for &bytes in sizes {
            let start = (end + SHARED_GUARD).next_multiple_of(256);
            end = bytes.saturating_add(start + SHARED_GUARD);
            if end > DYNAMIC_ARENA {
                return Err(BackendError::InvalidCall("too many blocks of shared memory".into()));
            }
            blocks.push(SharedArray { name: std::ptr::null(), start, bytes });
        }
        Ok(Self { state, blocks })
    }

    /// Where each block starts.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = *const c_void> {
        self.blocks.iter().map(|block| self.at(block.start).cast_const().cast())
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.state.cast::<u8>().wrapping_add(std::mem::offset_of!(State, arena) + offset)
    }

    /// # Safety
    ///
    /// Here and below, the state must be that of a loaded kernel, which nothing else is using.
    unsafe fn all(&self) -> impl Iterator<Item = &SharedArray> {
        // SAFETY: the caller vouches for the state.
        let (arrays, count) = unsafe { (&(*self.state).arrays, (*self.state).array_count) };
        self.blocks.iter().chain(&arrays[..count.min(MAX_SHARED_ARRAYS)])
    }

    /// Poisons everything, with `margin` bytes of each guard.
    pub(crate) unsafe fn poison(&self, margin: usize) {
        // SAFETY: each array lies in the arena with its guards.
        unsafe {
            for array in self.all() {
                self.at(array.start - margin).write_bytes(POISON, array.bytes + 2 * margin);
            }
        }
    }

    /// Looks for a write in the nearest `margin` bytes of each guard. `who` is put before what is found.
    pub(crate) unsafe fn check(&self, margin: usize, who: std::fmt::Arguments) -> Result<(), Fault> {
        // SAFETY: each array lies in the arena with its guards, and a name is a string literal.
        unsafe {
            for (index, array) in self.all().enumerate() {
                let whole =
                    std::slice::from_raw_parts(self.at(array.start - margin), array.bytes + 2 * margin);
                let Some(byte) = stray_write(whole, margin, array.bytes) else { continue };
                let fault = |name: std::fmt::Arguments| {
                    let text =
                        format_args!("{who} wrote byte {byte} of {name}, which has {} bytes", array.bytes);
                    Fault::new(Cause::WritesOutsideShared, text)
                };
                return Err(match array.name.is_null() {
                    // The launch forgot the block, which is no fault of the kernel's.
                    true if array.bytes == 0 => {
                        let text = format_args!(
                            "the kernel uses shared memory whose size the launch sets, and is given none; set `shared`"
                        );
                        Fault::new(Cause::Refused, text)
                    }
                    true => fault(format_args!("dynamic shared block {index}")),
                    false => {
                        fault(format_args!("`{}`", CStr::from_ptr(array.name).to_str().unwrap_or_default()))
                    }
                });
            }
        }
        Ok(())
    }
}

/// The first changed byte after, or else before, `bytes` bytes at `start`, counted from `start`.
pub(crate) fn stray_write(whole: &[u8], start: usize, bytes: usize) -> Option<isize> {
    let (before, after) = (&whole[..start], &whole[start + bytes..]);
    // Unlike a search, this is vectorised.
    let is_intact = |guard: &[u8]| guard.iter().fold(POISON, |all, byte| all & byte) == POISON;
    if is_intact(before) && is_intact(after) {
        return None;
    }
    let past = after.iter().position(|&byte| byte != POISON).map(|at| (bytes + at) as isize);
    past.or_else(|| before.iter().position(|&byte| byte != POISON).map(|at| at as isize - start as isize))
}
