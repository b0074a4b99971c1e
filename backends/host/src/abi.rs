//! The structs that Rust shares with a compiled kernel. `runtime.h` has the same ones, and explains their fields.

use std::ffi::{c_char, c_void};

use corosensei::Yielder;

pub(crate) const LANES: usize = 32;
/// Repeated, this is NaN in every precision, so reading it spoils a result.
pub(crate) const POISON: u8 = 0xFF;
pub(crate) const SHARED_GUARD: usize = 16 << 10;
pub(crate) const MAX_SHARED_ARRAYS: usize = 256;
pub(crate) const DYNAMIC_ARENA: usize = 1 << 20;
const ARENA: usize = 8 << 20;

/// Runs one thread of a kernel, with the addresses of its arguments.
pub(crate) type EntryPoint = unsafe extern "C" fn(*const *const c_void);
pub(crate) type Combine = unsafe extern "C" fn(*const *const c_void, u32);

#[repr(C)]
pub(crate) struct Group {
    pub position: [u32; 3],
    pub groups: [u32; 3],
    pub threads: [u32; 3],
    pub full_threads: [u32; 3],
    pub grid: [u64; 3],
    pub votes: u32,
}

/// The values of [`Request::wait`]. The one after these is a refusal.
pub(crate) const COLLECTIVE: u32 = 0;
pub(crate) const BARRIER: u32 = 1;
pub(crate) const ABORT: u32 = 2;

/// What a thread waits for.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Request {
    pub wait: u32,
    pub mask: u32,
    pub site: u64,
    pub data: *const c_void,
    pub combine: Option<Combine>,
}

#[repr(C)]
pub(crate) struct Thread {
    pub position: [u32; 3],
    pub index: u32,
    pub fiber: *const Yielder<(), ()>,
    pub suspend: extern "C" fn(&Yielder<(), ()>),
    pub request: Request,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SharedArray {
    pub name: *const c_char,
    /// Where it lies in the arena.
    pub start: usize,
    pub bytes: usize,
}

#[repr(C, align(256))]
pub(crate) struct Arena(pub [u8; ARENA]);

#[repr(C)]
pub(crate) struct State {
    pub current: *mut Thread,
    pub position: [u32; 3],
    pub group: Group,
    pub array_count: usize,
    pub arrays: [SharedArray; MAX_SHARED_ARRAYS],
    pub arena: Arena,
}
