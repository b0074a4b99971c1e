//! Differential testing for LLM inference: which op is wrong, and why, with no tolerance to tune.
//!
//! [`Check`] runs a model on a [`Backend`] and judges every op:
//!
//! ```
//! use layerdiff::{Check, Cpu, Model};
//!
//! let model = Model::builtin();
//! Check::new(&model).run(Cpu)?.assert_passed();
//!
//! let broken = Check::new(&model).inject("rope-adjacent-pairs@2".parse()?).run(Cpu)?;
//! assert_eq!(broken.runs[0].faults[0].tap, "model.layers.2.self_attn.q_rope");
//! # Ok::<(), layerdiff::Error>(())
//! ```
//!
//! [`Verify`] judges a trace from any other engine. [`Suite`] tests each op on its own, on cases that it makes,
//! and [`run_op`] with [`OpRun`] tests one on yours.
//! [`Bisect`] holds a whole [`Engine`] against itself, across step widths, cache histories and set-up steps.

mod any_backend;
mod backends;
mod bench;
mod bisect;
mod case;
mod check;
mod check_engine;
mod diff;
mod draft;
mod engine;
mod error;
mod executor;
mod host;
mod input;
mod judged_run;
mod kernels;
mod layers;
#[cfg(feature = "wgpu")]
mod probe;
mod progress;
mod random;
mod report;
mod show;
#[cfg(feature = "snapshots")]
mod snapshot;
mod suite;
#[cfg(feature = "trials")]
mod trials;
mod verify;
mod weight_format;
mod weights;

pub use any_backend::AnyBackend;
pub use backends::{Candidate, candidates, select};
pub use bench::{Bench, Speed, Timing};
pub use bisect::{
    Agreement, Bisect, BisectCase, BisectInput, BisectReport, BisectRun, Lifecycle, Speculation, Widths,
};
pub use case::Case;
pub use check::Check;
pub use check::Injection;
pub use diff::{Comparison, Diff, DiffInput, DiffReport, LogitsAgreement, TapDistance};
pub use draft::{Draft, Drafter, EagleDrafter, ModelDrafter, PromptLookup};
pub use engine::{ChildEngine, Engine, EngineInfo, GraphEngine, Move, StepPath, StepRequest, Tap, protocol};
pub use error::{EngineError, Error, OpsError};
pub use executor::run_op;
pub use host::HostBackend;
pub use input::{Input, StepWidths, Tokens};
pub use kernels::{check_kernels_run, choose_backends, read_kernel};
pub use layerdiff_core::{
    Activation, Affine, Allow, Attention, Backend, BackendError, Bytes, Call, Conv, Description, Encoding,
    FloatMode, Fp8, Fused, GatedDelta, Ggml, LayerNorm, Layout, Matmul, Microscaled, Op, Precision, RmsNorm,
    Rope, RopeScaling, Rounding, Schedule, Stage, Step, View, ViewMut, Weight,
};
pub use layerdiff_cpu::fast::dequantize;
pub use layerdiff_cpu::{Cpu, reference};
#[cfg(feature = "cuda")]
pub use layerdiff_cuda as cuda;
pub use layerdiff_gpu::KernelFile;
pub use layerdiff_judge::{Mistake, OpRun};
#[cfg(feature = "text")]
pub use layerdiff_model::Tokenizer;
pub use layerdiff_model::refuse_lfs_pointer;
pub use layerdiff_model::{Eagle3, Model, ModelError, Modules};
pub use layerdiff_report::Summary;
pub use layerdiff_report::wording::escaped;
pub use layerdiff_report::{BisectStage, Cause, Fault, Gap, Picture, Symptom, WorstElement};
pub use layerdiff_report::{
    Coverage, Details, LayerError, ModelInput, ModelRun, Prediction, Run, Token, Verdict,
};
pub use layerdiff_trace::{Import, NameMap, Trace, WholeFile, check_outputs};
#[cfg(feature = "wgpu")]
pub use layerdiff_wgpu as wgpu;
pub use layers::Layers;
pub use ndarray;
#[cfg(feature = "wgpu")]
pub use probe::{Measurement, probe};
pub use progress::Progress;
pub use report::Report;
pub use show::{Overview, Statistics, TapLayout, TapView};
#[cfg(feature = "snapshots")]
pub use snapshot::Snapshots;
pub use suite::{
    CASES_FOLDER, Suite, SuiteInput, SuiteReport, SuiteRun, TrialOutcome, WeightRange, assert_case,
};
#[cfg(feature = "trials")]
pub use trials::{TrialResult, Trials};
pub use verify::Verify;
pub use weight_format::WeightFormat;
pub use weights::{Weights, WeightsInput, WeightsReport, WeightsRun, export_weights};

/// Runs the Rust in the manual.
#[cfg(all(doctest, feature = "snapshots", feature = "trials"))]
#[doc = include_str!("../../../docs/testing.md")]
#[doc = include_str!("../../../docs/dequantization.md")]
struct Manual;
