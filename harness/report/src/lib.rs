//! The one report that every command of layerdiff gives.
//!
//! 1. A command gathers [`Evidence`]: its [`Fault`]s, its [`Gap`]s and its [`Coverage`].
//! 2. [`Evidence::conclude`] turns that into a [`Run`] with a [`Verdict`]. That is the data which `--json` prints.
//! 3. [`Run::section`] puts a run into words, to which each command adds its own through [`Details`].
//! 4. A [`Summary`] of those sections is rendered for a terminal, as HTML, as JUnit XML or as Markdown.

mod case_file;
mod coverage;
mod details;
mod evidence;
mod fault;
mod model_details;
mod model_run;
mod observed;
mod picture;
mod render;
mod reproducer;
mod run;
pub mod shell;
pub mod summary;
mod verdict;
pub mod wording;

pub use case_file::CaseFile;
pub use coverage::{Coverage, op_by_name};
pub use details::Details;
pub use evidence::{Evidence, Ignore};
pub use fault::{BisectStage, Cause, CauseKind, Fault, Gap, Symptom, WorstElement};
pub use model_run::{FoundForm, GreedyTokens, LayerError, ModelInput, ModelRun, Prediction, Token};
pub use observed::{MapAxis, Observed, ValueMap};
pub use picture::Picture;
pub use reproducer::Reproducer;
pub use run::Run;
pub use summary::Summary;
pub use verdict::Verdict;
