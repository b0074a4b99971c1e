//! GGUF tensors under transformers' names, with what the converter did to them undone.

use layerdiff_core::{Ggml, Op, Precision, RopeScaling};
use safetensors::Dtype;

use super::architecture::Architecture;
use super::shards::{REMEDY, ShardEntry, Shards};
use crate::checkpoint::{Checkpoint, CheckpointEntry, StoredOrder};
use crate::components::OUTPUT_SCALE;
use crate::config::Config;
use crate::names::gguf::{LAYER_MODULES, MODEL_MODULES};
use crate::{Graph, Result, StoredTensor, dtype_of};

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
        shards.split(
            layer,
            "attn_qkv",
            &["attn_q", "attn_k", "attn_v"],
            size("num_key_value_heads")? * size("head_dim")?,
        );
    }
    Ok(())
}

/// `config` is the translated one, and its family has accepted it.
pub fn translate(architecture: &Architecture, config: &Config, shards: &mut Shards) -> Result<Checkpoint> {
    let layers = config.required("num_hidden_layers", Config::size)?;
    split_fused_attention(config, layers, shards)?;
    let mut checkpoint = Checkpoint::new(&shards.first, None);
    // An `input_scale` says how an engine may quantize a projection's input, which is no part of the model.
    for stored in shards.tensors.values().filter(|stored| !stored.name.ends_with(".input_scale")) {
        let name = own_name(architecture, layers, &stored.name).ok_or_else(|| {
            stored.error(format!("has no place in a {} model that layerdiff can run", architecture.name))
        })?;
        let (mut tensor, blocks) = typed(stored)?;
        // The converter drops axes of length 1.
        match tensor.shape[..] {
            [channels, taps] if name.ends_with(".conv1d.weight") => tensor.shape = vec![channels, 1, taps],
            [hidden] if name.ends_with(".shared_expert_gate.weight") => tensor.shape = vec![1, hidden],
            _ => {}
        }
        // Only a tensor that has values has axes that the size of the file bounds.
        let order = if tensor.bytes.is_empty() {
            StoredOrder::Kept
        } else {
            (architecture.order)(config, &name, &tensor.shape)?
        };
        let (file, stored_name) = (stored.file.clone(), stored.name.clone());
        checkpoint.insert_as(name, CheckpointEntry { file, name: stored_name, tensor, blocks, order });
    }
    Ok(checkpoint)
}

fn layer_modules(architecture: &Architecture) -> impl Iterator<Item = &(&'static str, &'static str)> {
    architecture.modules.iter().chain(&LAYER_MODULES)
}

fn parameters(architecture: &Architecture) -> impl Iterator<Item = &(&'static str, &'static str)> {
    architecture.parameters.iter().chain(&PARAMETERS)
}

/// transformers' name for a tensor.
fn own_name(architecture: &Architecture, layers: usize, stored: &str) -> Option<String> {
    fn split(name: &str) -> Option<(&str, &str)> {
        match name.rsplit_once('.')? {
            (module, "scale") => Some((module, OUTPUT_SCALE)),
            (module, part @ ("weight" | "bias")) => Some((module, part)),
            _ => None,
        }
    }
    let Some((layer, tensor)) = stored.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
        let (module, part) = split(stored)?;
        return Some(format!("{}.{part}", MODEL_MODULES.iter().find(|names| names.0 == module)?.1));
    };
    layer.parse().ok().filter(|index: &usize| *index < layers && index.to_string() == layer)?;
    if let Some((_, own)) = parameters(architecture).find(|names| names.0 == tensor) {
        return Some(format!("model.layers.{layer}.{own}"));
    }
    let (module, part) = split(tensor)?;
    let own = layer_modules(architecture).find(|names| names.0 == module)?.1;
    // Two names can stand for one module in different architectures, and only the first is this one's.
    let is_first = layer_modules(architecture).find(|names| names.1 == own)?.0 == module;
    is_first.then(|| format!("model.layers.{layer}.{own}.{part}"))
}

/// The name in GGUF for one of transformers.
pub fn stored_name(architecture: &Architecture, own: &str) -> String {
    // The graph asks for these where it finds neither of the forms that GGUF has.
    let own = own.replace(".A_log", ".A").replace("_qkvz.", "_qkv.");
    let own =
        &own.replace(".mlp.experts.0.", ".mlp.switch_mlp.").replace(".experts.0.", ".experts.switch_glu.");
    let stored = || {
        let Some((layer, tensor)) = own.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'))
        else {
            let (module, part) = own.rsplit_once('.')?;
            return Some(format!("{}.{part}", MODEL_MODULES.iter().find(|names| names.1 == module)?.0));
        };
        if let Some((stored, _)) = parameters(architecture).find(|names| names.1 == tensor) {
            return Some(format!("blk.{layer}.{stored}"));
        }
        let (module, part) = tensor.rsplit_once('.')?;
        Some(format!("blk.{layer}.{}.{part}", layer_modules(architecture).find(|names| names.1 == module)?.0))
    };
    stored().unwrap_or_else(|| own.to_owned())
}

/// Floats as they are, or blocks as bytes with their format. The shape counts values in both.
fn typed(stored: &ShardEntry) -> Result<(StoredTensor, Option<Ggml>)> {
    let kind = stored.tensor.kind;
    let (dtype, blocks) = match (kind.precision(), Ggml::of(kind)) {
        (Some(precision), _) => (dtype_of(precision), None),
        (_, Some(format)) if stored.tensor.shape.len() > 1 => (Dtype::U8, Some(format)),
        _ => return Err(stored.error(format!("has the unsupported type {}; {REMEDY}", kind.name))),
    };
    Ok((
        StoredTensor { dtype, shape: stored.tensor.shape.clone(), bytes: stored.tensor.bytes.clone() },
        blocks,
    ))
}

/// The converter stores Llama 3's scaling as a divisor for each frequency, for which a config has no setting.
pub fn divide_frequencies(graph: &mut Graph, stored: &ShardEntry) -> Result<()> {
    let (tensor, _) = typed(stored)?;
    for node in &mut graph.nodes {
        let Op::Rope(rope) = &mut node.op else { continue };
        let pairs = rope.frequencies().len();
        let is_fit = tensor.shape == [pairs] && tensor.dtype == Dtype::F32;
        let divisors = is_fit.then(|| Precision::F32.decode(&tensor.bytes));
        let divisors = divisors
            .filter(|divisors| divisors.iter().all(|&divisor| divisor > 0.0 && divisor.is_normal()))
            .ok_or_else(|| stored.error(format!("must be {pairs} positive f32 values; {REMEDY}")))?;
        if rope.scaling != RopeScaling::Default {
            return Err(stored.error("is not supported together with rope.scaling; keep one of the two"));
        }
        rope.scaling = RopeScaling::Divided(divisors.into());
    }
    Ok(())
}
