//! Signs that a trace comes from another checkpoint than the one that it is held against.

use layerdiff_core::{Encoding, Op};
use layerdiff_model::{Graph, canonical_path, split_layer};
use layerdiff_report::CauseKind;
use layerdiff_trace::Trace;

use crate::{Cause, Fault};

pub(super) fn is_past_last_layer(tap: &str, graph: &Graph) -> bool {
    let is_missing = |layer| graph.blocks.iter().all(|block| block.layer != Some(layer));
    matches!(split_layer(&canonical_path(tap)), Some(("model.layers.", layer, _)) if is_missing(layer))
}

/// What a run's faults say about the weights that the engine had.
pub(super) enum Likeness {
    Unremarkable,
    Doubtful,
    Other,
}

/// A broken kernel spares some op that reads weights, or some step. Another checkpoint of the same shapes spares none.
pub(super) fn weights_evidence(
    graph: &Graph,
    trace: &Trace,
    faults: &[Fault],
    is_recorded: &dyn Fn(usize) -> bool,
) -> Likeness {
    // Other weights look like rounding noise in a matmul. A lookup tells the two apart.
    let is_lookup_unexplained = faults.iter().any(|fault| fault.op == "embed" && fault.causes.is_empty());
    let is_noise = |cause: &Cause| {
        cause.kind == CauseKind::OtherWeights
            || is_lookup_unexplained && matches!(cause.kind, CauseKind::Rounding(_))
    };
    let unexplained: Vec<String> = faults
        .iter()
        .filter(|fault| fault.causes.iter().all(is_noise))
        .filter(|fault| fault.steps >= trace.stored(&canonical_path(&fault.tap)).count())
        .map(|fault| canonical_path(&fault.tap))
        .collect();
    let is_unexplained = |id: usize| {
        let readers = graph.nodes.iter().filter(|node| node.inputs.first() == Some(&id));
        graph.nodes[id]
            .names
            .iter()
            .chain(readers.flat_map(|node| &node.fed))
            .any(|name| unexplained.contains(name))
    };
    // Whether there are recorded ops of a kind, and all of them are wrong for no known reason.
    let all_wrong = |is_kind: fn(&Op) -> bool| {
        let mut ids =
            (0..graph.nodes.len()).filter(|&id| is_kind(&graph.nodes[id].op) && is_recorded(id)).peekable();
        ids.peek().is_some() && ids.all(is_unexplained)
    };
    let lookup_is_wrong =
        all_wrong(|op| matches!(op, Op::Embed(table) if matches!(table.encoding(), Encoding::Dense(..))));
    let matrices_are_wrong = all_wrong(|op| matches!(op, Op::Embed(_) | Op::Matmul(_)));
    let layers_are_wrong = || {
        graph.blocks.iter().filter(|block| block.layer.is_some()).all(|block| is_unexplained(block.output()))
    };
    let has_projections = all_wrong(|op| matches!(op, Op::Matmul(_)));
    if matrices_are_wrong
        && has_projections
        && (lookup_is_wrong || all_wrong(|op| matches!(op, Op::RmsNorm(_))))
    {
        Likeness::Other
    } else if matrices_are_wrong || layers_are_wrong() {
        Likeness::Doubtful
    } else {
        Likeness::Unremarkable
    }
}
