//! Tells an engine that rounds between its taps from one that is wrong there.

use layerdiff_core::Precision;
use layerdiff_judge::{Cause, Fault, Judge, Observer, Rounding, Settings};
use layerdiff_model::Graph;
use layerdiff_trace::Trace;

use super::observe;
use crate::Run;
use crate::batch::Batch;

/// Whether a fault has no cause, and lies somewhere between two taps.
pub(super) fn is_unexplained(fault: &Fault) -> bool {
    fault.causes.is_empty() && !fault.missing_taps.is_empty()
}

/// An engine that rounds inside its layers fails in every layer of a trace that does not show the inside.
/// If so, this gives the mildest rounding under which the first of them passes.
pub(super) fn hidden_rounding(
    graph: &Graph,
    trace: &Trace,
    observer: &Observer,
    settings: Settings,
    run: &Run,
) -> Option<Cause> {
    let mut computed =
        run.layers.iter().filter(|layer| layer.own.is_some() && layer.name != graph.nodes[0].name());
    if !run.faults.iter().all(is_unexplained) || !computed.clone().all(|layer| layer.failed) {
        return None;
    }
    // One failing stretch is as likely a bug of that size.
    let (first, _second) = (computed.next()?, computed.next()?);
    let batches = Batch::all(graph, trace.schedule());
    let last = batches.iter().rposition(|batch| graph.nodes[batch.block.output()].name() == first.name)?;
    let passes = |settings: Settings| {
        let mut judge = Judge::new(graph, trace.schedule(), settings, Some(observer));
        batches[..=last].iter().all(|batch| {
            observe(observer, batch)
                .is_ok_and(|seen| judge.block(batch.block, &batch.rows, &seen).is_none_or(|own| !own.failed))
        })
    };
    let declaring = |rounding: Rounding| {
        (Settings { allow: settings.allow.with(rounding), ..settings }, rounding.undeclared())
    };
    let computing_in = |precision: Precision| {
        let text = format!(
            "the engine computes in {precision} between the taps; if so, pass --activations {precision}"
        );
        let cause = Cause::new(format!("undeclared-{precision}"), text);
        (Settings { precision: precision.max(settings.precision), ..settings }, cause)
    };
    let candidates = [
        declaring(Rounding::F16Cache),
        declaring(Rounding::F16Activations),
        computing_in(Precision::F16),
        computing_in(Precision::Bf16),
        declaring(Rounding::Int8Activations),
    ];
    candidates.into_iter().find(|(wider, _)| *wider != settings && passes(*wider)).map(|(_, cause)| cause)
}
