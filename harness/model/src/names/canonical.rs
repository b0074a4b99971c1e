//! One spelling for the module paths that checkpoints and traces prefix in different ways.

/// Longest first, as some begin with others.
const PREFIXES: [(&str, &str); 8] = [
    ("thinker.model.language_model", "model"),
    ("thinker.language_model.model", "model"),
    ("thinker.language_model.lm_head", "lm_head"),
    ("model.language_model", "model"),
    ("language_model.model", "model"),
    ("language_model.lm_head", "lm_head"),
    ("thinker.lm_head", "lm_head"),
    ("thinker.model", "model"),
];

/// `path` as a text-only transformers model spells it: `language_model.model.norm` is `model.norm`.
pub fn canonical_path(path: &str) -> String {
    // `torch.compile` wraps a model, or any module in it, in one of this name.
    let path = &*path.replace("_orig_mod.", "");
    let at_boundary = |rest: &&str| rest.is_empty() || rest.starts_with(['.', ':']);
    for (prefix, plain) in PREFIXES {
        if let Some(rest) = path.strip_prefix(prefix).filter(at_boundary) {
            return format!("{plain}{rest}");
        }
    }
    // A model saved or traced without its head has no prefix at all.
    let is_bare = |module: &&str| path.strip_prefix(module).filter(at_boundary).is_some();
    if ["embed_tokens", "layers", "norm"].iter().any(is_bare) {
        format!("model.{path}")
    } else {
        path.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::canonical_path;

    #[test]
    fn prefixes_fold_into_one() {
        for prefix in ["", "model.", "model.language_model.", "language_model.model.", "thinker.model."] {
            assert_eq!(canonical_path(&format!("{prefix}layers.3.mlp:in")), "model.layers.3.mlp:in");
        }
        assert_eq!(canonical_path("thinker.model.language_model.norm"), "model.norm");
        assert_eq!(canonical_path("thinker.lm_head.weight"), "lm_head.weight");
        assert_eq!(canonical_path("thinker.language_model.model.norm"), "model.norm");
        assert_eq!(canonical_path("thinker.language_model.lm_head.scales"), "lm_head.scales");
        assert_eq!(canonical_path("_orig_mod.model.layers.3._orig_mod.mlp"), "model.layers.3.mlp");
        assert_eq!(canonical_path("normalizer"), "normalizer");
    }
}
