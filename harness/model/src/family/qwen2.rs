//! Qwen2 and Qwen2.5: biases on q, k and v, and a window that may be turned on for the later layers.

use super::settings::{self, Defaults};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::{Biases, Decoder};

pub const DEFAULTS: Defaults = Defaults {
    vocabulary: 151_936,
    intermediate: 22_016,
    kv_heads: Some(32),
    context: 32_768,
    ..Defaults::PLAIN
};

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let plain = settings::plain_decoder(config, &DEFAULTS)?;
    let windows = windows(config, plain.layers.len())?;
    Ok(Decoder { biases: Biases { qkv: true, ..Biases::default() }, ..plain.with_windows(windows) })
}

/// Despite its name, `max_window_layers` counts the first layers, which have no window.
pub fn windows(config: &Config, layers: usize) -> Result<Vec<Option<usize>>, ModelError> {
    let slides = config.flag("use_sliding_window")?.unwrap_or(false);
    let window = if slides { settings::sliding_window(config)? } else { None };
    let first_sliding = config.whole("max_window_layers", 0, u32::MAX.into())?.unwrap_or(28);
    settings::windows(config, layers, window, first_sliding)
}
