//! The tuned ops and decoders: in f32 for matmul and attention, and vectorised for most other ops.
//!
//! The judge replays with these, so it cannot vouch for them. Each public item is property-tested against the
//! [`reference`](mod@crate::reference).

mod attention;
mod bf16;
mod decode;
mod level;
mod matmul;
mod matvec;
mod ops;
mod padded;
mod recurrent;
mod scalars;
#[cfg(test)]
mod tests;
mod tuned;
mod vector;

pub use attention::{QueryBlock, ScoreVariance, attend, attention_with_variance, softmax};
pub use bf16::Bf16Rows;
pub use decode::{dequantize, dequantize_row, group_biases};
pub use matmul::{MatmulInput, products, project};
pub use ops::{apply, run};
pub(crate) use ops::{compute, view_mut};
pub use padded::Padded;
pub use recurrent::{delta_step, gated_delta};
pub use tuned::{Rowwise, rope_waves};
