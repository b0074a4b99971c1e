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
pub mod bench;
pub mod bisect;
mod capture;
mod case;
mod check;
mod check_engine;
pub mod diff;
pub mod draft;
mod engine;
mod error;
mod executor;
mod host;
mod input;
mod judged_run;
#[cfg(feature = "kernels")]
pub mod kernels;
mod layers;
#[cfg(feature = "wgpu")]
pub mod probe;
mod process;
mod progress;
mod python;
mod random;
pub mod report;
pub mod show;
#[cfg(feature = "snapshots")]
mod snapshot;
pub mod suite;
#[cfg(feature = "trials")]
mod trials;
mod verify;
mod weight_format;
pub mod weights;

// The root has what the manual shows, and the types in those items' signatures. The modules above have the fields of
// each command's report, and what only the program needs.
pub use any_backend::AnyBackend;
pub use backends::{Candidate, candidates, select};
pub use bench::Bench;
pub use bisect::{Bisect, BisectReport, Lifecycle, Speculation, Widths};
pub use capture::{Capture, write_graph};
pub use case::Case;
pub use check::{Check, Injection};
pub use diff::{Diff, DiffReport};
pub use engine::{
    BatchRequest, ChildEngine, Engine, EngineInfo, Extension, GraphEngine, Move, StepPath, StepRequest, Tap,
    protocol,
};
pub use error::{EngineError, Error};
pub use executor::run_op;
pub use host::HostBackend;
pub use input::{Input, StepWidths, Tokens};
pub use layerdiff_core::{
    Activation, Affine, Allow, Attention, Backend, BackendError, Bnb4, Bytes, Call, ChooseKeys, Conv,
    Description, Encoding, Factors, FloatMode, Fp8, Fused, GatedDelta, GeneralAttention, GeneralRope, Ggml,
    IntegerLayout, Integers, LayerNorm, Layout, LongFactors, Matmul, Microscaled, NestedScales, Nvfp4, Op,
    Precision, RmsNorm, Rope, RopeScaling, Rounding, Schedule, Step, View, ViewMut, Weight,
};
pub use layerdiff_core::{Append, PAGE, Place, RowOptions, ScheduleBuilder, Segment};
pub use layerdiff_core::{Binary, Formula, Reduction, Unary};
pub use layerdiff_core::{ChooseExperts, DeltaRule, ExpertScore, ExpertWeights, SelectiveScan};
pub use layerdiff_cpu::reference::dequantize;
pub use layerdiff_cpu::{Cpu, reference};
#[cfg(feature = "cuda")]
pub use layerdiff_cuda as cuda;
pub use layerdiff_judge::{Mistake, OpRun};
pub use layerdiff_model::{Model, ModelError};
pub use layerdiff_report::{Cause, Fault, Gap, Observed, Run, Summary, Verdict};
pub use layerdiff_trace::{Import, Trace};
#[cfg(feature = "wgpu")]
pub use layerdiff_wgpu as wgpu;
pub use layers::Layers;
pub use ndarray;
pub use progress::Progress;
pub use python::PythonFunction;
pub use report::Report;
#[cfg(feature = "snapshots")]
pub use snapshot::Snapshots;
pub use suite::{Suite, SuiteReport, assert_case};
#[cfg(feature = "trials")]
pub use trials::{TrialResult, Trials};
pub use verify::Verify;
pub use weights::{Weights, WeightsReport, export_weights};

/// Runs the Rust in the manual.
#[cfg(all(doctest, feature = "snapshots", feature = "trials"))]
#[doc = include_str!("../../../docs/testing.md")]
#[doc = include_str!("../../../docs/dequantization.md")]
struct Manual;
