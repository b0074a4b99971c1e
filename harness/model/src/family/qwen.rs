//! The Qwens that have Llama's forward pass.

use super::forward::Family;
use super::llama::Llama;
use super::rope::RopeRules;
use super::settings::{self, Biases, Defaults};
use crate::Result;
use crate::components::{Experts, SelfAttention};
use crate::config::Config;

const QWEN2: Defaults = Defaults {
    vocabulary: 151_936,
    intermediate: 22_016,
    kv_heads: Some(32),
    context: 32_768,
    biases: Biases::OnQkv,
    ..Defaults::PLAIN
};
const QWEN3: Defaults = Defaults { head_dim: Some(128), biases: Biases::Configured, ..QWEN2 };
const QWEN3_MOE: Defaults =
    Defaults { hidden: 2048, layers: 24, intermediate: 6144, kv_heads: Some(4), head_dim: None, ..QWEN3 };
const OMNI: Defaults = Defaults {
    vocabulary: 3584,
    layers: 28,
    heads: 28,
    intermediate: 18_944,
    rope: RopeRules { theta: 1e6, ..RopeRules::PLAIN },
    ..QWEN3_MOE
};
const EXPERTS: Experts =
    Experts { count: 128, chosen: 8, intermediate: 768, renormalise: false, shared: None };

/// Qwen2 and Qwen2.5: biases on q, k and v, and a window that may be turned on for the later layers.
pub fn read_qwen2(config: &Config) -> Result<Family> {
    let (common, attention) = settings::common(config, &QWEN2)?;
    let attention = attention.with_windows(windows(config, common.layers)?);
    Ok(Family::new(common, Llama::dense(attention)))
}

/// Qwen3: Qwen2 with a norm on each query and key head, and with biases only where the config asks.
pub fn read_qwen3(config: &Config) -> Result<Family> {
    let (common, attention) = settings::common(config, &QWEN3)?;
    let attention =
        SelfAttention { head_norms: true, ..attention }.with_windows(windows(config, common.layers)?);
    Ok(Family::new(common, Llama::dense(attention)))
}

/// Qwen3-MoE: Qwen3 with experts in place of most or all MLPs, and one window for all layers.
pub fn read_moe(config: &Config) -> Result<Family> {
    with_experts(config, &QWEN3_MOE, EXPERTS, window(config)?)
}

/// The text model of Qwen3-Omni, which is the same with no window.
pub fn read_omni(config: &Config) -> Result<Family> {
    // Given a window, transformers would trim the cache but not the mask.
    config.refuse_unless("sliding_window", &().into())?;
    with_experts(config, &OMNI, Experts { renormalise: true, ..EXPERTS }, None)
}

fn with_experts(
    config: &Config,
    defaults: &Defaults,
    experts: Experts,
    window: Option<usize>,
) -> Result<Family> {
    let (common, attention) = settings::common(config, defaults)?;
    let attention = vec![SelfAttention { head_norms: true, window, ..attention }; common.layers];
    let experts = settings::experts(config, common.layers, experts)?;
    Ok(Family::new(common, Llama { attention, experts }))
}

fn window(config: &Config) -> Result<Option<usize>> {
    if config.flag("use_sliding_window")? == Some(true) { settings::sliding_window(config) } else { Ok(None) }
}

/// Despite its name, `max_window_layers` counts the first layers, which have no window.
fn windows(config: &Config, layers: usize) -> Result<Vec<Option<usize>>> {
    let (window, first_sliding) = (window(config)?, config.whole("max_window_layers", 0, u32::MAX.into())?);
    settings::windows(config, layers, window, first_sliding.unwrap_or(28))
}
