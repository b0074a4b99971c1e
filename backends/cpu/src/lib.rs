//! The ndarray backend of layerdiff.
//!
//! [`reference`](mod@reference) is the specification: every op in plain f64. [`Cpu`] takes a tuned path where
//! there is one: in f32 for matmul and attention, and vectorised for most other ops.

mod attention;
mod backend;
mod bf16;
mod decode;
mod lanes;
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
pub use bf16::Bf16Rows;
pub use decode::{dequantize, dequantize_row, group_biases};
pub use matmul::{products, project};
pub use padded::Padded;
pub use recurrent::{delta_step, gated_delta};
pub use rowwise::{Rowwise, rope_waves};
