//! What every backend shares: the [`Backend`] trait, ops as data, precisions and weight formats.

mod backend;
mod factors;
mod fused;
pub mod gguf;
pub mod launch;
mod names;
mod op;
mod precision;
mod recurrent;
mod rope;
mod schedule;
mod tensor_file;
mod weight;

pub use backend::{Backend, BackendError, Call, Description, Layout, View, ViewMut};
pub use bytes::Bytes;
pub use factors::Factors;
pub use fused::{Fused, Stage};
pub use names::canonical_path;
pub use op::{Activation, Attention, Matmul, Op, RmsNorm, expert_index};
pub use precision::Precision;
pub use recurrent::{Conv, GatedDelta};
pub use rope::{Rope, RopeScaling};
pub use schedule::{Schedule, Step};
pub use tensor_file::{StoredTensor, TensorFile, TensorFileError, map_file, refuse_lfs_pointer};
pub use weight::{Affine, Encoding, FloatMode, Fp8, Ggml, Microscaled, Weight, WeightError};
