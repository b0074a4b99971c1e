//! The checkpoints of quantization libraries, other than MLX and transformers' own FP8.
//!
//! Each library has a file with its settings and the reading of one module. A module is quantized if its tensors say so,
//! which spares us each library's patterns for the modules that it leaves out.

mod bitsandbytes;
mod gptq;
mod module;
mod scaled;

use std::collections::BTreeMap;

use layerdiff_core::{Encoding, FloatMode, Microscaled, Weight};
use safetensors::Dtype;

use self::gptq::Gptq;
pub(super) use self::module::ModuleTensors;
use self::scaled::Scaled;
use super::CheckpointEntry;
use crate::Result;
use crate::config::Config;

/// Files that hold the settings where config.json has none, each with the end of a tensor's name that calls for it and
/// the `quant_method` that it stands for.
pub const SETTINGS_FILES: [(&str, &str, &str); 2] =
    [("hf_quant_config.json", ".weight_scale", "modelopt"), ("quantize_config.json", ".qweight", "gptq")];

/// The ends of the names under which libraries store a module's codes, and gpt-oss its scales, with those that we use.
const RENAMED: [(&str, &str); 2] = [(".qweight", ".weight"), (".weight_packed", ".weight")];
const RENAMED_IN_MXFP4: [(&str, &str); 2] = [("_blocks", ".weight"), ("_scales", ".scales")];
/// What an engine may round with these: the inputs and outputs of projections, queries, keys, values and probabilities.
const ACTIVATIONS: [&str; 7] = ["input", "output", "q", "k", "v", "kv", "prob"];

/// The library that packed a checkpoint, with its settings.
#[derive(Clone)]
pub enum Library {
    /// GPTQ or AWQ.
    GptqOrAwq(Gptq),
    /// compressed-tensors or ModelOpt.
    Scaled(Scaled),
    Bitsandbytes,
    /// The experts of gpt-oss.
    Mxfp4,
}

impl Library {
    /// `None` if `method` is no library's `quant_method`.
    pub fn read(method: &str, settings: &Config) -> Result<Option<Self>> {
        Ok(Some(match method {
            "gptq" => Self::GptqOrAwq(Gptq::read(settings)?),
            "awq" => Self::GptqOrAwq(Gptq::read_awq(settings)?),
            "compressed-tensors" | "compressed_tensors" => {
                Self::Scaled(Scaled::compressed_tensors(settings)?)
            }
            "modelopt" | "modelopt_fp4" => Self::Scaled(Scaled::modelopt(settings)?),
            "bitsandbytes" => {
                settings.refuse_unless("load_in_8bit", &false.into()).map(|()| Self::Bitsandbytes)?
            }
            "mxfp4" => Self::Mxfp4,
            _ => return Ok(None),
        }))
    }

    /// Files each module's codes as its `weight`, and drops the tensors that are no part of the model.
    pub(super) fn normalise(&self, entries: &mut BTreeMap<String, CheckpointEntry>) -> Result<()> {
        let renamed = if matches!(self, Self::Mxfp4) { RENAMED_IN_MXFP4 } else { RENAMED };
        let new_name = |name: &String| {
            renamed
                .iter()
                .find_map(|(old, new)| Some((name.clone(), format!("{}{new}", name.strip_suffix(old)?))))
        };
        for (old, new) in Vec::from_iter(entries.keys().filter_map(new_name)) {
            if let Some(other) = entries.remove(&old).and_then(|entry| entries.insert(new, entry)) {
                return Err(other.error("is stored both packed and plain; keep one copy"));
            }
        }
        match self {
            Self::GptqOrAwq(_) => gptq::refuse_scaled_activations(entries)?,
            Self::Scaled(_) => entries.retain(|name, _| !scales_activations(name)),
            Self::Bitsandbytes => bitsandbytes::take_codes_as_bytes(entries),
            Self::Mxfp4 => {}
        }
        Ok(())
    }

    /// The end of the name of a tensor that every quantized module has.
    pub(super) fn marker(&self) -> &'static str {
        match self {
            Self::GptqOrAwq(_) | Self::Mxfp4 => ".scales",
            Self::Scaled(_) => ".weight_scale",
            Self::Bitsandbytes => ".weight.absmax",
        }
    }

    /// The shape in values of a module's weight, for a caller that has no graph to say so.
    pub(super) fn shape(&self, module: &ModuleTensors) -> Result<Vec<usize>> {
        let shape = match self {
            Self::GptqOrAwq(gptq) => gptq.shape(module),
            Self::Scaled(_) => scaled::shape(module),
            Self::Bitsandbytes => Some(bitsandbytes::shape(module)?),
            Self::Mxfp4 => module.shape_of("scales").and_then(|shape| module::widened(shape, 32)),
        };
        let is_usable = |shape: &Vec<usize>| (2..=3).contains(&shape.len()) && !shape.contains(&0);
        shape.filter(is_usable).ok_or_else(|| module.codes.mismatch("is not packed as a matrix or a stack"))
    }

    /// A module's weight, still mapped and packed.
    pub(super) fn matrix(
        &self,
        mut module: ModuleTensors,
        shape @ [rows, columns]: [usize; 2],
    ) -> Result<Weight> {
        // No format takes less than a bit for a value, so the sizes that follow from this shape cannot overflow.
        if rows.saturating_mul(columns) / 8 > module.codes.tensor.bytes.len() || shape.contains(&0) {
            let stored = &module.codes.tensor.shape;
            return Err(module.codes.mismatch(format!("has shape {stored:?}, which cannot hold {shape:?}")));
        }
        let encoding = match self {
            Self::GptqOrAwq(gptq) => gptq.encoding(&mut module, shape)?,
            Self::Scaled(scaled) => scaled.encoding(&mut module, shape)?,
            Self::Bitsandbytes => bitsandbytes::encoding(&mut module, shape)?,
            Self::Mxfp4 => Encoding::Microscaled(Microscaled {
                mode: FloatMode::Mxfp4,
                codes: module.codes.bytes_of_type(Dtype::U8, &[rows, columns / 32, 16])?,
                scales: module.take("scales")?.bytes_of_type(Dtype::U8, &[rows, columns / 32])?,
            }),
        };
        module.refuse_leftovers()?;
        // The weight goes by the name that it has in a float checkpoint.
        let name = &module.codes.name;
        let plain = RENAMED.iter().find_map(|(old, new)| Some(format!("{}{new}", name.strip_suffix(old)?)));
        Weight::new(plain.as_ref().unwrap_or(name), rows, columns, encoding)
            .map_err(|error| module.codes.error(format!("is unusable: {}", error.problem)))
    }
}

/// Whether a tensor only says how an engine may round activations, as `input_scale` and `k_scale` do.
fn scales_activations(name: &str) -> bool {
    let parts = name.rsplit('.').next().and_then(|own| own.split_once('_'));
    parts.is_some_and(|(what, kind)| {
        ACTIVATIONS.contains(&what) && ["scale", "global_scale", "zero_point"].contains(&kind)
    })
}
