//! The `ggml_debug:` text that llama.cpp's Python scripts print from hooks on a transformers model.

use super::arrays::hooked;
use super::dump::Dump;
use super::text::TextBlock;
use crate::TraceProblem;
use crate::tensor::Tensor;

pub(super) fn add(blocks: &[TextBlock], dump: &mut Dump) -> Result<(), TraceProblem> {
    dump.metadata.engine = Some("transformers".to_owned());
    let is_module =
        |name: &str| (name.contains('.') && !name.starts_with('.')) || name.starts_with("lm_head");
    let first = blocks.iter().find(|block| is_module(block.name)).unwrap_or(&blocks[0]).name;
    let (mut calls, mut attention) = (0_usize, None);
    for block in blocks {
        calls += usize::from(block.name == first);
        let step = calls.saturating_sub(1);
        // RoPE is a function, so only the module that ran last tells its layer.
        attention = block.name.split_once(".self_attn").map(|(layer, _)| layer).or(attention);
        let rope = block.name.strip_prefix("RoPE.");
        let name = dump.options.mapped(block.name).or_else(|| match rope {
            Some(side) => Some(format!("{}.self_attn.{}_rope", attention?, side.strip_suffix("_out")?)),
            None => hooked(block.name).filter(|name| is_module(name) && !name.contains("rotary_emb")),
        });
        let Some((name, values)) = name.and_then(|name| Some((name, block.values(dump)?))) else { continue };
        let tensor = Tensor { shape: block.shape.clone(), values };
        match tensor.shape[..] {
            _ if name.ends_with("embed_tokens:in") => note_ids(step, &tensor, dump),
            [1, heads, tokens, head] if rope.is_some() => {
                let values = tensor.values.swapped(heads, tokens, head);
                dump.add(step, &name, Tensor { shape: vec![tokens, heads * head], values })?;
            }
            [1, ..] => dump.add(step, &name, tensor)?,
            _ => dump.leave_out("only the first of its batch is printed", &name),
        }
    }
    Ok(())
}

/// The embedding's input is the ids, and a short step's are all printed.
fn note_ids(step: usize, input: &Tensor, dump: &mut Dump) {
    match (0..input.count()).map(|index| Some(input.values.get(index)? as u32)).collect() {
        Some(ids) if step > 0 => drop(dump.later_ids.insert(step, ids)),
        Some(ids) if dump.prompt.is_empty() => dump.prompt = ids,
        _ => {}
    }
}
