//! What a user adds to a dump that does not say everything.

use std::fmt;
use std::str::FromStr;

use layerdiff_model::canonical_path;

/// What token ids are called.
pub(super) const ID_NAMES: [&str; 3] = ["tokens", "input_ids", "token_ids"];
const LAYER: &str = "{N}";

/// What a dump may lack. Whatever a trace says itself stands.
#[derive(Clone, Debug, Default)]
pub struct Import {
    /// The token ids of all steps.
    pub tokens: Option<Vec<u32>>,
    /// Tokens in each step.
    pub steps: Option<Vec<usize>>,
    /// Other names for the dump's tensors. The first that matches counts.
    pub map: Vec<NameMap>,
    /// Values in a head, for KV caches that are stored without a shape.
    pub head_dim: Option<usize>,
}

impl Import {
    /// Our name for a tensor, if the user gave one.
    pub(crate) fn mapped(&self, theirs: &str) -> Option<String> {
        self.map.iter().find_map(|map| map.apply(theirs))
    }
}

/// A renaming such as `blk{N}_out=model.layers.{N}`, where `{N}` stands for a layer's number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameMap {
    theirs: String,
    ours: String,
}

impl NameMap {
    fn apply(&self, name: &str) -> Option<String> {
        Some(self.ours.replace(LAYER, &layer_in(&self.theirs, name)?.to_string()))
    }

    /// Whether it leads to one of these canonical names, or to the token ids, which are no tap.
    pub(super) fn gives_any(&self, taps: &[&str]) -> bool {
        let ours = canonical_path(&self.ours);
        ID_NAMES.iter().chain(taps).any(|name| layer_in(&ours, name).is_some())
    }
}

/// What `{N}` stands for if `name` fits `pattern`, or 0 if the pattern has no layer.
fn layer_in(pattern: &str, name: &str) -> Option<usize> {
    let Some((before, after)) = pattern.split_once(LAYER) else { return (name == pattern).then_some(0) };
    let digits = name.strip_prefix(before)?.strip_suffix(after)?;
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

impl fmt::Display for NameMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.theirs, self.ours)
    }
}

impl FromStr for NameMap {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (theirs, ours) = text.split_once('=').unwrap_or_default();
        let (theirs, ours) = (theirs.trim().to_owned(), ours.trim().to_owned());
        let layers = [&theirs, &ours].map(|side| side.matches(LAYER).count());
        let has_other_braces = text.replace(LAYER, "").contains(['{', '}']);
        if theirs.is_empty() || ours.is_empty() || has_other_braces || !matches!(layers, [0, 0] | [1, 1]) {
            return Err("write THEIR=OURS, with {N} for the layer on both sides or on neither");
        }
        Ok(Self { theirs, ours })
    }
}

#[cfg(test)]
mod tests {
    use super::NameMap;

    #[test]
    fn the_placeholder_takes_only_a_number() {
        let map: NameMap = "blk{N}_out=model.layers.{N}".parse().unwrap();
        assert_eq!(map.apply("blk07_out").as_deref(), Some("model.layers.7"));
        assert_eq!(map.apply("blk7_attn_out"), None);
        for wrong in ["blk", "=a", "a{N}=b", "a{L}=b{L}"] {
            assert!(wrong.parse::<NameMap>().is_err(), "{wrong}");
        }
    }
}
