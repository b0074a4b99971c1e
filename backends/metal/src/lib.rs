//! Runs a user's Metal kernel on a Mac's GPU.
//!
//! This crate is type-checked for Apple silicon, and has never run on a Mac.

#[cfg(target_os = "macos")]
mod compile;
#[cfg(target_os = "macos")]
mod device;
#[cfg(any(target_os = "macos", test))]
mod source;

use layerdiff_core::BackendError;
use layerdiff_gpu::runner::Runner;

/// Runs Metal kernels on the system's GPU. Anywhere but on macOS, it is [`BackendError::Unavailable`].
pub fn runner() -> Result<impl Runner + use<>, BackendError> {
    #[cfg(target_os = "macos")]
    return device::Metal::open();
    #[cfg(not(target_os = "macos"))]
    Err::<elsewhere::NoDevice, _>(BackendError::Unavailable(
        "Metal needs a Mac; metal-on-host runs a Metal kernel on this machine's CPU".into(),
    ))
}

#[cfg(not(target_os = "macos"))]
mod elsewhere {
    use layerdiff_core::{BackendError, Description};
    use layerdiff_gpu::runner::{Dispatch, Program, Runner, Signature};

    /// The type of the runner that is never given. It has no values.
    pub(crate) enum NoDevice {}

    impl Runner for NoDevice {
        fn describe(&self) -> Description {
            match *self {}
        }

        fn is_gpu(&self) -> bool {
            match *self {}
        }

        fn compile(&mut self, _: &Program) -> Result<(usize, Signature), BackendError> {
            match *self {}
        }

        fn run(&mut self, _: &mut [Vec<u8>], _: &[Dispatch]) -> Result<(), BackendError> {
            match *self {}
        }
    }
}
