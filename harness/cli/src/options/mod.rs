//! The options that several commands share.

mod engines;
mod graph;
mod import;
mod judging;
mod kernels;
mod prompt;
mod report_files;
mod run;
mod saving;

pub use engines::{Child, Chosen};
pub use graph::{Capturing, GraphOptions};
pub use import::ImportOptions;
pub use judging::{Declared, Ignored};
pub use kernels::Kernels;
pub use prompt::{Prompt, PromptText, token_list};
pub use report_files::ReportFiles;
pub use run::RunOptions;
pub use saving::Saving;
