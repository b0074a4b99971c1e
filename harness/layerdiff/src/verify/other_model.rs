//! Signs that a trace comes from another checkpoint than the one that it is held against.

use std::collections::BTreeSet;

use layerdiff_core::{Encoding, Op};
use layerdiff_judge::Observer;
use layerdiff_model::{Graph, canonical_path, split_layer};
use layerdiff_report::CauseKind;
use layerdiff_trace::Trace;

use crate::{Cause, Fault};

/// Fails if one of the `unknown` taps, each under its canonical name and its own, is in a layer that the model lacks.
pub(super) fn check_layers(graph: &Graph, unknown: &[(&str, &str)]) -> Result<(), String> {
    let is_missing = |layer| graph.blocks.iter().all(|block| block.layer != Some(layer));
    let outputs =
        graph.blocks.iter().filter(|block| block.layer.is_some()).map(|block| &graph.nodes[block.output()]);
    let stacks = BTreeSet::from_iter(outputs.filter_map(|node| Some(split_layer(node.name())?.0)));
    let is_past_end =
        |name| split_layer(name).is_some_and(|(stack, layer, _)| stacks.contains(stack) && is_missing(layer));
    let found = unknown.iter().find(|(name, _)| is_past_end(name));
    found.map_or(Ok(()), |(_, tap)| Err(format!("it has {tap:?}, and the model has fewer layers")))
}

/// Fails if the `faults` show that the engine had other weights, and gives a warning if they only suggest it.
///
/// A broken kernel spares some op that reads weights, or some step. Another checkpoint of the same shapes spares none.
pub(super) fn check_weights(
    graph: &Graph,
    trace: &Trace,
    observer: &Observer,
    faults: &[Fault],
) -> Result<Option<String>, String> {
    const WARNING: &str = "every recorded tensor that a weight matrix gives is wrong in every step; check that the \
                           engine ran this very checkpoint, with this quantization";
    let tables = Vec::from_iter(graph.nodes.iter().filter(|node| matches!(node.op, Op::Embed(_))));
    let is_lookup = |fault: &Fault| tables.iter().any(|node| node.op.name() == fault.op);
    // Other weights look like rounding noise in a matmul. A lookup tells the two apart.
    let is_lookup_unexplained = faults.iter().any(|fault| is_lookup(fault) && !fault.is_explained());
    let is_noise = |cause: &Cause| {
        cause.kind == CauseKind::OtherWeights
            || is_lookup_unexplained && matches!(cause.kind, CauseKind::Rounding(_))
    };
    let unexplained: Vec<String> = faults
        .iter()
        .filter(|fault| fault.causes.iter().all(is_noise) && !fault.rules_out_rounding())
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
        let mut ids = (0..graph.nodes.len())
            .filter(|&id| is_kind(&graph.nodes[id].op) && observer.is_judged(id))
            .peekable();
        ids.peek().is_some() && ids.all(is_unexplained)
    };
    let lookup_is_wrong =
        all_wrong(|op| matches!(op, Op::Embed(table) if matches!(table.format(), Encoding::Dense(..))));
    let matrices_are_wrong = all_wrong(|op| matches!(op, Op::Embed(_) | Op::Matmul(_)));
    let layers_are_wrong = || {
        let mut layers = graph.blocks.iter().filter(|block| block.layer.is_some());
        graph.layers() > 0 && layers.all(|block| is_unexplained(block.output()))
    };
    let has_projections = all_wrong(|op| matches!(op, Op::Matmul(_)));
    if matrices_are_wrong
        && has_projections
        && (lookup_is_wrong || all_wrong(|op| matches!(op, Op::RmsNorm(_) | Op::LayerNorm(_))))
    {
        return Err("every op that reads a weight gives other values".to_owned());
    }
    Ok((matrices_are_wrong || layers_are_wrong()).then(|| WARNING.to_owned()))
}
