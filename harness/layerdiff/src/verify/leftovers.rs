//! Accounts for every tensor of a trace that the judge did not take, so that none passes unseen.

use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_core::Precision;
use layerdiff_model::{Graph, NodeId, graph_order, layer_of};
use layerdiff_report::{Evidence, Gap};
use layerdiff_trace::{StepTensor, Trace};

use super::inner_nodes::Reach;

/// Why the judge did not take the tap `name`, when it was asked for these `nodes`. A tap of another layer needs no reason.
fn reason(graph: &Graph, nodes: &Range<NodeId>, name: &str) -> Option<&'static str> {
    let is_asked_for =
        |layer| graph.blocks.iter().any(|it| it.layer == Some(layer) && nodes.contains(&it.output()));
    if nodes.len() < graph.nodes.len() && layer_of(name).is_some_and(|layer| !is_asked_for(layer)) {
        None
    } else if graph.nodes.iter().any(|node| node.names.iter().any(|own| own == name)) {
        // The only tensors that the model has and the judge cannot take are those inside a mixture of experts.
        Some("its columns follow the order of the chosen experts; record each router's topk_ids")
    } else {
        Some("this model has no tensor of that name; give it the model's name with --map")
    }
}

/// A gap for each of these `nodes` that the graph cannot compute.
fn gaps_in_graph(graph: &Graph, nodes: &Range<NodeId>, trace: &Trace) -> Vec<Gap> {
    let gap = |(&id, reason): (&NodeId, &String)| {
        let node = &graph.nodes[id];
        let readers = graph.readers(id).iter().map(|&reader| &graph.nodes[reader]);
        let copies = readers.filter(|reader| reader.inputs[0] == id).flat_map(|reader| &reader.fed);
        let non_finite = node.names.iter().chain(copies).flat_map(|name| trace.non_finite(name));
        let reason =
            format!("the graph cannot compute it ({reason}); compare it with a trusted run through `diff`");
        Gap::non_finite(node.name(), non_finite).unwrap_or_else(|| Gap::at(node.name(), reason))
    };
    graph.gaps.range(nodes.clone()).map(gap).collect()
}

/// Makes a gap of each recorded activation that is not among the `judged` and is no copy of one that is.
///
/// The judge was asked for these `nodes` of the graph.
pub(super) fn account_for(
    graph: &Graph,
    nodes: &Range<NodeId>,
    trace: &Trace,
    judged: &[&str],
    evidence: &mut Evidence,
) {
    // These come first, as they explain the gaps that follow from them.
    evidence.gaps.splice(0..0, gaps_in_graph(graph, nodes, trace));
    let mut rest = BTreeMap::from_iter(trace.all_taps());
    judged.iter().for_each(|name| _ = rest.remove(name));
    let mut rest = Vec::from_iter(rest);
    rest.sort_by_cached_key(|(name, _)| graph_order(name));
    let mut originals = BTreeMap::<(usize, usize), Vec<StepTensor>>::new();
    for tensor in judged.iter().filter(|_| !rest.is_empty()).flat_map(|name| trace.tensors(name)) {
        originals.entry((tensor.step, tensor.width)).or_default().push(tensor);
    }
    let is_copy = |tensor: &StepTensor| {
        originals
            .get(&(tensor.step, tensor.width))
            .is_some_and(|all| all.iter().any(|other| has_rows_of(tensor, other)))
    };
    let reach = Reach::new(graph, nodes, trace, judged);
    for (name, own) in rest {
        let (Some(reason), tensors) = (reason(graph, nodes, name), trace.tensors(name)) else { continue };
        if trace.import_info().inner_nodes.contains(name) {
            match reach.gap(name, own) {
                Some(gap) if !gap.can_be_ignored || tensors.is_empty() || !tensors.iter().all(is_copy) => {
                    evidence.gaps.push(gap)
                }
                _ => evidence.out_of_scope.push(own.to_owned()),
            }
        } else if let Some(gap) = Gap::non_finite(own, trace.non_finite(name)) {
            evidence.gaps.push(gap);
        } else if trace.holds_no_activations(name) {
            evidence.out_of_scope.push(own.to_owned());
        } else if tensors.iter().any(|tensor| tensor.values.is_printed()) {
            evidence
                .gaps
                .push(Gap::at(own, "text has too few values to replay an op from; compare it with `diff`"));
        } else if tensors.len() < trace.stored(name).count() || !tensors.iter().all(is_copy) {
            evidence.gaps.push(Gap::at(own, reason));
        }
    }
    evidence.gaps.extend(reach.gaps_without_rows());
    evidence.gaps.extend(trace.unread());
    evidence.warnings.extend(trace.import_info().notes.iter().cloned());
}

/// Whether `copy` has rows of `original`, as they are or in another type.
fn has_rows_of(copy: &StepTensor, original: &StepTensor) -> bool {
    let is_same = |a: f32, b: f32| Precision::ALL.iter().any(|to| to.round(a) == b || to.round(b) == a);
    let first = |tensor: &StepTensor| tensor.values.get((copy.rows.start - tensor.rows.start) * tensor.width);
    original.rows.start <= copy.rows.start
        && !original.values.is_printed()
        && first(original).zip(first(copy)).is_some_and(|(a, b)| is_same(a, b))
        && copy.rows.clone().all(|row| {
            original.row(row).values.into_iter().zip(copy.row(row).values).all(|(a, b)| is_same(a, b))
        })
}
