//! The one report that every command of layerdiff gives: its faults, its verdict, and its forms for a terminal, a
//! browser and CI.

mod answer;
mod coverage;
mod fault;
mod model_run;
mod model_summary;
mod model_text;
mod picture;
mod reproducer;
mod run;
pub mod summary;
mod verdict;
pub mod wording;

pub use coverage::{Coverage, op_by_name};
pub use fault::{Cause, CauseKind, Fault, Gap, Symptom, WorstElement};
pub use model_run::{LayerError, ModelInput, ModelRun, Prediction, Token};
pub use picture::Picture;
pub use reproducer::Reproducer;
pub use run::{Details, Run};
pub use summary::Summary;
pub use verdict::{Evidence, Ignore, Verdict};
