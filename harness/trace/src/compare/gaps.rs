//! What a comparison leaves open although no tap jumps.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::graph_order;
use layerdiff_report::Gap;

use super::TokenPair;
use super::names::is_embedding;
use crate::Trace;
use crate::logits::{LOGITS, are_constant};
use crate::step_tensor::tensor_with_row;

/// What keeps two traces from passing although no tap diverges. `compared` has the canonical names of the taps that
/// were compared.
pub fn gaps(traces: [&Trace; 2], pairs: &[TokenPair], compared: &[String]) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for trace in traces {
        for (name, own) in trace.all_taps() {
            // A run may mask a logit.
            let is_mask = |value: &f32| name == LOGITS && *value == f32::NEG_INFINITY;
            gaps.extend(Gap::non_finite(own, trace.non_finite(name).filter(|value| !is_mask(value))));
        }
        gaps.extend(trace.unread());
    }
    if compared.iter().all(|name| is_embedding(name)) {
        gaps.push(Gap::new(
            "only the embedding was compared; give later taps the same names in both with --map",
        ));
    } else {
        gaps.extend(uncompared_ends(traces, pairs, compared));
    }
    let tokens =
        Vec::from_iter(traces[1].schedule().steps.iter().flat_map(|step| step.tokens.iter().copied()));
    if are_constant(&traces[1].tensors(LOGITS), &tokens) {
        gaps.push(Gap::new("the logits do not depend on the tokens; check that the model runs"));
    }
    gaps
}

/// The taps at the end of a step that both runs have, under names that do not match. A fault in them would be missed.
fn uncompared_ends(traces: [&Trace; 2], pairs: &[TokenPair], compared: &[String]) -> Vec<Gap> {
    let compared = BTreeSet::from_iter(compared.iter().map(String::as_str));
    let last_first = traces.map(|trace| {
        let taps = trace.all_taps().filter(|(name, _)| !trace.holds_no_activations(name));
        let mut taps =
            Vec::from_iter(taps.map(|(name, own)| (graph_order(name), name, own, trace.tensors(name))));
        taps.sort_by(|a, b| b.0.cmp(&a.0));
        taps
    });
    let mut gaps = BTreeMap::new();
    for pair in pairs.chunk_by(|a, b| a.step == b.step).filter_map(<[_]>::last) {
        let [first, second] = [0, 1].map(|side| {
            last_first[side]
                .iter()
                .filter(move |(.., tensors)| tensor_with_row(tensors, pair.rows[side]).is_some())
        });
        let is_shared = |name: &str| compared.contains(name) && first.clone().any(|tap| tap.1 == name);
        let end = second.clone().find(|tap| is_shared(tap.1));
        let is_later = |tap: &&(_, _, _, _)| Some(&tap.0) > end.map(|end| &end.0);
        let Some((_, _, next, _)) = first.clone().take_while(is_later).last() else { continue };
        let reason = format!(
            "in step {} both runs go on past {}, and A has {next} there; give them the same names with --map",
            pair.step,
            end.map_or("its start".to_owned(), |end| format!("{}, the last tap that was compared", end.1))
        );
        for (order, _, own, _) in second.take_while(is_later) {
            gaps.entry((order, own)).or_insert_with(|| Gap::at(own, &*reason));
        }
    }
    gaps.into_values().collect()
}
