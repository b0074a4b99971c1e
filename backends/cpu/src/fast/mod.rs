//! The tuned ops and decoders: in f32 for matmul and attention, and vectorised for most other ops.
//!
//! The judge replays with these, so it cannot vouch for them. Each public item is property-tested against the
//! [`reference`](mod@crate::reference).
//!
//! | To get | Use |
//! |---|---|
//! | An op's result | [`run`] on f64 arrays, or [`apply`] on f32 arrays |
//! | A product to two or three digits | [`rough_product`] |
//! | A matrix's values | [`dequantize`], [`dequantize_row`], [`group_biases`] |
//! | A result with the sums that its error scale needs | [`MatmulInput`], [`attention_with_variance`], [`delta_step`], [`delta_rule_step`] |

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
mod wide;

pub use attention::{ScoreVariance, attention_with_variance};
pub use decode::{dequantize, dequantize_row, group_biases};
pub use matmul::{MatmulInput, rough_product};
pub use ops::{apply, run};
pub(crate) use ops::{compute, for_each_row, view_mut};
pub use recurrent::{delta_rule_step, delta_step};
