//! What a comparison leaves open although no tap jumps.

use layerdiff_judge::Gap;
use layerdiff_trace::{Trace, graph_order, split_layer};

use super::logits::are_constant;
use crate::engine::LOGITS;
use crate::verify::leftovers::{holds_no_activations, non_finite, unread};

/// The gaps of two traces of which the taps `compared`, by canonical name and in graph order, were compared.
pub(super) fn find(traces: [&Trace; 2], compared: &[&str]) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for trace in traces {
        let rest = trace.all_taps().filter(|(name, _)| !compared.contains(name));
        gaps.extend(rest.filter_map(|(name, own)| non_finite(own, &trace.slabs(name))));
        gaps.extend(unread(trace));
    }
    if compared.iter().all(|name| is_embedding(name)) {
        gaps.push(Gap::new(
            "only the embedding was compared; give later taps the same names in both with --map",
        ));
    } else if let Some(&last) = compared.last() {
        let end = graph_order(last);
        let later = traces.map(|trace| {
            Vec::from_iter(
                trace
                    .all_taps()
                    .filter(|(name, _)| graph_order(name) > end && !holds_no_activations(trace, name))
                    .map(|(_, own)| own),
            )
        });
        if let [[first, ..], second @ [_, ..]] = later.each_ref().map(Vec::as_slice) {
            let reason = format!(
                "both runs go on past {last}, the last tap that was compared, and A has {first} there; give them the \
                 same names with --map"
            );
            gaps.extend(second.iter().map(|own| Gap::at(own, &*reason)));
        }
    }
    let tokens =
        Vec::from_iter(traces[1].schedule().steps.iter().flat_map(|step| step.tokens.iter().copied()));
    if are_constant(&traces[1].slabs(LOGITS), &tokens) {
        gaps.push(Gap::new("the logits do not depend on the tokens; check that the model runs"));
    }
    gaps
}

/// Whether a tap holds what the first layer is given, which no arithmetic has touched.
fn is_embedding(name: &str) -> bool {
    match split_layer(name) {
        Some((_, layer, module)) => {
            layer == 0 && [":in", ".input_layernorm:in", ".ln_1:in"].contains(&module)
        }
        None => ["embed", "wte", "wpe"].iter().any(|part| name.contains(part)),
    }
}
