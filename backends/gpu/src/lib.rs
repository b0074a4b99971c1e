//! How the GPU backends cut an op into kernel launches.
//!
//! WGSL and CUDA have the same [`Routine`]s, with the same operands and the same grids, so the host's
//! side is written once. No cut changes the order of a sum, and a token has the same bits at widths 1 to 8. Only the
//! matmul on tensor cores is CUDA's alone.
//!
//! Each API has a [`Driver`], on which a [`GpuBackend`] runs the ops. An op with a kernel of its own takes an arm
//! in `ops/mod.rs`, a row in `routine.rs`, and a file under each backend's `src/kernels`.

mod backend;
mod decoder;
mod driver;
mod launcher;
mod limits;
mod lowering;
mod matrix;
mod ops;
mod parameters;
mod queue;
mod reuse;
mod routine;
pub mod runner;

pub use backend::{GpuBackend, Plan};
pub use decoder::Decoder;
pub use driver::Driver;
pub use launcher::{Binding, F32Buffer, Launch};
pub use limits::{BINDING_LIMIT, MAX_OPERANDS, MAX_PLANES, THREADS};
pub use parameters::{MORE_WORDS, PARAMETER_WORDS};
pub use routine::Routine;
