//! What the names of taps tell about a model, for a comparison that has no graph.

use std::collections::BTreeSet;

use layerdiff_model::{layer_of, split_layer};

/// Whether a tap holds what the first layer is given, which no arithmetic has touched.
pub fn is_embedding(name: &str) -> bool {
    match split_layer(name) {
        Some((_, layer, module)) => {
            layer == 0 && [":in", ".input_layernorm:in", ".ln_1:in"].contains(&module)
        }
        None => ["embed", "wte", "wpe"].iter().any(|part| name.contains(part)),
    }
}

/// Whether a tap is a layer's output, as `model.layers.3` and `transformer.h.3` are.
pub(super) fn is_layer_output(name: &str) -> bool {
    split_layer(name).is_some_and(|(before, _, after)| before.ends_with('.') && after.is_empty())
}

/// The layer whose output a tap may be. Unlike [`is_layer_output`], this also takes a name such as `hidden_3`, which
/// may as well be a tensor inside the layer.
pub(super) fn layer_of_possible_output(name: &str) -> Option<usize> {
    split_layer(name).filter(|(.., after)| after.is_empty()).map(|(_, layer, _)| layer)
}

/// Whether a tap has one part for each chosen expert, in the order of the ids.
pub(super) fn is_by_expert(name: &str) -> bool {
    name.contains("switch_mlp") || name.contains(".topk_")
}

/// Whether a model with these taps may have experts. It is known to have none only if each of its recorded layers
/// shows a dense MLP.
pub fn may_have_experts(names: &[&str]) -> bool {
    const OF_EXPERTS: [&str; 5] = ["expert", "moe", "switch_mlp", "router", ".topk_"];
    let dense = names.iter().filter(|name| name.contains("mlp.down_proj"));
    let dense = BTreeSet::from_iter(dense.map(|name| layer_of(name)));
    let may_be_sparse = |name: &&str| {
        OF_EXPERTS.iter().any(|part| name.contains(part))
            || layer_of(name).is_some_and(|layer| !dense.contains(&Some(layer)))
    };
    dense.is_empty() || names.iter().any(may_be_sparse)
}
