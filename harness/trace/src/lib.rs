//! The trace format: one safetensors file with a run's tokens and any subset of its activations.
//! The dumps of other tools are read as traces too, and [`compare`] finds where one run leaves another.
//!
//! A tap is one recorded tensor of the model, such as `model.layers.0.mlp`, over all steps of a run.
//!
//! ```
//! use layerdiff_core::{Precision, Schedule};
//! use layerdiff_trace::{Metadata, Trace, TraceWriter};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("run.safetensors");
//! let (steps, taps) = (Schedule::consecutive([&[5, 6][..], &[7]]), [("model.layers.0", 2)]);
//! let mut writer = TraceWriter::create(&path, &Metadata::default(), &steps, Precision::F16, &taps)?;
//! writer.append(0, &[1.0, 2.0, 3.0, 4.0])?;
//! writer.append(0, &[5.0, 6.0])?;
//! writer.finish()?;
//!
//! let layer = Trace::open(&path)?.read("model.layers.0", 2)?.expect("it was recorded");
//! assert_eq!(layer.values.row(2).to_vec(), [5.0, 6.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod alias;
pub mod compare;
mod distance;
mod error;
mod form;
mod format;
mod heads;
mod import;
mod import_info;
mod integers;
pub mod logits;
mod nodes;
mod non_finite;
mod parse;
pub mod precision;
mod protected;
mod ranks;
mod read;
mod step_tensor;
mod steps;
mod tensor;
mod tensor_writer;
mod trace;
mod whole_file;
mod write;

pub use alias::Alias;
pub use distance::{Distance, Level};
pub use error::{OutputProblem, TraceError, TraceProblem};
pub use form::{Form, Rescaling};
pub use format::{MAX_TOKENS, Metadata};
pub use import::{Import, NameMap};
pub use import_info::ImportInfo;
pub use protected::check_outputs;
pub use ranks::{Ranks, Shard};
pub use read::Recorded;
pub use safetensors::Dtype;
pub use step_tensor::{KnownRow, StepTensor, is_cache_or_state};
pub use tensor::{Values, printed_indices};
pub use tensor_writer::TensorWriter;
pub use trace::Trace;
pub use whole_file::WholeFile;
pub use write::TraceWriter;
