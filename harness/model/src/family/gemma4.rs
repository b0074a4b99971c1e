//! Gemma 4, whose layers with no window have larger heads.
//!
//! E2B and E4B have an embedding for each layer, and last layers that read the keys and values of earlier ones. In
//! 12B, 26B-A4B and 31B, a layer with no window takes its values from `k_proj`. 26B-A4B has experts beside each MLP.

use layerdiff_core::{Rope, RopeScaling};

use super::gemma::{self, GEMMA3, LOGIT_CAP};
use super::settings::{self, Defaults, SLIDING};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::{Decoder, Experts, Extras, Layer, PerLayerInput, SelfAttention};

const BIDIRECTIONAL: &str = "use_bidirectional_attention";
const KV_HEADS: &str = "num_key_value_heads";
const OVERRIDES: &str = "per_layer_config";
const SHARED: &str = "num_kv_shared_layers";

const DEFAULTS: Defaults = Defaults {
    vocabulary: 262_144,
    layers: 30,
    implemented: &[LOGIT_CAP, BIDIRECTIONAL, OVERRIDES],
    ..GEMMA3
};

pub fn read(config: &Config) -> Result<Decoder, ModelError> {
    let mut decoder = common(config, 512)?;
    let width = config.whole("hidden_size_per_layer_input", 0, i32::MAX as u64)?.unwrap_or(256);
    decoder.extras.per_layer_input =
        (width > 0).then_some(PerLayerInput { width, layers: decoder.layers.len() });
    if config.flag("enable_moe_block")? == Some(true) {
        let count = config.required("num_experts", Config::size)?;
        let experts = Experts {
            count,
            chosen: settings::chosen_experts(config, "top_k_experts", count, None)?,
            intermediate: config.required("moe_intermediate_size", Config::size)?,
            renormalise: true,
            shared: None,
        };
        decoder.extras.experts_beside_mlp = true;
        decoder.layers.iter_mut().for_each(|layer| layer.experts = Some(experts));
    }
    Ok(decoder)
}

/// The 12B model's type, which has neither experts nor an embedding for each layer.
pub fn read_unified(config: &Config) -> Result<Decoder, ModelError> {
    common(config, 1024)
}

fn common(config: &Config, default_window: usize) -> Result<Decoder, ModelError> {
    // Only the tokens of an image see each other.
    config.refuse_unless(BIDIRECTIONAL, &"vision".into())?;
    // Engines disagree on the older spelling of RoPE's settings, unless the newer one overrides it.
    config.refuse_unless("rope_scaling", &().into())?;
    if config.value("rope_parameters").is_none() {
        ["rope_theta", "rope_local_base_freq"]
            .iter()
            .try_for_each(|key| config.refuse_unless(key, &().into()))?;
    }

    let mut decoder = gemma::common(config, &DEFAULTS)?;
    decoder.extras = Extras { head_norms: true, value_norm: true, layer_scalar: true, ..decoder.extras };
    let (count, window) = (decoder.layers.len(), config.size("sliding_window")?.unwrap_or(default_window));
    let slides = settings::local_layers(config, count, SLIDING, |layer| (layer + 1) % 6 != 0)?;
    let values_from_keys = config.flag("attention_k_eq_v")?.unwrap_or(false);
    for (index, (layer, slides)) in decoder.layers.iter_mut().zip(slides).enumerate() {
        // transformers makes the last layer a full one, whatever its type.
        let (attention, slides) = (&mut layer.attention, slides && index + 1 < count);
        (attention.window, attention.scale) = (slides.then_some(window), 1.0);
        attention.values_from_keys = values_from_keys && !slides;
        let head_dim;
        (attention.kv_heads, head_dim) = heads(config, index, attention)?;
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

/// A layer's number of KV heads and their size, in either spelling. `usual` has those of most layers.
fn heads(config: &Config, layer: usize, usual: &SelfAttention) -> Result<(usize, usize), ModelError> {
    let kv_heads = |config: &Config, key| match config.value(key) {
        Some(_) => settings::kv_heads(config, key, usual.heads, None),
        None => Ok(usual.kv_heads),
    };
    let unchanged = (usual.kv_heads, usual.rope.head_dim);
    let Some(overrides) = config.object(OVERRIDES)? else {
        if usual.window.is_some() {
            return Ok(unchanged);
        }
        let own =
            usual.values_from_keys.then(|| kv_heads(config, "num_global_key_value_heads")).transpose()?;
        return Ok((own.unwrap_or(usual.kv_heads), settings::head_dim(config, "global_head_dim", 512)?));
    };
    // transformers pads the indices with zeros.
    let Some(key) = overrides.keys().find(|key| key.parse() == Ok(layer)) else { return Ok(unchanged) };
    let own = overrides.required(key, Config::object)?;
    match own
        .keys()
        .find(|&key| !["head_dim", KV_HEADS].contains(&key) && own.value(key) != config.value(key))
    {
        Some(other) => Err(own.unimplemented(other)),
        None => Ok((kv_heads(&own, KV_HEADS)?, settings::head_dim(&own, "head_dim", usual.rope.head_dim)?)),
    }
}

/// Each of the last layers reads the cache of the last layer of its type that has one.
fn share_caches(config: &Config, layers: &mut [Layer]) -> Result<(), ModelError> {
    let shared = config.whole(SHARED, 0, layers.len() as u64 - 1)?.unwrap_or(0);
    let widening = if config.flag("use_double_wide_mlp")?.unwrap_or(false) { 2 } else { 1 };
    let (owners, readers) = layers.split_at_mut(layers.len() - shared);
    for reader in readers {
        let kind =
            |Layer { attention, .. }: &Layer| (attention.window, attention.kv_heads, attention.rope.head_dim);
        let owner = owners.iter().rposition(|owner| kind(owner) == kind(reader));
        let unowned = || config.invalid(SHARED, "small enough that a layer of each type keeps its own cache");
        reader.attention.kv_layer = Some(owner.ok_or_else(unowned)?);
        reader.intermediate *= widening;
    }
    Ok(())
}
