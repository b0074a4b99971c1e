//! Second readings of a trace that fails, for what healthy engines do and a trace does not say.

use layerdiff_core::{Precision, Rounding};
use layerdiff_judge::{Judge, Observer, Settings};
use layerdiff_model::{Graph, canonical_path, kind_of, layer_of, split_layer};
use layerdiff_report::{Cause, Evidence, Fault};
use layerdiff_trace::{Trace, TraceError};

use super::observe;
use crate::executor::Batch;

/// Looks for an undeclared rounding that explains the first fault. It prefers the mildest that clears every fault, and
/// else takes the mildest that clears the first. Gives the settings to judge the trace again with, and the cause.
pub(super) fn hidden_rounding(
    graph: &Graph,
    trace: &Trace,
    observer: &Observer,
    settings: Settings,
    evidence: &Evidence,
) -> Result<Option<(Settings, Cause)>, TraceError> {
    let Some(first) = evidence.faults.first().filter(|first| !first.rules_out_rounding()) else {
        return Ok(None);
    };
    let batches = Batch::all(graph, trace.schedule());
    let faults_under = |wider: Settings, stops_at_first: bool| -> Result<Vec<Fault>, TraceError> {
        let mut judge = Judge::of_trace(observer, wider);
        for batch in &batches {
            let was_judged = judge.block(batch.block, &batch.rows, &observe(observer, batch)?).is_some();
            // The embedding and the head are both in no layer, and the run never stops at the embedding.
            let has_first_fault = batch.block.layer == first.layer && batch.block.nodes.start > 0;
            if stops_at_first && was_judged && has_first_fault {
                break;
            }
        }
        Ok(judge.finish().faults)
    };
    let mut mildest = None;
    for (wider, cause) in candidates(trace, observer, settings, evidence, first)? {
        if mildest.is_none() && faults_under(wider, true)?.iter().any(|fault| fault.tap == first.tap) {
            continue;
        }
        // A rounding that is too mild may explain one tensor, and leave later ones just past their limits.
        if faults_under(wider, false)?.is_empty() {
            return Ok(Some((wider, cause)));
        }
        mildest.get_or_insert((wider, cause));
    }
    // How coarsely the engine rounds between its taps is still open, so a fault must show in the coarsest type.
    let precision = if first.missing_taps.is_empty() { Precision::F32 } else { Precision::Bf16 };
    Ok(mildest.map(|(wider, cause)| (Settings { precision: wider.precision.max(precision), ..wider }, cause)))
}

/// The roundings that could give the `first` fault without showing in the trace, from the mildest on. Each comes as the
/// settings that allow it, and as a cause.
fn candidates(
    trace: &Trace,
    observer: &Observer,
    settings: Settings,
    evidence: &Evidence,
    first: &Fault,
) -> Result<Vec<(Settings, Cause)>, TraceError> {
    let declaring = |rounding: Rounding| {
        (Settings { allow: settings.allow.with(rounding), ..settings }, Cause::undeclared(rounding))
    };
    let computing_in = |precision: Precision| {
        let text = format!(
            "the engine computes in {precision} between the taps; if so, pass --activations {precision}"
        );
        let cause = Cause::new(format!("undeclared-{precision}"), text);
        (Settings { precision: precision.max(settings.precision), ..settings }, cause)
    };
    let (own, is_rare) = (canonical_path(&first.tap), is_rare(observer, evidence, first));
    let is_layer_output = split_layer(&own).is_some_and(|(_, _, rest)| !rest.contains(['.', ':']));
    let mut candidates = Vec::new();
    if let Some(rounding) = Rounding::of_inputs(first.precision)
        && !(is_rare && is_layer_output)
        && observer.has_exact_operands()?.is_none()
    {
        let text = format!(
            "the trace keeps fewer bits than the engine computed with; if so, pass --allow {rounding}"
        );
        candidates.push((declaring(rounding).0, Cause { text, ..Cause::undeclared(rounding) }));
    }
    let is_unexplained_span = !first.missing_taps.is_empty() && !first.is_explained();
    if is_unexplained_span && !is_rare {
        candidates.extend([
            declaring(Rounding::F16Cache),
            declaring(Rounding::F16Activations),
            computing_in(Precision::F16),
            computing_in(Precision::Bf16),
            declaring(Rounding::Int8Activations),
        ]);
    }
    if is_unexplained_span {
        // An engine that rounds the inputs of its ops, as under autocast, may round their results too.
        let is_declared =
            |&precision: &Precision| Rounding::of_inputs(precision).is_some_and(|it| settings.allow.has(it));
        candidates.extend(Precision::ALL.into_iter().filter(is_declared).map(computing_in));
    }
    if !is_rare {
        // An engine that mixes types may keep a table, such as RoPE's, in the coarser one.
        let computed = trace.taps().filter(|(name, _)| split_layer(name).is_some() && !name.ends_with(":in"));
        let stored =
            computed.flat_map(|(name, _)| trace.stored(name)).filter_map(|(_, tensor)| tensor.precision());
        candidates.extend(stored.max().filter(|&coarsest| coarsest > first.precision).map(computing_in));
    }
    candidates.retain(|(wider, _)| *wider != settings);
    Ok(candidates)
}

/// Whether most taps of the kind of this `fault` pass. A rounding shows wherever the engine does it, so that rules one out.
pub(super) fn is_rare(observer: &Observer, evidence: &Evidence, fault: &Fault) -> bool {
    let is_wrong = |tap: &str| evidence.faults.iter().any(|fault| canonical_path(&fault.tap) == tap);
    let own = canonical_path(&fault.tap);
    let like = observer.judged_taps().filter(|tap| layer_of(tap).is_some() && kind_of(tap) == kind_of(&own));
    let (wrong, mut right): (Vec<_>, Vec<_>) = like.partition(|tap| is_wrong(tap));
    right.retain(|tap| {
        evidence.gaps.iter().flat_map(|gap| &gap.taps).all(|open| canonical_path(open) != *tap)
    });
    right.len() > wrong.len()
}
