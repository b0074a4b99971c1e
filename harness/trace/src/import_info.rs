//! What an imported dump lacks, and what was done to it on the way in.

use std::collections::{BTreeMap, BTreeSet};

/// What a trace lacks because it was read from another tool's dump, and what the importer did to it.
///
/// A file in our own format usually lacks nothing.
#[derive(Clone, Debug, Default)]
pub struct ImportInfo {
    /// How many of the first tokens have known ids.
    pub known_tokens: usize,
    /// False if nothing tells how wide the steps were, as with bare logits. Each then counts as one token.
    pub has_positions: bool,
    /// Tensors that could not be read as activations with a row a token, by the reason.
    pub left_out: BTreeMap<&'static str, BTreeSet<String>>,
    /// Those of them that hold NaN or infinity, each with such a value.
    pub non_finite: BTreeMap<String, f32>,
    /// Anything else that a user should know about the import.
    pub notes: Vec<String>,
    /// The nodes of a known engine's graph that stand under its own names, and may be steps within an op.
    pub inner_nodes: BTreeSet<String>,
    /// Those of them that have no row for each token, such as attention's scores, and so are no taps.
    pub rowless_nodes: BTreeSet<String>,
    /// Those of them that only move or cast the values of another node.
    pub moving_nodes: BTreeSet<String>,
    /// The layer of each inner node whose name tells it.
    pub inner_layers: BTreeMap<String, usize>,
    /// What the engine did that layerdiff cannot replay, such as masking padding, if its recorder saw any.
    pub unmodelled: Option<String>,
    /// Queries and keys that were moved from llama.cpp's order to transformers', with the width of a head.
    pub reordered: BTreeMap<String, usize>,
}

// Two of the reasons for leaving a tensor out.
pub(crate) const NO_TOKEN_AXIS: &str = "no one axis of the shape counts the step's tokens";
pub(crate) const CUT_SHORT: &str = "the file of values ends too soon";

impl ImportInfo {
    pub(crate) fn add_inner(&mut self, name: &str, layer: Option<usize>) {
        self.inner_nodes.insert(name.to_owned());
        self.inner_layers.extend(layer.map(|layer| (name.to_owned(), layer)));
    }

    /// What holds for the dump under any names for its tensors.
    pub(crate) fn of_whole_dump(&self) -> Self {
        let Self { known_tokens, has_positions, notes, unmodelled, mut left_out, .. } = self.clone();
        left_out.retain(|&reason, _| reason == CUT_SHORT);
        Self { known_tokens, has_positions, notes, unmodelled, left_out, ..Self::default() }
    }

    pub(crate) fn leave_out(&mut self, reason: &'static str, name: &str) {
        self.left_out.entry(reason).or_default().insert(name.to_owned());
    }

    /// Leaves out a tensor whose values are known. `non_finite` is one of them that is not finite.
    pub(crate) fn set_aside(&mut self, reason: &'static str, name: &str, non_finite: Option<f32>) {
        self.leave_out(reason, name);
        self.non_finite.extend(non_finite.map(|value| (name.to_owned(), value)));
    }

    /// The notes, and a sentence for each reason for which tensors were left out.
    pub fn remarks(&self) -> Vec<String> {
        let left_out = self.left_out.iter().filter_map(|(reason, names)| {
            let more = if names.len() > 1 { format!(" and {} more", names.len() - 1) } else { String::new() };
            Some(format!("left out {}{more}: {reason}", names.first()?))
        });
        self.notes.iter().cloned().chain(left_out).collect()
    }
}
