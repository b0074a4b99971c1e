//! Mistral: no biases, and a sliding window in every layer unless `layer_types` says otherwise.

use super::settings::{self, Defaults};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

const DEFAULTS: Defaults = Defaults {
    vocabulary: 32_000,
    intermediate: 14_336,
    kv_heads: Some(8),
    head_dim: None,
    context: 131_072,
};

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let plain = settings::plain_decoder(config, &DEFAULTS)?;
    let window = settings::sliding_window(config)?;
    Ok(Decoder { windows: settings::windows(config, plain.windows.len(), window, 0)?, ..plain })
}
