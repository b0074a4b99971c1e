//! Memory that a forked child shares with its parent.

use layerdiff_core::BackendError;

use crate::abi::POISON;
use crate::shared::stray_write;

/// The inaccessible bytes on each side. They cost only addresses, and let a far stray access be traced to its buffer.
const GUARD: usize = 256 << 20;
/// A multiple of the size of a page on every system.
const PAGE: usize = 64 << 10;
const ALIGNMENT: usize = 256;

/// Bytes that end as near to an inaccessible page as their alignment allows. The rest of their own pages is poison.
pub(super) struct Mapping {
    base: *mut u8,
    /// The bytes between the guards.
    open: usize,
    length: usize,
}

impl Mapping {
    pub(super) fn new(bytes: &[u8]) -> Result<Self, BackendError> {
        let failure = || BackendError::OutOfMemory(std::io::Error::last_os_error().to_string());
        // SAFETY: the second mapping replaces a part of the first, which is new, and the writes stay inside it.
        unsafe {
            let page = usize::try_from(libc::sysconf(libc::_SC_PAGESIZE)).unwrap_or(PAGE);
            let open = bytes.len().max(1).next_multiple_of(page);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
            let base = libc::mmap(std::ptr::null_mut(), open + 2 * GUARD, libc::PROT_NONE, flags, -1, 0);
            if base == libc::MAP_FAILED {
                return Err(failure());
            }
            let mapping = Self { base: base.cast(), open, length: bytes.len() };
            let (inside, flags) = (base.add(GUARD), libc::MAP_SHARED | libc::MAP_ANON | libc::MAP_FIXED);
            if libc::mmap(inside, open, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) == libc::MAP_FAILED
            {
                return Err(failure());
            }
            let (before, rest) =
                std::slice::from_raw_parts_mut(inside.cast(), open).split_at_mut(mapping.slack());
            let (own, after) = rest.split_at_mut(bytes.len());
            own.copy_from_slice(bytes);
            before.fill(POISON);
            after.fill(POISON);
            Ok(mapping)
        }
    }

    /// The accessible bytes before the start.
    fn slack(&self) -> usize {
        self.open - self.length.next_multiple_of(ALIGNMENT)
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.base.wrapping_add(GUARD + self.slack())
    }

    fn accessible(&self) -> &[u8] {
        // SAFETY: these bytes are mapped, and are read only once the child has ended.
        unsafe { std::slice::from_raw_parts(self.base.add(GUARD), self.open) }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.accessible()[self.slack()..][..self.length]
    }

    /// A byte that was written in the poison around it, counted from its start.
    pub(super) fn stray_write(&self) -> Option<isize> {
        stray_write(self.accessible(), self.slack(), self.length)
    }

    /// How far from the start an address is, if it lies in this mapping or its guards.
    pub(super) fn offset_of(&self, address: usize) -> Option<isize> {
        let is_near = address.wrapping_sub(self.base.addr()) < self.open + 2 * GUARD;
        is_near.then(|| address.wrapping_sub(self.start().addr()) as isize)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of the mapping, and nothing borrows it.
        unsafe { libc::munmap(self.base.cast(), self.open + 2 * GUARD) };
    }
}
