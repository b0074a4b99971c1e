//! The tuned ops and decoders: in f32 for matmul and attention, and vectorised for most other ops.

mod attention;
mod bf16;
pub(crate) mod decode;
mod lanes;
mod matmul;
mod matvec;
mod ops;
mod padded;
mod recurrent;
mod rowwise;
mod widen;

pub use attention::{QueryBlock, attend, softmax};
pub use bf16::Bf16Rows;
pub use decode::{dequantize, dequantize_row, group_biases};
pub use matmul::{products, project};
pub use ops::apply;
pub(crate) use ops::{compute, view_mut};
pub use padded::Padded;
pub use recurrent::{delta_step, gated_delta};
pub use rowwise::{Rowwise, rope_waves};
