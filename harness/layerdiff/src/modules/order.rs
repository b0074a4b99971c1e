//! What a module's path says about its place in the model.

/// Words in the names of a layer's parts, in the order in which those parts usually run.
const PARTS: [&[&str]; 7] = [
    &["input_layernorm", "ln_1", "norm1", "attn_norm", "attention_norm"],
    &["attn", "attention", "mixer"],
    &["post_attention", "ln_2", "norm2", "ffn_norm"],
    &["pre_feedforward"],
    &["mlp", "feed_forward", "moe", "router", "experts"],
    &["post_feedforward"],
    &[""],
];
/// How the names of a part's modules begin, in the same order.
const MODULES: [&[&str]; 6] = [
    &["q", "c_attn", "in_proj", "gate", "c_fc", "dense_h"],
    &["k", "up"],
    &["v"],
    &["act"],
    &["norm"],
    &[""],
];

/// What comes before the layer's number, that number, and the path within the layer.
fn split(path: &str) -> Option<(&str, usize, &str)> {
    path.match_indices('.').find_map(|(dot, _)| {
        let rest = &path[dot + 1..];
        let (number, within) = rest.split_at(rest.find(['.', ':']).unwrap_or(rest.len()));
        Some((&path[..dot], number.parse().ok()?, within))
    })
}

/// The name that a module shares with its siblings, such as `model.layers.*.mlp.up_proj`.
pub(super) fn sibling_name(path: &str) -> String {
    split(path).map_or_else(|| path.to_owned(), |(stack, _, within)| format!("{stack}.*{within}"))
}

pub(super) fn is_in_layer(path: &str) -> bool {
    split(path).is_some()
}

/// Whether a module lies within a part of a layer or of the model, as `self_attn.q_norm` does.
pub(super) fn is_nested(path: &str) -> bool {
    split(path).map_or(path, |(_, _, within)| within).matches('.').count() > 1 && !path.contains(".final_")
}

pub(super) fn is_embedding(path: &str) -> bool {
    let own = path.rsplit('.').next().unwrap_or(path);
    own != "embed_out" && (own.contains("emb") || ["wte", "wpe"].contains(&own))
}

/// Sorts the embeddings first, then each layer by its number, then the final norm and the head.
pub(super) fn key(path: &str) -> impl Ord + use<> {
    let (module, is_output) = path.strip_suffix(":in").map_or((path, true), |module| (module, false));
    let place = match split(module) {
        Some((_, layer, "")) => (1, layer, if is_output { PARTS.len() + 1 } else { 0 }, 0),
        Some((_, layer, within)) => {
            let (part, own) = within[1..].split_once('.').unwrap_or((&within[1..], ""));
            // The longest word decides, so that `post_attention_layernorm` is not taken for attention.
            let longest = |words: &[&str]| {
                words.iter().filter(|&word| part.contains(word)).map(|word| word.len()).max()
            };
            let part = (0..PARTS.len()).max_by_key(|&index| longest(PARTS[index]));
            let is_parts_input = own.is_empty() && !is_output;
            let own = MODULES.iter().position(|starts| starts.iter().any(|start| own.starts_with(start)));
            (1, layer, 1 + part.unwrap_or_default(), own.filter(|_| !is_parts_input).unwrap_or_default())
        }
        None if is_embedding(module) => (0, 0, 0, 0),
        None if module.contains("norm") || module.contains("ln_") => (2, 0, 0, 0),
        None => (3, 0, 0, 0),
    };
    // Within attention, a projection comes before the norm of its result.
    (place, module.contains("norm"), module.to_owned(), is_output)
}

#[cfg(test)]
mod tests {
    #[test]
    fn paths_sort_as_a_model_runs() {
        let expected = [
            "model.embed_tokens",
            "model.layers.2:in",
            "model.layers.2.input_layernorm",
            "model.layers.2.self_attn:in",
            "model.layers.2.self_attn.q_proj",
            "model.layers.2.self_attn.q_norm",
            "model.layers.2.self_attn.k_proj",
            "model.layers.2.self_attn.o_proj:in",
            "model.layers.2.self_attn.o_proj",
            "model.layers.2.post_attention_layernorm",
            "model.layers.2.mlp.up_proj",
            "model.layers.2.mlp.down_proj",
            "model.layers.2",
            "model.layers.10.input_layernorm",
            "model.norm",
            "lm_head",
        ];
        let mut paths = expected;
        paths.reverse();
        paths.sort_by_key(|path| super::key(path));
        assert_eq!(paths, expected);
    }
}
