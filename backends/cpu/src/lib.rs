//! The ndarray backend of layerdiff.
//!
//! [`reference`](mod@reference) is the specification: every op in plain f64. [`Cpu`] runs it, except for
//! matmul and attention, where it takes a tuned f32 path.

mod attention;
mod backend;
mod decode;
mod matmul;
mod recurrent;
pub mod reference;

pub use attention::attend;
pub use backend::Cpu;
pub use decode::{dequantize, group_biases};
pub use matmul::{project, project_experts, project_with_squares};
