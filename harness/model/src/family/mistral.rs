//! The Mistrals: Llama with no biases, and a sliding window in every layer unless `layer_types` says otherwise.
//! Ministral 3 also scales its queries by their position.

use serde_json::json;

use super::forward::Family;
use super::llama::Llama;
use super::rope::{self, RopeRules};
use super::settings::{self, Biases, Defaults};
use crate::Result;
use crate::config::Config;

const MISTRAL: Defaults = Defaults {
    intermediate: 14_336,
    kv_heads: Some(8),
    context: 131_072,
    biases: Biases::None,
    ..Defaults::PLAIN
};
const MINISTRAL3: Defaults = Defaults {
    vocabulary: 131_072,
    layers: 34,
    head_dim: Some(128),
    context: 262_144,
    eps: 1e-5,
    rope: RopeRules { has_query_scale: true, ..RopeRules::PLAIN },
    // This repeats the scale of the queries in vLLM's spelling.
    implemented: &["llama_4_scaling"],
    ..MISTRAL
};

pub fn read(config: &Config) -> Result<Family> {
    let (common, attention) = settings::common(config, &MISTRAL)?;
    let windows = settings::windows(config, common.layers, settings::sliding_window(config)?, 0)?;
    Ok(Family::new(common, Llama::dense(attention.with_windows(windows))))
}

pub fn read_ministral3(config: &Config) -> Result<Family> {
    let published = json!({
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    });
    let has_rope = ["rope_parameters", "rope_scaling"].iter().any(|key| config.value(key).is_some());
    let config = &if has_rope { config.clone() } else { config.with("rope_parameters", published) };
    let (common, mut attention) = settings::common(config, &MINISTRAL3)?;
    let windows = settings::windows(config, common.layers, config.size("sliding_window")?, 0)?;
    attention.query_scale = rope::query_scale(config, settings::context(config, &MINISTRAL3)?)?;
    Ok(Family::new(common, Llama::dense(attention.with_windows(windows))))
}
