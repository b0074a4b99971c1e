//! What a module's path says about its place in the model.

/// What comes before the layer's number, that number, and the path within the layer.
///
/// Unlike `split_layer`, this takes only a whole part of the path, so that a model's last `norm_2` is in no layer.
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
