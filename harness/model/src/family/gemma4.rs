//! Gemma 4 of the E2B and E4B kind: an embedding for each layer, larger heads in the layers with no window,
//! and last layers that read the keys and values of earlier ones.

use layerdiff_core::{Rope, RopeScaling};

use super::gemma::{self, GEMMA3, LOGIT_CAP};
use super::settings::{self, Defaults, SLIDING};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::{Decoder, Extras, Layer};

const BIDIRECTIONAL: &str = "use_bidirectional_attention";
const OVERRIDES: &str = "per_layer_config";
const SHARED: &str = "num_kv_shared_layers";

const DEFAULTS: Defaults = Defaults {
    vocabulary: 262_144,
    layers: 30,
    implemented: &[LOGIT_CAP, BIDIRECTIONAL, OVERRIDES],
    ..GEMMA3
};

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    // Only the tokens of an image see each other.
    config.refuse_unless(BIDIRECTIONAL, &"vision".into())?;
    ["attention_k_eq_v", "enable_moe_block"]
        .iter()
        .try_for_each(|key| config.refuse_unless(key, &false.into()))?;
    let older_spelling = ["rope_theta", "rope_scaling", "rope_local_base_freq"];
    older_spelling.iter().try_for_each(|key| config.refuse_unless(key, &().into()))?;

    let mut decoder = gemma::common(config, &DEFAULTS)?;
    let width = config.whole("hidden_size_per_layer_input", 0, i32::MAX as u64)?.unwrap_or(256);
    let per_layer_input = Some(width).filter(|&width| width > 0);
    decoder.extras =
        Extras { head_norms: true, value_norm: true, layer_scalar: true, per_layer_input, ..decoder.extras };

    let (count, window) = (decoder.layers.len(), config.size("sliding_window")?.unwrap_or(512));
    let slides = settings::local_layers(config, count, SLIDING, |layer| (layer + 1) % 6 != 0)?;
    for (index, (layer, slides)) in decoder.layers.iter_mut().zip(slides).enumerate() {
        // transformers makes the last layer a full one, whatever its type.
        let (attention, slides) = (&mut layer.attention, slides && index + 1 < count);
        let head_dim = head_dim(config, index, slides, attention.rope.head_dim)?;
        (attention.window, attention.scale) = (slides.then_some(window), 1.0);
        attention.rope = match (slides, config.value("rope_parameters")) {
            (true, _) => Rope { head_dim, rotary_dim: head_dim, ..attention.rope.clone() },
            (false, Some(_)) => gemma::global_rope(config, head_dim)?,
            (false, None) => {
                Rope::whole(head_dim, 1e6, RopeScaling::Proportional { factor: 1.0, pairs: head_dim / 8 })
            }
        };
    }
    share_caches(config, &mut decoder.layers)?;
    Ok(decoder)
}

/// A layer's head size, in either spelling.
fn head_dim(config: &Config, layer: usize, slides: bool, usual: usize) -> Result<usize, ModelError> {
    let Some(overrides) = config.object(OVERRIDES)? else {
        return if slides { Ok(usual) } else { settings::head_dim(config, "global_head_dim", 512) };
    };
    // transformers pads the indices with zeros.
    let Some(key) = overrides.keys().find(|key| key.parse() == Ok(layer)) else { return Ok(usual) };
    let own = overrides.required(key, Config::object)?;
    match own.keys().find(|&key| key != "head_dim" && own.value(key) != config.value(key)) {
        Some(other) => Err(own.unimplemented(other)),
        None => settings::head_dim(&own, "head_dim", usual),
    }
}

/// Each of the last layers reads the cache of the last layer of its type that has one.
fn share_caches(config: &Config, layers: &mut [Layer]) -> Result<(), ModelError> {
    let shared = config.whole(SHARED, 0, layers.len() as u64 - 1)?.unwrap_or(0);
    let widening = if config.flag("use_double_wide_mlp")?.unwrap_or(false) { 2 } else { 1 };
    let (owners, readers) = layers.split_at_mut(layers.len() - shared);
    for reader in readers {
        let kind = |layer: &Layer| (layer.attention.window, layer.attention.rope.head_dim);
        let owner = owners.iter().rposition(|owner| kind(owner) == kind(reader));
        let unowned = || config.invalid(SHARED, "small enough that a layer of each type keeps its own cache");
        reader.attention.kv_layer = Some(owner.ok_or_else(unowned)?);
        reader.intermediate *= widening;
    }
    Ok(())
}
