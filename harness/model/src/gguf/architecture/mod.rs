//! What llama.cpp's converter and graph do for each `general.architecture`.

mod gemma;
mod llama;
mod qwen;
mod rearrangement;

use serde_json::{Value, json};

use self::rearrangement::{Rearrangement, adjacent_pairs, interleaved_value_heads};
use super::reader::MetadataReader;
use crate::Result;
use crate::checkpoint::StoredOrder;
use crate::config::Config;
use crate::names::gguf::NamePairs;

/// How to turn the files of one architecture into what transformers has for its `model_type`.
pub struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    /// The settings of its own, which replace the common ones. It takes the tensors that only hold settings.
    pub settings: fn(&mut MetadataReader) -> Result<Value>,
    /// The modules of a layer that it names differently from `LAYER_MODULES`.
    pub modules: NamePairs,
    /// The same for the tensors of a layer that are no module's weight, under their whole names.
    pub parameters: NamePairs,
    pub order: Rearrangement,
    /// Whether llama.cpp divides RoPE's frequencies by a tensor, if there is one.
    pub has_rope_factors: bool,
}

const PLAIN: Architecture = Architecture {
    name: "",
    model_type: "",
    settings: |_| Ok(json!({})),
    modules: &[],
    parameters: &[],
    order: |_, _, _| Ok(StoredOrder::Kept),
    has_rope_factors: false,
};

const GEMMA: Architecture = Architecture { modules: gemma::MODULES, ..PLAIN };
const LLAMA: Architecture = Architecture { order: adjacent_pairs, has_rope_factors: true, ..PLAIN };
const MOE: Architecture =
    Architecture { model_type: "qwen3_moe", settings: qwen::moe, modules: qwen::EXPERT_MODULES, ..PLAIN };
const HYBRID: Architecture =
    Architecture { settings: qwen::hybrid_moe, modules: qwen::HYBRID_MODULES, ..PLAIN };
const QWEN3_5: Architecture = Architecture { order: interleaved_value_heads, ..HYBRID };

static ARCHITECTURES: [Architecture; 12] = [
    Architecture { name: "gemma2", model_type: "gemma2", settings: gemma::gemma2, ..GEMMA },
    Architecture { name: "gemma3", model_type: "gemma3_text", settings: gemma::gemma3, ..GEMMA },
    Architecture {
        name: "gemma4",
        model_type: "gemma4_text",
        settings: gemma::gemma4,
        modules: gemma::GEMMA4_MODULES,
        parameters: gemma::GEMMA4_PARAMETERS,
        ..PLAIN
    },
    Architecture { name: "llama", model_type: "llama", settings: llama::llama, ..LLAMA },
    Architecture { name: "mistral3", model_type: "ministral3", settings: llama::mistral3, ..LLAMA },
    Architecture { name: "qwen2", model_type: "qwen2", ..PLAIN },
    Architecture { name: "qwen3", model_type: "qwen3", ..PLAIN },
    Architecture { name: "qwen35", model_type: "qwen3_5_text", settings: qwen::hybrid, ..QWEN3_5 },
    Architecture { name: "qwen35moe", model_type: "qwen3_5_moe_text", ..QWEN3_5 },
    Architecture { name: "qwen3moe", ..MOE },
    Architecture { name: "qwen3next", model_type: "qwen3_next", ..HYBRID },
    Architecture { name: "qwen3vlmoe", ..MOE },
];

/// `general` holds the keys of that group.
pub fn of(general: &Config) -> Result<&'static Architecture> {
    if general.text("type")?.is_some_and(|kind| kind != "model") {
        return Err(general.unsupported("type", "the file of the model itself"));
    }
    let name = general.required("architecture", Config::text)?;
    ARCHITECTURES.iter().find(|each| each.name == name).ok_or_else(|| {
        let known = ARCHITECTURES.each_ref().map(|each| each.name).join(", ");
        let remedy = format!(
            "the safetensors checkpoint that this file was converted from as MODEL, which `verify` can hold \
             llama.cpp's run of this file against, or a GGUF file of {known}"
        );
        general.unsupported("architecture", &remedy)
    })
}
