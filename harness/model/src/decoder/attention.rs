//! A layer's `self_attn`.

use layerdiff_core::{Activation, Attention, Factors, Op, Rope};

use super::Decoder;
use crate::builder::{Builder, input_of};
use crate::{ModelError, NodeId};

/// `kv_heads` divides `heads`.
#[derive(Clone)]
pub struct SelfAttention {
    pub heads: usize,
    pub kv_heads: usize,
    pub rope: Rope,
    pub scale: f64,
    pub window: Option<usize>,
    pub soft_cap: Option<f64>,
    /// The earlier layer whose keys and values it reads. That one has its own, of the same sizes.
    pub kv_layer: Option<usize>,
    /// Whether it has no `v_proj`, and takes its values from `k_proj`.
    pub values_from_keys: bool,
    /// Multiplies the queries after RoPE.
    pub query_scale: Option<Factors>,
}

impl Decoder {
    /// Gives the module's output, and its keys and values if it has its own.
    pub fn attention(
        &self,
        graph: &mut Builder,
        module: &str,
        settings: &SelfAttention,
        x: NodeId,
        caches: &[Option<[NodeId; 2]>],
    ) -> Result<(NodeId, Option<[NodeId; 2]>), ModelError> {
        let &SelfAttention { heads, kv_heads, ref rope, scale, window, soft_cap, kv_layer, .. } = settings;
        let (head_dim, extras) = (rope.head_dim, self.extras);
        let path = |child: &str| format!("{module}.{child}");
        let shared = kv_layer.and_then(|layer| caches[layer]);
        let mut project =
            |child, heads| graph.within(module).linear(&path(child), x, heads * head_dim, self.biases.qkv);
        let projected = project("q_proj", if extras.attention_gate { 2 * heads } else { heads })?;
        let [mut k, mut v] = match shared {
            Some(cache) => cache,
            None if settings.values_from_keys => [project("k_proj", kv_heads)?; 2],
            None => [project("k_proj", kv_heads)?, project("v_proj", kv_heads)?],
        };
        let mut q = projected;
        if extras.attention_gate {
            q = graph.split(&input_of(&path("q_norm")), projected, heads, 0..head_dim);
        }
        if extras.head_norms {
            q = graph.norm(&path("q_norm"), q, head_dim, self.norm)?;
        }
        if extras.head_norms && shared.is_none() {
            k = graph.norm(&path("k_norm"), k, head_dim, self.norm)?;
        }
        if extras.value_norm && shared.is_none() {
            v = graph.unweighted_norm(&path("v_norm"), v, head_dim, self.norm);
        }
        q = graph.op(&path("q_rope"), Op::Rope(rope.clone()), &[q]);
        if shared.is_none() {
            k = graph.op(&path("k_rope"), Op::Rope(rope.clone()), &[k]);
        } else {
            // Published checkpoints hold these in every layer.
            ["k_proj", "v_proj", "k_norm"].iter().for_each(|child| graph.checkpoint.discard(&path(child)));
        }
        if let Some(factors) = &settings.query_scale {
            q = graph.op(&path("q_scaled"), Op::Rescale(factors.clone()), &[q]);
        }

        let attention = Op::Attention(Attention { heads, kv_heads, head_dim, scale, window, soft_cap });
        let result = input_of(&path("o_proj"));
        let attended = if extras.attention_gate {
            let attended = graph.op(&path("ungated"), attention, &[q, k, v]);
            let gate = graph.split(&input_of(&path("gate")), projected, heads, head_dim..2 * head_dim);
            let gate = graph.op(&path("gate"), Op::Activation(Activation::Sigmoid), &[gate]);
            graph.op(&result, Op::Mul, &[gate, attended])
        } else {
            graph.op(&result, attention, &[q, k, v])
        };
        let output = graph.linear(&path("o_proj"), attended, self.hidden, self.biases.output)?;
        Ok((graph.returns(module, output), shared.is_none().then_some([k, v])))
    }
}
