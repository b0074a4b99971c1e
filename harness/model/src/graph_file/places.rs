//! Finds a tensor that a checkpoint does not hold under the name that a graph file has for it.
//!
//! Any checkpoint may have another root module than the model: `h.0` or `model.h.0` for `transformer.h.0`. mlx-lm's
//! conversion also renames modules, stacks experts and splits some matrices. Two names are taken for the same tensor if
//! they have the same [form](Places::form), and a name that fits two tensors fits none.

use std::collections::BTreeMap;

use super::json::Parsed;
use crate::checkpoint::Checkpoint;

const ROOTS: [&str; 2] = ["model", "transformer"];
const GATE_AND_UP: &str = "gate_up_proj";
const LATENT: &str = "kv_b_proj";
const SYNONYMS: [(&str, &str); 8] = [
    ("h", "layers"),
    ("w1", "gate_proj"),
    ("w3", "up_proj"),
    ("fc1", "up_proj"),
    ("w2", "down_proj"),
    ("fc2", "down_proj"),
    ("output_linear", "down_proj"),
    ("input_linear", GATE_AND_UP),
];
/// Modules that only hold others, and that a conversion adds, drops or names differently.
const WRAPPERS: [&str; 9] = [
    "mlp",
    "shared_mlp",
    "block_sparse_moe",
    "feed_forward",
    "experts",
    "switch_mlp",
    "switch_glu",
    "proj",
    "conv",
];

/// The stored tensors that make up one of the graph's.
pub enum Place {
    Whole(String),
    /// The matrix with this index in a stack.
    Expert(String, usize),
    /// The gate's outputs, and those of the projection beside it.
    GateAndUp([String; 2]),
    /// Latent attention's projection, as a stack of each head's transposed keys and a stack of its values.
    Latent([String; 2]),
}

impl Place {
    pub fn names(&self) -> &[String] {
        match self {
            Self::Whole(name) | Self::Expert(name, _) => std::slice::from_ref(name),
            Self::GateAndUp(names) | Self::Latent(names) => names,
        }
    }
}

pub struct Places {
    is_from_mlx: bool,
    /// The shape of every tensor, as it is stored.
    pub shapes: BTreeMap<String, Vec<usize>>,
    by_form: BTreeMap<Vec<String>, Vec<String>>,
}

impl Places {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let shapes = checkpoint.entries().map(|(name, entry)| (name.to_owned(), entry.tensor.shape.clone()));
        let mut places =
            Self { is_from_mlx: checkpoint.is_from_mlx, shapes: shapes.collect(), by_form: BTreeMap::new() };
        for name in checkpoint.names() {
            let inner = name
                .split_once('.')
                .filter(|(root, _)| ROOTS.contains(root))
                .map_or(name, |(_, inner)| inner);
            places.by_form.entry(places.form(inner)).or_default().push(name.to_owned());
        }
        places
    }

    /// The words of a name, without what a conversion may change.
    fn form(&self, name: &str) -> Vec<String> {
        if !self.is_from_mlx {
            return name.split('.').map(str::to_owned).collect();
        }
        // MLX makes a module of each stack that is a parameter in transformers.
        let name = match name.strip_suffix("_proj_bias") {
            Some(module) => format!("{module}_proj.bias"),
            None if name.ends_with("_proj") => format!("{name}.weight"),
            None => name.to_owned(),
        };
        let plain = |word: &str| {
            let synonym = SYNONYMS.iter().find(|(other, _)| *other == word);
            synonym.map_or(word.trim_end_matches("1d"), |(_, usual)| usual).to_owned()
        };
        let mut words = Vec::from_iter(name.split('.').filter(|word| !WRAPPERS.contains(word)).map(plain));
        // A router's bias may lie in the router or beside it.
        if let [.., module, own] = &words[..]
            && own.ends_with("_bias")
            && ["gate", "router"].contains(&module.as_str())
        {
            words.remove(words.len() - 2);
        }
        words
    }

    /// Where the tensor `name` lies, if it has this many `axes`. If nothing else fits, that is under its own name.
    pub fn find(&self, name: &str, axes: Option<usize>) -> Parsed<Place> {
        if !self.shapes.contains_key(name) {
            let inner = name.split_once('.').map(|(_, inner)| inner).filter(|inner| inner.contains('.'));
            for spelling in [name].into_iter().chain(inner) {
                let found = self.find_form(spelling, axes).map_err(|problem| format!("{name} {problem}"))?;
                if let Some(place) = found {
                    return Ok(place);
                }
            }
        }
        Ok(Place::Whole(name.to_owned()))
    }

    fn find_form(&self, name: &str, axes: Option<usize>) -> Parsed<Option<Place>> {
        let form = self.form(name);
        if let Some(stored) = self.only(&form, axes)? {
            return Ok(Some(Place::Whole(stored)));
        } else if !self.is_from_mlx {
            return Ok(None);
        }
        let expert =
            name.split_once(".experts.").and_then(|(outer, rest)| Some((outer, rest.split_once('.')?)));
        if let Some((outer, (index, inner))) = expert
            && let Ok(index) = index.parse()
        {
            let stack = self.only(&self.form(&format!("{outer}.experts.{inner}")), Some(3))?;
            return Ok(stack.map(|stack| Place::Expert(stack, index)));
        }
        let split = |whole: &str, parts: [&str; 2], axes| -> Parsed<Option<[String; 2]>> {
            let with = |part: &str| {
                Vec::from_iter(form.iter().map(|word| if word == whole { part } else { word }.to_owned()))
            };
            let [first, second] = parts.map(|part| self.only(&with(part), axes));
            Ok(first?.zip(second?).map(<[_; 2]>::from).filter(|[first, second]| first != second))
        };
        let gate_and_up = split(GATE_AND_UP, ["gate_proj", "up_proj"], axes)?.map(Place::GateAndUp);
        Ok(gate_and_up.or(split(LATENT, ["embed_q", "unembed_out"], Some(3))?.map(Place::Latent)))
    }

    fn only(&self, form: &[String], axes: Option<usize>) -> Parsed<Option<String>> {
        let all = self.by_form.get(form).into_iter().flatten();
        let mut fitting = all.filter(|name| axes.is_none_or(|axes| self.shapes[*name].len() == axes));
        match (fitting.next(), fitting.next()) {
            (Some(first), Some(second)) => {
                Err(format!("is not in the checkpoint, and could be {first} or {second}"))
            }
            (only, _) => Ok(only.cloned()),
        }
    }
}
