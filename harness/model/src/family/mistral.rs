//! Mistral: no biases, and a sliding window in every layer unless `layer_types` says otherwise.

use super::settings::{self, Defaults};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

const DEFAULTS: Defaults =
    Defaults { intermediate: 14_336, kv_heads: Some(8), context: 131_072, ..Defaults::PLAIN };

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let plain = settings::plain_decoder(config, &DEFAULTS)?;
    let window = settings::sliding_window(config)?;
    let windows = settings::windows(config, plain.layers.len(), window, 0)?;
    Ok(plain.with_windows(windows))
}
