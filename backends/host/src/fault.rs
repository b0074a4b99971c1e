//! Why a launch stopped. Making one allocates nothing, so a forked child can do it.

use std::fmt::Arguments;
use std::io::Write;

use layerdiff_core::BackendError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Cause {
    Crash,
    Hang,
    Barrier,
    WritesOutsideShared,
    WritesOutsideBuffer,
    /// The host cannot do what the kernel asks. This is no verdict.
    Refused,
}

const DETAIL_BYTES: usize = 400;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    cause: Cause,
    /// Text, up to the first zero.
    detail: [u8; DETAIL_BYTES],
}

impl Fault {
    pub(crate) fn new(cause: Cause, text: Arguments) -> Self {
        let mut detail = [0; DETAIL_BYTES];
        // A longer text is cut short.
        (&mut detail[..]).write_fmt(text).ok();
        Self { cause, detail }
    }
}

impl Cause {
    pub(crate) fn error(self, detail: String) -> BackendError {
        let (id, text) = match self {
            Self::Crash => ("crash", "the kernel crashes"),
            Self::Hang => ("hang", "the kernel hangs"),
            Self::Barrier => ("barrier", "the threads of a group wait at different barriers"),
            Self::WritesOutsideShared => {
                ("writes-outside-shared", "the kernel writes outside its shared memory")
            }
            Self::WritesOutsideBuffer => ("writes-outside-buffer", "the kernel writes outside a buffer"),
            Self::Refused => return BackendError::Kernel(detail),
        };
        BackendError::Faulted { id, text, detail }
    }
}

impl From<Fault> for BackendError {
    fn from(fault: Fault) -> Self {
        let detail = fault.detail.split(|&byte| byte == 0).next().unwrap_or_default();
        fault.cause.error(String::from_utf8_lossy(detail).into_owned())
    }
}
