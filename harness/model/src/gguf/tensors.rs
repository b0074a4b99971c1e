//! GGUF tensors under transformers' names, with what the converter did to them undone.

use layerdiff_core::gguf::{LAYER_MODULES, MODEL_MODULES};
use layerdiff_core::{Bytes, Ggml, Op, Precision, RopeScaling, StoredTensor};
use safetensors::Dtype;

use super::REMEDY;
use super::architecture::Architecture;
use super::shards::{Shards, Stored};
use crate::checkpoint::Checkpoint;
use crate::{Graph, ModelError};

pub const EMBEDDING: &str = "token_embd.weight";
pub const ROPE_FACTORS: &str = "rope_freqs.weight";

/// The sizes that tensors are arranged by.
pub struct Layout {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub head_dim: usize,
}

pub fn translate(
    architecture: &Architecture,
    layout: &Layout,
    shards: &Shards,
) -> Result<Checkpoint, ModelError> {
    let mut checkpoint = Checkpoint::unquantized(&shards.first);
    for stored in shards.tensors.values() {
        let name = own_name(architecture, layout, &stored.name).ok_or_else(|| {
            stored.error(format!("has no place in a {} model that layerdiff can run", architecture.name))
        })?;
        let (mut tensor, blocks) = typed(stored)?;
        if architecture.is_permuted && [".q_proj.", ".k_proj."].iter().any(|module| name.contains(module)) {
            tensor.bytes = pairs_to_halves(&tensor, layout.head_dim);
        }
        checkpoint.insert_as(name, &stored.file, &stored.name, tensor, blocks);
    }
    Ok(checkpoint)
}

fn layer_modules(architecture: &Architecture) -> impl Iterator<Item = &(&'static str, &'static str)> {
    architecture.modules.iter().chain(&LAYER_MODULES)
}

/// transformers' name for a tensor.
fn own_name(architecture: &Architecture, layout: &Layout, stored: &str) -> Option<String> {
    let (module, part) = stored.rsplit_once('.').filter(|(_, part)| ["weight", "bias"].contains(part))?;
    let Some((layer, module)) = module.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
        return Some(format!("{}.{part}", MODEL_MODULES.iter().find(|names| names.0 == module)?.1));
    };
    layer.parse().ok().filter(|index: &usize| *index < layout.layers && index.to_string() == layer)?;
    let own = layer_modules(architecture).find(|names| names.0 == module)?.1;
    // Two names can stand for one module in different architectures, and only the first is this one's.
    let is_first = layer_modules(architecture).find(|names| names.1 == own)?.0 == module;
    // A buffer is no module, and so has no `weight`.
    is_first.then(|| format!("model.layers.{layer}.{own}.{part}").replace("_scalar.weight", "_scalar"))
}

/// The name in GGUF for one of transformers.
pub fn stored_name(architecture: &Architecture, own: &str) -> String {
    let own = &own.replace("_scalar", "_scalar.weight");
    let stored = own.rsplit_once('.').and_then(|(module, part)| {
        let Some(rest) = module.strip_prefix("model.layers.") else {
            return Some(format!("{}.{part}", MODEL_MODULES.iter().find(|names| names.1 == module)?.0));
        };
        let (layer, module) = rest.split_once('.')?;
        Some(format!("blk.{layer}.{}.{part}", layer_modules(architecture).find(|names| names.1 == module)?.0))
    });
    stored.unwrap_or_else(|| own.to_owned())
}

/// Floats as they are, or blocks as bytes with their format. The shape counts values in both.
fn typed(stored: &Stored) -> Result<(StoredTensor, Option<Ggml>), ModelError> {
    let kind = stored.tensor.kind;
    let (dtype, blocks) = match (kind.name.to_lowercase().parse::<Precision>(), Ggml::of(kind)) {
        (Ok(precision), _) => (precision.dtype(), None),
        (_, Some(format)) if stored.tensor.shape.len() > 1 => (Dtype::U8, Some(format)),
        _ => return Err(stored.error(format!("has the unsupported type {}; {REMEDY}", kind.name))),
    };
    Ok((
        StoredTensor { dtype, shape: stored.tensor.shape.clone(), bytes: stored.tensor.bytes.clone() },
        blocks,
    ))
}

/// Moves each head's rows `2i` and `2i + 1` to `i` and `i + head_dim / 2`. Rows are whole blocks, so stay packed.
fn pairs_to_halves(tensor: &StoredTensor, head_dim: usize) -> Bytes {
    let rows = tensor.shape.first().copied().unwrap_or(1);
    if tensor.bytes.is_empty() || !rows.is_multiple_of(head_dim) {
        // The graph refuses it for its shape.
        return tensor.bytes.clone();
    }
    let row_bytes = tensor.bytes.len() / rows;
    let mut moved = Vec::with_capacity(tensor.bytes.len());
    for head in tensor.bytes.chunks(head_dim * row_bytes) {
        for first in 0..2 {
            head.chunks(row_bytes).skip(first).step_by(2).for_each(|row| moved.extend_from_slice(row));
        }
    }
    moved.into()
}

/// The converter stores Llama 3's scaling as a divisor for each frequency, for which a config has no words.
pub fn divide_frequencies(graph: &mut Graph, stored: &Stored) -> Result<(), ModelError> {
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
