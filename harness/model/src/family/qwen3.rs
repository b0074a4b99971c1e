//! Qwen3: Qwen2 with a norm on each query and key head, and with biases only where the config asks.

use super::qwen2;
use super::settings::{self, Defaults};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::Decoder;

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let plain = settings::plain_decoder(config, &DEFAULTS)?;
    Ok(Decoder {
        biases: settings::attention_biases(config)?,
        head_norms: true,
        windows: qwen2::windows(config, plain.windows.len())?,
        ..plain
    })
}
