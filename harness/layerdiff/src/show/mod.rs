//! Describes a trace, or one of its taps.

mod overview;
mod statistics;
mod tap;

use layerdiff_report::wording::count;
use layerdiff_trace::{StepTensor, Trace};
pub use overview::Overview;
pub use statistics::Statistics;
pub use tap::{TapLayout, TapView};

use crate::Error;

/// The position of each row of a run.
fn positions(trace: &Trace) -> Vec<usize> {
    trace.schedule().steps.iter().flat_map(|step| step.positions()).collect()
}

/// A tap's tensors in `step`, or in all.
fn tensors(trace: &Trace, name: &str, step: Option<usize>) -> Vec<StepTensor> {
    let mut tensors = trace.tensors(name);
    tensors.retain(|tensor| step.is_none_or(|step| tensor.step == step));
    tensors
}

fn check_step(trace: &Trace, step: Option<usize>) -> Result<(), Error> {
    let steps = trace.schedule().steps.len();
    step.filter(|&step| step >= steps).map_or(Ok(()), |step| {
        let remedy = format!("it has {}, counted from 0", count(steps, "step"));
        Err(Error::NotInTrace { trace: trace.path().to_owned(), what: format!("step {step}"), remedy })
    })
}
