//! Rows that have the same tokens in their histories, and so the same keys but for rounding.
//!
//! A prefix cache finds pages by their tokens. Where two requests have computed the same page, a later step may read
//! either, and no parent says which.

use std::collections::HashMap;

use layerdiff_core::{Precision, Schedule};
use layerdiff_judge::Observer;
use layerdiff_model::Graph;
use layerdiff_report::{CauseKind, Fault};
use layerdiff_trace::TraceError;

/// How much more than its keys and values the result of attention may change, as a softmax magnifies scores.
const GAIN: f64 = 16.0;

/// Gives a doubt to each fault in attention that is no larger than the difference between such rows explains.
pub(super) fn doubt_shared_pages(
    graph: &Graph,
    observer: &Observer,
    schedule: &Schedule,
    faults: &mut [Fault],
) -> Result<(), TraceError> {
    if faults.is_empty() || !schedule.has_several_sequences() {
        return Ok(());
    }
    let twins = twins(schedule);
    for fault in faults.iter_mut().filter(|fault| fault.doubt.is_none() && !twins.is_empty()) {
        let name = fault.canonical_tap();
        let node =
            graph.nodes.iter().find(|node| node.names.contains(&name) && node.op.as_attention().is_some());
        let has_cause = fault.causes.iter().any(|cause| matches!(cause.kind, CauseKind::Mistake(_)));
        let Some(node) = node.filter(|_| !has_cause) else { continue };
        let mut apart = 0.0_f64;
        for &input in &node.inputs[1..3] {
            let observation = observer.observe(input, &(0..schedule.rows()))?;
            for (values, &(first, later)) in
                observation.output().iter().flat_map(|it| twins.iter().map(|pair| (&it.values, pair)))
            {
                let difference = (&values.row(first) - &values.row(later)).pow2().sum();
                apart = apart.max(f64::from(difference / values.row(first).pow2().sum()).sqrt());
            }
        }
        if fault.error.is_some_and(|error| error <= (GAIN * apart).min(max_error(fault.precision))) {
            let doubt = "two sequences have other keys for the same first tokens, and a prefix cache may give either one's to \
                         both; use prompts that start differently, or send the second once the first is cached";
            (fault.doubt, fault.reproducer) = (Some(doubt.to_owned()), None);
        }
    }
    Ok(())
}

/// A leak also makes such rows differ, so an error past this is never put down to their rounding.
fn max_error(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 1e-3,
        Precision::F16 => 0.05,
        Precision::Bf16 => 0.25,
    }
}

/// Each row that repeats an earlier one's token and history, after that earlier row.
fn twins(schedule: &Schedule) -> Vec<(usize, usize)> {
    let (mut first_with, mut firsts) = (HashMap::new(), Vec::new());
    let tokens = schedule.steps.iter().flat_map(|step| &step.tokens);
    for (row, ((token, place), parent)) in tokens.zip(schedule.places()).zip(schedule.parents()).enumerate() {
        let key = (parent.map(|parent| firsts[parent]), token, place.position, place.options.rope_offset);
        firsts.push(if place.options.is_given { row } else { *first_with.entry(key).or_insert(row) });
    }
    firsts.into_iter().zip(0..).filter(|(first, row)| first != row).collect()
}
