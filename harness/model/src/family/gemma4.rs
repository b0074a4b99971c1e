//! Gemma 4, whose layers with no window have larger heads.
//!
//! E2B and E4B have an embedding for each layer, and last layers that read the keys and values of earlier ones. In
//! 12B, 26B-A4B and 31B, a layer with no window takes its values from `k_proj`. 26B-A4B has experts beside each MLP.

use layerdiff_core::{Op, Rope, RopeScaling};

use super::forward::{Family, Forward};
use super::gemma::{self, GEMMA3, LOGIT_CAP};
use super::settings::{self, Defaults, SLIDING};
use crate::components::{
    Builder, CommonSettings, ExpertModules, Experts, LayerPath, SelfAttention, input_of,
};
use crate::config::Config;
use crate::{NodeId, Result};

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

struct Gemma4 {
    layers: Vec<Gemma4Layer>,
    /// The width of each layer's own embedding, or 0 if it has none.
    per_layer_width: usize,
    experts: Option<Experts>,
    logit_cap: Option<f64>,
}

struct Gemma4Layer {
    attention: SelfAttention,
    /// The earlier layer whose keys and values it reads. That one has its own, of the same sizes.
    kv_layer: Option<usize>,
    /// Whether it has no `v_proj`, and takes its values from `k_proj`.
    values_from_keys: bool,
    intermediate: usize,
}

impl Forward for Gemma4 {
    fn forward(&self, graph: &mut Builder) -> Result<()> {
        let (mut x, table) = graph.embedding(Some((graph.common.hidden as f64).sqrt()))?;
        // That embedding has slices for all layers, even if the model was cut short.
        let (all, width) = (self.layers.len(), self.per_layer_width);
        let per_layer_inputs = (width > 0).then(|| graph.per_layer_inputs(x, all, width)).transpose()?;
        for index in 0..graph.common.layers {
            let layer = LayerPath(index);
            let normed = graph.input_norm(layer, x)?;
            let branch = self.attention(graph, &layer.child("self_attn"), index, normed)?;
            let branch = graph.norm(&layer.child("post_attention_layernorm"), branch)?;

            let [mut sum, normed] = graph.add_and_norm(layer, "pre_feedforward_layernorm", [x, branch])?;
            let mut branch = graph.mlp(&layer.child("mlp"), None, self.layers[index].intermediate, normed)?;
            if let Some(experts) = &self.experts {
                branch = add_experts(graph, layer, experts, [sum, branch])?;
            }
            branch = graph.norm(&layer.child("post_feedforward_layernorm"), branch)?;

            if let Some(inputs) = per_layer_inputs {
                sum = graph.op(&input_of(&layer.child("per_layer_input_gate")), Op::Add, &[sum, branch]);
                branch = graph.per_layer_branch(index, sum, inputs, width)?;
            }
            sum = graph.op(&input_of(&layer.child("layer_scalar")), Op::Add, &[sum, branch]);
            let scalar = graph.stored((&layer.module(), "factor"), &layer.child("layer_scalar"), &[1])?[0];
            x = graph.end_layer(layer, Op::Scale(scalar.into()), &[sum])?;
        }
        graph.head(x, table, self.logit_cap)
    }

    fn attention(&self, graph: &mut Builder, module: &str, index: usize, x: NodeId) -> Result<NodeId> {
        let &Gemma4Layer { ref attention, kv_layer, values_from_keys, .. } = &self.layers[index];
        let path = |child: &str| format!("{module}.{child}");
        let q = attention.queries(graph, module, x)?;
        let ([q, k], v) = if let Some(owner) = kv_layer {
            let [k, v] = [1, 2]
                .map(|input| graph.inputs_of(&input_of(&LayerPath(owner).child("self_attn.o_proj")))[input]);
            // Published checkpoints hold these in every layer.
            ["k_proj", "v_proj", "k_norm"].iter().for_each(|child| graph.discard(&path(child)));
            let q = graph.head_norm(&path("q_norm"), q, attention.rope.head_dim)?;
            ([graph.op(&path("q_rope"), Op::Rope(attention.rope.clone()), &[q]), k], v)
        } else {
            let k = attention.kv(graph, module, "k_proj", x)?;
            let v = if values_from_keys { k } else { attention.kv(graph, module, "v_proj", x)? };
            let qk = attention.norm_heads(graph, module, [q, k])?;
            let v = graph.unweighted_norm(&path("v_norm"), v, attention.rope.head_dim);
            (attention.rotate(graph, module, qk), v)
        };
        attention.output(graph, module, attention.op(), &[q, k, v])
    }
}

/// The experts read the residual `x` through norms of their own. Gives their result plus that of the `dense` MLP.
fn add_experts(
    graph: &mut Builder,
    layer: LayerPath,
    experts: &Experts,
    [x, dense]: [NodeId; 2],
) -> Result<NodeId> {
    let dense = graph.norm(&layer.child("post_feedforward_layernorm_1"), dense)?;
    let [ids, weights] = graph.scaled_router(&layer.child("router"), experts, x)?;
    let normed = graph.norm(&layer.child("pre_feedforward_layernorm_2"), x)?;
    let (summed, stacked) = (&layer.child("experts"), &layer.child("experts.switch_glu"));
    let modules = ExpertModules { parent: None, summed, stacked };
    let routed = graph.chosen_experts(&modules, experts, [normed, ids, weights])?;
    let routed = graph.norm(&layer.child("post_feedforward_layernorm_2"), routed)?;
    Ok(graph.op(&input_of(&layer.child("post_feedforward_layernorm")), Op::Add, &[dense, routed]))
}

