//! Graph order, as far as the names of taps tell it.

/// Modules in the order in which they run. `?` stands for every name that is not listed.
const STAGES: &[&str] = &[
    "model",
    "transformer",
    "embed_tokens",
    "embed_tokens_per_layer",
    "per_layer_model_projection",
    "per_layer_projection_norm",
    "per_layer_inputs",
    "wte",
    "wpe",
    "layers",
    "input_layernorm",
    "ln_1",
    "self_attn",
    "attn",
    "attention",
    "linear_attn",
    "q_proj",
    "k_proj",
    "v_proj",
    "q_norm",
    "k_norm",
    "v_norm",
    "q_rope",
    "k_rope",
    "k_cache",
    "v_cache",
    "post_attention_layernorm",
    "ln_2",
    "pre_feedforward_layernorm",
    "mlp",
    "gate",
    "gate_proj",
    "act_fn",
    "up_proj",
    "?",
    "conv1d",
    "norm",
    "c_proj",
    "o_proj",
    "out_proj",
    "down_proj",
    "post_feedforward_layernorm",
    "lm_head",
    "logits",
];

/// A name split around its first number that stands alone, which counts the layers in any naming scheme.
pub fn split_layer(name: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for word in name.split(['.', '-', '_', ':', '/', ' ', '#']) {
        if let Ok(layer) = word.parse::<u16>() {
            return Some((&name[..start], layer.into(), &name[start + word.len()..]));
        }
        start += word.len() + 1;
    }
    None
}

/// The layer that a name belongs to, if it has one.
pub fn layer_of(name: &str) -> Option<usize> {
    split_layer(name).map(|(_, layer, _)| layer)
}

/// What stands before and after the layer's number in a name, which is the same for its like in every layer.
pub fn kind_of(name: &str) -> (&str, &str) {
    split_layer(name).map_or((name, ""), |(before, _, after)| (before, after))
}

/// Sorts canonical names: a module's input, then its children, then its output.
pub fn graph_order(name: &str) -> impl Ord + use<> {
    let (path, is_input) = name.strip_suffix(":in").map_or((name, false), |path| (path, true));
    let path = match split_layer(path) {
        Some(("model.layers.", ..)) | None => path.to_owned(),
        Some((before, layer, after)) if after.is_empty() && !before.ends_with('.') => {
            format!("model.layers.{layer}.{before}")
        }
        Some((_, layer, after)) => format!("model.layers.{layer}.{}", after.trim_start_matches('.')),
    };
    let stage = |part: &str| STAGES.iter().position(|&stage| stage == part);
    let rank = |part: &str| part.parse().ok().or(stage(part)).or(stage("?"));
    let parts = path.split('.').filter(|part| !part.is_empty());
    let mut key: Vec<_> = parts.map(|part| (1, rank(part), part.to_owned())).collect();
    key.push((if is_input { 0 } else { 2 }, None, String::new()));
    key
}

#[cfg(test)]
mod tests {
    use super::graph_order;

    #[test]
    fn names_sort_as_they_run() {
        let expected = [
            "model.embed_tokens",
            "model.layers.2:in",
            "model.layers.2.self_attn.q_proj",
            "model.layers.2.self_attn.k_proj",
            "model.layers.2.self_attn.o_proj:in",
            "model.layers.2.self_attn.o_proj",
            "model.layers.2.self_attn",
            "model.layers.2.mlp.gate_proj",
            "model.layers.2",
            "ssm_out-9",
            "transformer.h.10.mlp",
            "transformer.h.10",
            "model.norm",
            "logits",
        ];
        let mut names = expected;
        names.reverse();
        names.sort_by_cached_key(|name| graph_order(name));
        assert_eq!(names, expected);
    }
}
