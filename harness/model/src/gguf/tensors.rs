//! GGUF tensors under transformers' names, with what the converter did to them undone.

use std::collections::BTreeMap;

use layerdiff_core::{Op, RopeScaling};

use super::architecture::Architecture;
use super::shards::Shards;
use crate::checkpoint::{Checkpoint, CheckpointEntry};
use crate::components::OUTPUT_SCALE;
use crate::config::Config;
use crate::names::gguf::{LAYER_MODULES, MODEL_MODULES};
use crate::{Graph, Result, layer_of};

/// The tensors of a layer that are no module's weight or bias, under their whole names.
const PARAMETERS: [(&str, &str); 3] = [
    ("layer_output_scale.weight", "layer_scalar"),
    ("ssm_a", "linear_attn.A"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
];

/// Undoes the converter's `--fuse-qkv`, which stores the rows of the three projections one below the other.
fn split_fused_attention(config: &Config, layers: usize, shards: &mut Shards) -> Result<()> {
    let overrides = config.object("per_layer_config")?;
    for layer in 0..layers {
        // In a layer with linear attention, the tensor of this name is one projection.
        let linear = format!("blk.{layer}.ssm_");
        if shards.tensors.range(linear.clone()..).next().is_some_and(|(name, _)| name.starts_with(&linear)) {
            continue;
        }
        let own =
            overrides.as_ref().map(|all| all.required(&layer.to_string(), Config::object)).transpose()?;
        let size = |key| own.as_ref().unwrap_or(config).required(key, Config::size);
        let kv_rows = size("num_key_value_heads")? * size("head_dim")?;
        shards.split(layer, "attn_qkv", &["attn_q", "attn_k", "attn_v"], kv_rows);
    }
    Ok(())
}

/// `config` is the translated one, and its family has accepted it.
pub fn translate(architecture: &Architecture, config: &Config, shards: &mut Shards) -> Result<Checkpoint> {
    let layers = config.required("num_hidden_layers", Config::size)?;
    split_fused_attention(config, layers, shards)?;
    let (mut checkpoint, mut names) = (Checkpoint::new(&shards.first, None), BTreeMap::new());
    // An `input_scale` says how an engine may quantize a projection's input, which is no part of the model.
    for mut entry in shards.tensors.values().filter(|entry| !entry.name.ends_with(".input_scale")).cloned() {
        let layer = layer_of(&entry.name).filter(|&layer| layer < layers);
        let pairs = names.entry(layer).or_insert_with(|| name_pairs(architecture, layer));
        let name = own_name(pairs, &entry.name).ok_or_else(|| {
            entry.error(format!("has no place in a {} model that layerdiff can run", architecture.name))
        })?;
        refuse_unsupported_type(&entry)?;
        let tensor = &mut entry.tensor;
        // The converter drops axes of length 1.
        match tensor.shape[..] {
            [channels, taps] if name.ends_with(".conv1d.weight") => tensor.shape = vec![channels, 1, taps],
            [hidden] if name.ends_with(".shared_expert_gate.weight") => tensor.shape = vec![1, hidden],
            _ => {}
        }
        // Only a tensor that has values has axes that the size of the file bounds.
        if !tensor.bytes.is_empty() {
            entry.order = (architecture.order)(config, &name, &tensor.shape)?;
        }
        checkpoint.insert_as(name, entry);
    }
    Ok(checkpoint)
}

/// Every tensor that a `layer` may have, or the model outside its layers: its name in GGUF, and in transformers.
///
/// The architecture's own names come first, and hide any later pair that has one of the same names.
fn name_pairs(architecture: &Architecture, layer: Option<usize>) -> Vec<[String; 2]> {
    const PARTS: [(&str, &str); 3] = [("weight", "weight"), ("bias", "bias"), ("scale", OUTPUT_SCALE)];
    let tensors_of = |&(stored, own): &(&str, &str)| {
        PARTS.map(|part| [format!("{stored}.{}", part.0), format!("{own}.{}", part.1)])
    };
    let Some(layer) = layer else { return MODEL_MODULES.iter().flat_map(tensors_of).collect() };
    let parameters = architecture.parameters.iter().chain(&PARAMETERS);
    let modules = architecture.modules.iter().chain(&LAYER_MODULES).flat_map(tensors_of);
    let pairs = parameters.map(|&(stored, own)| [stored, own].map(String::from)).chain(modules);
    pairs
        .map(|[stored, own]| [format!("blk.{layer}.{stored}"), format!("model.layers.{layer}.{own}")])
        .collect()
}

/// transformers' name for a tensor.
fn own_name(pairs: &[[String; 2]], stored: &str) -> Option<String> {
    let [_, own] = pairs.iter().find(|pair| pair[0] == stored)?;
    (pairs.iter().find(|pair| pair[1] == *own)?[0] == stored).then(|| own.clone())
}

/// The name in GGUF for one of transformers.
pub fn stored_name(architecture: &Architecture, own: &str) -> String {
    // The graph asks for these where it finds neither of the forms that GGUF has.
    let own = own.replace(".A_log", ".A").replace("_qkvz.", "_qkv.");
    let own =
        own.replace(".mlp.experts.0.", ".mlp.switch_mlp.").replace(".experts.0.", ".experts.switch_glu.");
    let pair = name_pairs(architecture, layer_of(&own)).into_iter().find(|pair| pair[1] == own);
    pair.map_or(own, |[stored, _]| stored)
}

/// A tensor must hold floats, or be a matrix of blocks that can be decoded.
fn refuse_unsupported_type(entry: &CheckpointEntry) -> Result<()> {
    let is_quantized_matrix = entry.blocks().is_some() && entry.tensor.shape.len() > 1;
    let unsupported = entry.ggml_type.filter(|kind| kind.precision().is_none() && !is_quantized_matrix);
    unsupported.map_or(Ok(()), |kind| Err(entry.mismatch(format!("has the unsupported type {}", kind.name))))
}

/// The converter stores Llama 3's scaling as a divisor for each frequency, for which a config has no setting.
pub fn divide_frequencies(graph: &mut Graph, stored: &CheckpointEntry) -> Result<()> {
    refuse_unsupported_type(stored)?;
    for node in &mut graph.nodes {
        let Op::Rope(rope) = &mut node.op else { continue };
        let pairs = rope.frequencies().len();
        let divisors = stored
            .f32_vector(pairs)
            .filter(|divisors| divisors.iter().all(|&divisor| divisor > 0.0 && divisor.is_normal()))
            .ok_or_else(|| stored.mismatch(format!("must be {pairs} positive f32 values")))?;
        if rope.scaling != RopeScaling::Default {
            return Err(stored.error("is not supported together with rope.scaling; keep one of the two"));
        }
        rope.scaling = RopeScaling::Divided(divisors.into());
    }
    Ok(())
}
