//! The ndarray backend of layerdiff.
//!
//! - [`reference`](mod@reference) is the specification: every op in plain f64, with core's plain decoder of every weight format.
//! - [`fast`] holds all tuned code. It may use the reference, and is tested against it.
//! - [`simd`] and [`parallel`] have vectorised loops and elementary functions, and parallel loops. They know nothing of
//!   ops or weights.
//! - [`Cpu`] is the backend, which runs [`fast`].

mod backend;
pub mod fast;
pub mod parallel;
pub mod reference;
pub mod simd;

pub use backend::Cpu;
