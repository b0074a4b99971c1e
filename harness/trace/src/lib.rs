//! The trace format: one safetensors file with a run's tokens and any subset of its activations.
//! The dumps of other tools are read as traces too.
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

pub mod compare;
mod distance;
mod error;
mod heads;
mod import;
mod import_info;
mod integers;
pub mod logits;
mod non_finite;
pub mod precision;
mod protected;
mod read;
mod step_tensor;
mod steps;
mod tensor;
mod tensor_writer;
mod whole_file;
mod write;

pub use distance::{Distance, Level};
pub use error::{ImportProblem, OutputProblem, TraceError, TraceProblem};
pub use import::{Import, NameMap};
pub use import_info::ImportInfo;
pub use protected::check_outputs;
pub use read::{Recorded, Trace};
pub use safetensors::Dtype;
pub use step_tensor::{KnownRow, StepTensor};
pub use tensor::{Values, printed_indices};
pub use tensor_writer::TensorWriter;
pub use whole_file::WholeFile;
pub use write::TraceWriter;

/// Ends the name of a tap that holds the indices of chosen experts, as integers.
const IDS_SUFFIX: &str = ".topk_ids";

/// The most tokens in one run.
pub const MAX_TOKENS: usize = 1 << 20;
/// The most positions, summed over a run's rollbacks, that come before them. Judging keeps a list for each.
const MAX_REVISITED: usize = 1 << 26;

/// The newest format version, which is the one written.
const FORMAT_VERSION: u32 = 1;

/// What a trace says about itself. A file may leave any of it out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// The engine that ran.
    pub engine: Option<String>,
    /// The roundings that the engine declares, by the names that `--allow` takes.
    pub allow: Vec<String>,
}

const VERSION_KEY: &str = "layerdiff_version";
const ENGINE_KEY: &str = "engine";
const ALLOW_KEY: &str = "allow";
const UNMODELLED_KEY: &str = "unmodelled";
