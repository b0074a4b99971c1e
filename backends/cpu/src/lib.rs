//! The ndarray backend of layerdiff.
//!
//! [`reference`](mod@reference) is the specification: every op in plain f64. [`Cpu`] takes a tuned path where
//! there is one: in f32 for matmul and attention, and vectorised for the simple ops.

mod attention;
mod backend;
mod decode;
mod matmul;
mod matvec;
mod padded;
mod recurrent;
pub mod reference;
mod rowwise;
pub mod simd;
mod widen;

pub use attention::{QueryBlock, attend, softmax};
pub use backend::{Cpu, apply};
pub use decode::{dequantize, dequantize_row, group_biases};
pub use matmul::{products, project, project_experts};
pub use padded::Padded;
pub use rowwise::{Rowwise, rope_waves};