pub fn read(config: &Config) -> Result<Family> {
    let (common, mut gemma) = read_layers(config, 512)?;
    gemma.per_layer_width = config.whole("hidden_size_per_layer_input", 0, i32::MAX as u64)?.unwrap_or(256);
    if config.flag("enable_moe_block")? == Some(true) {
        let count = config.required("num_experts", Config::size)?;
        let chosen = settings::chosen_experts(config, "top_k_experts", count, None)?;
        let intermediate = config.required("moe_intermediate_size", Config::size)?;
        gemma.experts = Some(Experts { count, chosen, intermediate, renormalise: true, shared: None });
    }
    Ok(Family::new(common, gemma))
}

/// The 12B model's type, which has neither experts nor an embedding for each layer.
pub fn read_unified(config: &Config) -> Result<Family> {
    read_layers(config, 1024).map(|(common, gemma)| Family::new(common, gemma))
}

fn read_layers(config: &Config, default_window: usize) -> Result<(CommonSettings, Gemma4)> {
    // Only the tokens of an image see each other.
    config.refuse_unless(BIDIRECTIONAL, &"vision".into())?;
    // Engines disagree on the older spelling of RoPE's settings, unless the newer one overrides it.
    config.refuse_unless("rope_scaling", &().into())?;
    if config.value("rope_parameters").is_none() {
        ["rope_theta", "rope_local_base_freq"]
            .iter()
            .try_for_each(|key| config.refuse_unless(key, &().into()))?;
    }

    let (common, usual) = settings::common(config, &DEFAULTS)?;
    let (logit_cap, window) =
        (config.positive(LOGIT_CAP)?, config.size("sliding_window")?.unwrap_or(default_window));
    let slides = settings::local_layers(config, common.layers, SLIDING, |layer| (layer + 1) % 6 != 0)?;
    let (k_eq_v, mut layers) = (config.flag("attention_k_eq_v")?.unwrap_or(false), Vec::new());
    for (index, slides) in slides.into_iter().enumerate() {
        // transformers makes the last layer a full one, whatever its type.
        let slides = slides && index + 1 < common.layers;
        let mut attention = SelfAttention { window: slides.then_some(window), scale: 1.0, ..usual.clone() };
        let values_from_keys = k_eq_v && !slides;
        let head_dim;
        (attention.kv_heads, head_dim) = heads(config, index, &attention, values_from_keys)?;
        attention.rope = match (slides, config.value("rope_parameters")) {
            (true, _) => Rope { head_dim, rotary_dim: head_dim, ..attention.rope },
            (false, Some(_)) => gemma::global_rope(config, head_dim)?,
            (false, None) => {
                Rope::whole(head_dim, 1e6, RopeScaling::Proportional { factor: 1.0, pairs: head_dim / 8 })
            }
        };
        let intermediate = common.intermediate;
        layers.push(Gemma4Layer { attention, kv_layer: None, values_from_keys, intermediate });
    }
    share_caches(config, &mut layers)?;
    Ok((common, Gemma4 { layers, per_layer_width: 0, experts: None, logit_cap }))
}

/// A layer's number of KV heads and their size, in either spelling. `usual` has those of most layers.
fn heads(
    config: &Config,
    layer: usize,
    usual: &SelfAttention,
    values_from_keys: bool,
) -> Result<(usize, usize)> {
    let kv_heads = |config: &Config, key| match config.value(key) {
        Some(_) => settings::kv_heads(config, key, usual.heads, None),
        None => Ok(usual.kv_heads),
    };
    let unchanged = (usual.kv_heads, usual.rope.head_dim);
    let Some(overrides) = config.object(OVERRIDES)? else {
        if usual.window.is_some() {
            return Ok(unchanged);
        }
        let own = values_from_keys.then(|| kv_heads(config, "num_global_key_value_heads")).transpose()?;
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
fn share_caches(config: &Config, layers: &mut [Gemma4Layer]) -> Result<()> {
    let shared = config.whole(SHARED, 0, layers.len() as u64 - 1)?.unwrap_or(0);
    let widening = if config.flag("use_double_wide_mlp")?.unwrap_or(false) { 2 } else { 1 };
    let (owners, readers) = layers.split_at_mut(layers.len() - shared);
    for reader in readers {
        let kind =
            |attention: &SelfAttention| (attention.window, attention.kv_heads, attention.rope.head_dim);
        let owner = owners.iter().rposition(|owner| kind(&owner.attention) == kind(&reader.attention));
        let unowned = || config.invalid(SHARED, "small enough that a layer of each type keeps its own cache");
        reader.kv_layer = Some(owner.ok_or_else(unowned)?);
        reader.intermediate *= widening;
    }
    Ok(())
}
