//! The CUDA backend of layerdiff: CUDA C, compiled by NVRTC at run time.
//!
//! The driver and NVRTC are loaded when they are first needed, so this builds and runs without them.
//!
//! ```no_run
//! let backend = layerdiff_cuda::devices()?[0].open()?;
//! # Ok::<(), layerdiff_core::BackendError>(())
//! ```

mod arguments;
mod device;
mod dispatch;
mod driver;
mod headers;
mod nvrtc;
mod program;
mod runner;
mod signature;
mod sources;

pub use arguments::KernelArguments;
pub use device::{Device, devices};
pub use dispatch::{Limits, check_arguments};
pub use driver::{Cuda, CudaDriver};
pub use nvrtc::{compile_all, find_nvrtc, machine_code};
pub use program::{explain_entry, include_folders, program_source};
pub use signature::{REFLECT_HEADERS, SIGNATURE_WORDS, read_parameters};
pub use sources::{compile_error, files, source};
