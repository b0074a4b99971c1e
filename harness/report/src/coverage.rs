//! What a run's evidence covers, which is all that its pass says.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::Precision;
use layerdiff_model::layer_of;
use serde::Serialize;

use crate::wording::{count, grouped, list, numbered};

/// Up to this many kinds of op are named in a pass's first line. More are counted.
const MAX_NAMED: usize = 2;

/// The layers, steps and kinds of op that were judged, and on what they ran.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Coverage {
    /// The layers of which a tensor was judged.
    pub layers: BTreeSet<usize>,
    /// How many the model has, if that is known.
    pub all_layers: Option<usize>,
    /// The steps in which a computed tensor was judged.
    pub steps: BTreeSet<usize>,
    /// How many the run has, if it is one run.
    pub all_steps: Option<usize>,
    /// The kinds of op, with the format of their weights where that is known, as in `matmul::q4_k`.
    pub ops: BTreeSet<String>,
    /// The types that the steps were held to.
    pub precisions: BTreeSet<Precision>,
    /// Whether a real GPU ran, if that is known.
    pub gpu: Option<bool>,
}

impl Coverage {
    /// Adds the layer and the kind of op that a tap's name tells of.
    pub fn add_tap(&mut self, tap: &str) {
        self.layers.extend(layer_of(tap));
        self.ops.extend(op_by_name(tap).map(str::to_owned));
    }

    /// Takes out these kinds of op, in all formats.
    pub fn remove_ops(&mut self, kinds: &[&str]) {
        self.ops.retain(|op| kinds.iter().all(|kind| op.split("::").next() != Some(kind)));
    }

    /// Such as `in f32 and bf16`.
    pub fn types(&self) -> String {
        format!("in {}", Vec::from_iter(self.precisions.iter().map(|each| each.name())).join(" and "))
    }

    /// Each kind of op, with its weight formats.
    fn kinds(&self) -> BTreeMap<&str, Vec<&str>> {
        let mut kinds = BTreeMap::<&str, Vec<&str>>::new();
        for mut parts in self.ops.iter().map(|op| op.split("::")) {
            let formats = kinds.entry(parts.next().unwrap_or_default()).or_default();
            formats.extend(parts.next().filter(|format| !formats.contains(format)));
        }
        kinds
    }

    /// Such as `add, matmul (q4_k, q6_k), rms_norm`.
    pub(crate) fn named_ops(&self) -> String {
        self.ops_with(|formats| list(formats))
    }

    /// Each kind of op, with what `listed` makes of its formats.
    fn ops_with(&self, listed: impl Fn(&[&str]) -> String) -> String {
        let named = |(op, formats): (&str, Vec<&str>)| match formats[..] {
            [] => op.to_owned(),
            _ => format!("{op} ({})", listed(&formats)),
        };
        Vec::from_iter(self.kinds().into_iter().map(named)).join(", ")
    }

    /// Whether [`Coverage::phrase`] only counts the kinds of op.
    pub(crate) fn has_many_ops(&self) -> bool {
        self.kinds().len() > MAX_NAMED
    }

    /// The layers, steps, ops and types, each under its title, with no op left out.
    pub(crate) fn in_full(&self) -> impl Iterator<Item = (&'static str, String)> {
        let types = Vec::from_iter(self.precisions.iter().map(|each| each.name())).join(", ");
        let (layers, steps) =
            (self.judged_layers().unwrap_or_default(), self.judged_steps().unwrap_or_default());
        let parts = [
            ("layers", layers),
            ("steps", steps),
            ("ops", self.ops_with(|all| all.join(", "))),
            ("types", types),
        ];
        parts.into_iter().filter(|(_, text)| !text.is_empty())
    }

    fn judged_layers(&self) -> Option<String> {
        match (self.layers.len(), self.all_layers) {
            (0, None) => None,
            (0, Some(total)) => Some(format!("no tensor of its {}", count(total, "layer"))),
            (judged, Some(total)) if judged == total => Some(all(total, "layer")),
            (_, Some(total)) => Some(format!("{} of {total}", numbered("layer", self.layers.clone()))),
            (_, None) => Some(numbered("layer", self.layers.clone())),
        }
    }

    fn judged_steps(&self) -> Option<String> {
        self.all_steps.map(|total| match self.steps.len() {
            judged if judged == total => all(total, "step"),
            judged => format!("{} of {}", grouped(judged), count(total, "step")),
        })
    }

    /// Such as `layers 0-3 of 30, all 4 steps, 9 kinds of op, no GPU`.
    pub(crate) fn phrase(&self) -> String {
        let (layers, steps) = (self.judged_layers(), self.judged_steps());
        let ops = match self.kinds().len() {
            0 => None,
            kinds if self.has_many_ops() => Some(format!("{kinds} kinds of op")),
            _ => Some(format!("only {}", self.named_ops())),
        };
        let gpu = self.gpu.map(|is_gpu| if is_gpu { "on a GPU" } else { "no GPU" }.to_owned());
        Vec::from_iter([layers, steps, ops, gpu].into_iter().flatten()).join(", ")
    }
}

/// Such as `all 4 steps`, or `1 step`.
fn all(total: usize, noun: &str) -> String {
    format!("{}{}", if total > 1 { "all " } else { "" }, count(total, noun))
}

/// The kind of op that gives a tap, as far as the usual names tell it.
pub fn op_by_name(tap: &str) -> Option<&'static str> {
    const ENDINGS: [(&str, &str); 8] = [
        ("o_proj:in", "attention"),
        ("down_proj:in", "mul"),
        ("embed_tokens", "embed"),
        ("_proj", "matmul"),
        ("lm_head", "matmul"),
        ("norm", "norm"),
        ("_rope", "rope"),
        (".topk_ids", "top_k"),
    ];
    Some(ENDINGS.iter().find(|(ending, _)| tap.ends_with(ending))?.1)
}
