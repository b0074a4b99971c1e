//! Llama: optional biases on attention and on the MLP, and no sliding window.

use super::settings::{self, Defaults};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::{Biases, Decoder};

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    // Given a window, transformers would trim Llama's cache but not its mask, which is no model at all. A
    // window that holds the whole context trims nothing.
    let context = settings::context(config, &Defaults::PLAIN)?;
    if config.size("sliding_window")?.is_some_and(|window| window < context) {
        return Err(config.unsupported("sliding_window", "null, or the model_type mistral"));
    }
    let plain = settings::plain_decoder(config, &Defaults::PLAIN)?;
    let mlp = config.flag("mlp_bias")?.unwrap_or(false);
    let windows = settings::windows(config, plain.layers.len(), None, 0)?;
    Ok(Decoder {
        biases: Biases { mlp, ..settings::attention_biases(config)? },
        ..plain.with_windows(windows)
    })
}
