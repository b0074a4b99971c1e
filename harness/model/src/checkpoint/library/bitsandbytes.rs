//! bitsandbytes' NF4 and FP4. Each weight has its settings beside it, as JSON in a tensor of bytes.

use std::collections::BTreeMap;

use layerdiff_core::{Bnb4, Encoding, NestedScales};
use safetensors::Dtype;
use serde_json::Value;

use super::ModuleTensors;
use crate::Result;
use crate::checkpoint::CheckpointEntry;
use crate::config::Config;

const STATES: [&str; 2] = ["weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"];

/// `bnb_4bit_quant_storage` may declare the codes to be floats, which they are not.
pub fn take_codes_as_bytes(entries: &mut BTreeMap<String, CheckpointEntry>) {
    let packed =
        Vec::from_iter(entries.keys().filter_map(|name| name.strip_suffix(".absmax")).map(str::to_owned));
    for name in packed {
        if let Some(CheckpointEntry { tensor, .. }) = entries.get_mut(&name) {
            (tensor.dtype, tensor.shape) = (Dtype::U8, vec![tensor.bytes.len(), 1]);
        }
    }
}

fn state(module: &ModuleTensors) -> Result<Config> {
    let entry = STATES.iter().find_map(|name| module.get(name)).ok_or_else(|| module.missing(STATES[0]))?;
    let damaged =
        |cause| entry.error(format!("is not a JSON object ({cause}); download or convert the model again"));
    let values = serde_json::from_slice(&entry.tensor.bytes).map_err(damaged)?;
    Ok(Config::of(&entry.file, &format!("{}.", entry.name), values))
}

pub fn shape(module: &ModuleTensors) -> Result<Vec<usize>> {
    let axes =
        |shape: &Value| shape.as_array()?.iter().map(|axis| usize::try_from(axis.as_u64()?).ok()).collect();
    state(module)?.required("shape", |state, key| state.typed(key, "a list of whole numbers", axes))
}

pub fn encoding(module: &mut ModuleTensors, expected @ [rows, columns]: [usize; 2]) -> Result<Encoding> {
    let (state, stored) = (state(module)?, shape(module)?);
    if stored != expected {
        return Err(module.codes.mismatch(format!("holds a matrix of shape {stored:?}, not {expected:?}")));
    }
    STATES.iter().for_each(|name| _ = module.optional(name));
    let floats = |entry: CheckpointEntry, length: usize| entry.bytes_of_type(Dtype::F32, &[length]);
    let block = state.required("blocksize", Config::size)?;
    let (blocks, absmax) = ((rows * columns).div_ceil(block), module.take("weight.absmax")?);
    let (scales, nested) = match module.optional("weight.nested_absmax") {
        None => (floats(absmax, blocks)?, None),
        Some(scales) => {
            let offset =
                state.required("nested_offset", |state, key| state.typed(key, "a number", Value::as_f64))?;
            let nested = NestedScales {
                levels: floats(module.take("weight.nested_quant_map")?, 256)?,
                block: state.required("nested_blocksize", Config::size)?,
                skipped: 0,
                codes: absmax.bytes_of_type(Dtype::U8, &[blocks])?,
                offset: offset as f32,
            };
            (floats(scales, blocks.div_ceil(nested.block))?, Some(Box::new(nested)))
        }
    };
    let (levels, codes) = (floats(module.take("weight.quant_map")?, 16)?, module.codes.tensor.bytes.clone());
    Ok(Encoding::Bnb4(Bnb4 { levels, block, skipped: 0, codes, scales, nested }))
}
