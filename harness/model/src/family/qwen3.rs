//! Qwen3: Qwen2 with a norm on each query and key head, and with biases only where the config asks.

use super::qwen2;
use super::settings::{self, Defaults};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::{Decoder, Extras};

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let decoder = without_windows(config, &DEFAULTS)?;
    let windows = qwen2::windows(config, decoder.layers.len())?;
    Ok(decoder.with_windows(windows))
}

/// What all later Qwens start from.
pub fn without_windows(config: &Config, defaults: &Defaults) -> Result<Decoder, ModelError> {
    let (plain, extras) =
        (settings::plain_decoder(config, defaults)?, Extras { head_norms: true, ..Extras::default() });
    Ok(Decoder { biases: settings::attention_biases(config)?, extras, ..plain })
}
