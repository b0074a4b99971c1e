//! Whether a graph file is that of a checkpoint, beyond its tensors being there in their shapes.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::Weight;
use serde_json::{Map, Value};

use super::json::{self, Parsed};
use super::tensors::Tensors;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, is_bookkeeping};
use crate::{Graph, ModelError, canonical_path, split_layer};

/// The keys under which configs count their decoder layers.
const LAYER_COUNTS: [&str; 4] = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"];
/// The ends of the names of tables that older checkpoints store, and that every engine computes again.
const BUFFERS: [&str; 9] = [
    ".inv_freq",
    ".cos_cached",
    ".sin_cached",
    ".position_ids",
    ".causal_mask",
    ".masked_bias",
    ".attn.bias",
    ".attention.bias",
    ".attn.embed_positions",
];

/// Refuses a `config` that differs in a setting from the one that the graph was `captured` from.
pub fn check_config(captured: &Map<String, Value>, config: &Config) -> Parsed<()> {
    for (key, then) in captured.iter().filter(|(key, _)| config.mentions(key) && !is_bookkeeping(key)) {
        let now = config.value(key).unwrap_or(&Value::Null);
        match (then, config.object(key)) {
            (Value::Object(then), Ok(Some(now))) => check_config(then, &now)?,
            _ if is_same(then, now) => {}
            _ => {
                let (then, now) = (json::quoted(then), json::quoted(now));
                return Err(format!("it was made for {key} = {then}, and config.json has {now}"));
            }
        }
    }
    Ok(())
}

/// Refuses a `config` that lacks a setting without which transformers builds another model. A `path` such as
/// `text_config.rope_theta` leads into a nested object.
pub fn check_present(path: &str, config: &Config) -> Parsed<()> {
    if let Some((holder, rest)) = path.rsplit_once('.') {
        // A conversion of the text model alone has its settings at the top.
        let nested = config.object(holder).ok().flatten();
        return check_present(rest, nested.as_ref().unwrap_or(config));
    }
    let is_respelled = path.starts_with("rope_") && config.mentions("rope_parameters");
    if config.mentions(path) || is_respelled || is_bookkeeping(path) {
        return Ok(());
    }
    Err(format!("it was made for a config.json that sets {path}, and this one does not"))
}

/// As JSON values, 1 and 1.0 differ.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        _ => a == b,
    }
}

/// Refuses a tensor that no node uses, if it lies in a layer or beside a tensor that is used. It stands for arithmetic
/// that the graph lacks. Other parts of a checkpoint, such as a vision tower, are no concern of the graph.
pub fn check_leftovers(mut tensors: Tensors, graph: &Graph, unused: &[&str], config: &Config) -> Parsed<()> {
    let unused = unused.iter().map(|name| canonical_path(name));
    let stored =
        |name: String| tensors.places.find(&name, None).map_or(vec![name], |place| place.names().to_vec());
    let unused = BTreeSet::from_iter(unused.flat_map(stored));
    check_tied_head(&mut tensors, graph, &unused)?;
    let (mut checkpoint, used) = (tensors.checkpoint, BTreeSet::from_iter(tensors.used.into_keys()));
    let layers = graph.blocks.iter().filter_map(|block| block.layer).max().map_or(0, |last| last + 1);
    // Layers past those that the config counts predict further tokens, or were cut off.
    let has_all_layers = stated_layers(config).is_some_and(|stated| stated <= layers);
    let mut stacks = BTreeMap::<&str, usize>::new();
    for (stack, layer, _) in used.iter().filter_map(|name| split_layer(name)) {
        let end = stacks.entry(stack).or_insert(layers);
        *end = (layer + 1).max(*end);
    }
    let modules = BTreeSet::from_iter(used.iter().filter_map(|name| name.strip_suffix(".weight")));
    let unused_modules =
        BTreeSet::from_iter(unused.iter().map(|name| name.strip_suffix(".weight").unwrap_or(name)));
    checkpoint.retain(|name| {
        let module = name.rsplit_once('.').map_or("", |(module, _)| module);
        let in_layer = split_layer(name).and_then(|(stack, layer, _)| Some(layer < *stacks.get(stack)?));
        let is_excused = used.contains(name)
            || unused.contains(name)
            || unused_modules.contains(module) && !name.ends_with(".bias")
            || BUFFERS.iter().any(|end| name.ends_with(end));
        !is_excused && in_layer.map_or(modules.contains(module), |is_inside| is_inside || !has_all_layers)
    });
    let roots = BTreeSet::from_iter(checkpoint.names().filter_map(|name| name.split('.').next()));
    let Some(ModelError::Tensor { path, name, .. }) =
        roots.iter().find_map(|root| checkpoint.refuse_leftovers(root).err())
    else {
        return Ok(());
    };
    Err(match split_layer(&name) {
        Some((_, layer, _)) if layer >= layers => {
            format!("it has fewer layers than {}, which has {name}", path.display())
        }
        _ => format!("no node uses the tensor {name} of {}, and \"unused\" does not list it", path.display()),
    })
}

/// Refuses a head that multiplies by another tensor than the checkpoint's own for it, unless the two are equal.
fn check_tied_head(tensors: &mut Tensors, graph: &Graph, unused: &BTreeSet<String>) -> Parsed<()> {
    for node in graph.blocks.last().into_iter().flat_map(|head| &graph.nodes[head.nodes.clone()]) {
        let own = format!("{}.weight", node.name());
        let is_passed_over =
            tensors.checkpoint.has(&own) && !tensors.used.contains_key(&own) && !unused.contains(&own);
        let ([tied], true) = (node.op.matrices(), is_passed_over) else { continue };
        let stored = tensors.matrices(&own, &[tied.rows(), tied.columns()], false).unwrap_or_default();
        let mut sample = (0..tied.rows()).step_by(tied.rows().div_ceil(16));
        let row = |matrix: &Weight, row| matrix.row_range(row, 1).decode();
        if stored.first().is_none_or(|stored| sample.any(|at| row(stored, at) != row(tied, at))) {
            return Err(format!(
                "{} uses {}, and the checkpoint has other values in {own}",
                node.name(),
                tied.name()
            ));
        }
    }
    Ok(())
}

/// Refuses a conversion whose matrices are not the model's, although they have their names and shapes.
pub fn check_conversion(checkpoint: &Checkpoint, config: &Config) -> crate::Result<()> {
    const FOLDED: &str = "ssm_multipliers";
    if checkpoint.is_from_mlx && config.mentions(FOLDED) {
        return Err(config.unsupported(
            FOLDED,
            "the original checkpoint, as MLX's conversion multiplies the weights by it",
        ));
    }
    Ok(())
}

fn stated_layers(config: &Config) -> Option<usize> {
    let text = config.object("text_config").ok().flatten();
    text.iter()
        .chain([config])
        .find_map(|config| LAYER_COUNTS.iter().find_map(|key| config.size(key).ok()?))
}
