//! Qwen3-MoE and the text model of Qwen3-Omni: Qwen3 with experts in place of most or all MLPs.

use super::qwen3;
use super::settings::{self, Defaults};
use crate::config::Config;
use crate::decoder::{Decoder, Experts};
use crate::{ModelError, rope};

const DEFAULTS: Defaults = Defaults {
    vocabulary: 151_936,
    hidden: 2048,
    layers: 24,
    intermediate: 6144,
    kv_heads: Some(4),
    context: 32_768,
    ..Defaults::PLAIN
};
const OMNI: Defaults = Defaults {
    vocabulary: 3584,
    layers: 28,
    heads: 28,
    intermediate: 18_944,
    rope: rope::Rules { theta: 1e6, ..rope::Rules::PLAIN },
    ..DEFAULTS
};
const EXPERTS: Experts =
    Experts { count: 128, chosen: 8, intermediate: 768, renormalise: false, shared: None };

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let decoder = with_experts(config, qwen3::without_windows(config, &DEFAULTS)?, EXPERTS)?;
    let slides = config.flag("use_sliding_window")?.unwrap_or(false);
    let windows = vec![if slides { settings::sliding_window(config)? } else { None }; decoder.layers.len()];
    Ok(decoder.with_windows(windows))
}

pub fn read_omni(config: &Config) -> Result<Decoder, ModelError> {
    // Given a window, transformers would trim the cache but not the mask.
    config.refuse_unless("sliding_window", &().into())?;
    with_experts(config, qwen3::without_windows(config, &OMNI)?, Experts { renormalise: true, ..EXPERTS })
}

/// `decoder` with experts in the layers that the config gives them.
pub fn with_experts(config: &Config, mut decoder: Decoder, defaults: Experts) -> Result<Decoder, ModelError> {
    let count = config.size("num_experts")?.or(config.size("num_local_experts")?).unwrap_or(defaults.count);
    let chosen = settings::chosen_experts(config, "num_experts_per_tok", count, Some(defaults.chosen))?;
    let shared = |default| config.size("shared_expert_intermediate_size").map(|size| size.unwrap_or(default));
    let experts = Experts {
        count,
        chosen,
        intermediate: config.size("moe_intermediate_size")?.unwrap_or(defaults.intermediate),
        renormalise: config.flag("norm_topk_prob")?.unwrap_or(defaults.renormalise),
        shared: defaults.shared.map(shared).transpose()?,
    };
    let period = config.size("decoder_sparse_step")?.unwrap_or(1);
    let dense: Option<Vec<u64>> = config.typed("mlp_only_layers", "a list of layer indices", |value| {
        value.as_array()?.iter().map(|index| index.as_u64()).collect()
    })?;
    let dense = dense.unwrap_or_default();
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        layer.experts = ((index + 1) % period == 0 && !dense.contains(&(index as u64))).then_some(experts);
    }
    Ok(decoder)
}
