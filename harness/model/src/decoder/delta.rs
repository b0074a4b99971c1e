//! A layer's `linear_attn`: a causal convolution, the gated delta rule and a gated norm.

use layerdiff_core::{Activation, Conv, GatedDelta, Op, RmsNorm};

use super::Decoder;
use crate::builder::{Builder, input_of};
use crate::checkpoint::Checkpoint;
use crate::{ModelError, NodeId};

/// `key_heads` divides `value_heads`, and there are at least 2 `taps`.
#[derive(Clone, Copy)]
pub struct LinearAttention {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
    /// Whether there are two projections, each grouped by key head, and not four.
    pub is_fused: bool,
}

/// MLX's conversion makes a convolution `[channels, taps, 1]`, and adds the 1 of `1 + w` to the norms' weights.
pub(super) fn is_converted_by_mlx(checkpoint: &Checkpoint) -> bool {
    let mut convolutions = checkpoint.names().filter(|name| name.ends_with(".linear_attn.conv1d.weight"));
    convolutions.any(|name| matches!(checkpoint.shape(name), Some([_, _, 1])))
}

impl Decoder {
    pub(super) fn linear_attention(
        &self,
        graph: &mut Builder,
        module: &str,
        settings: &LinearAttention,
        x: NodeId,
    ) -> Result<NodeId, ModelError> {
        let &LinearAttention { key_heads, value_heads, key_dim, value_dim, taps, .. } = settings;
        let path = |child: &str| format!("{module}.{child}");
        let [qkv, z, b, a] = settings.project(graph, module, x)?;

        let channels = graph.width(qkv);
        let shape =
            if is_converted_by_mlx(&graph.checkpoint) { [channels, taps, 1] } else { [channels, 1, taps] };
        let stored = graph.checkpoint.floats(&path("conv1d.weight"), &shape)?;
        let weight =
            (0..stored.len()).map(|index| stored[index % channels * taps + index / channels]).collect();
        let convolved = graph.op(&path("conv1d"), Op::Conv(Conv { weight, taps }), &[qkv]);
        let qkv = graph.op(&path("conv_act"), Op::Activation(Activation::Silu), &[convolved]);

        let rate =
            graph.checkpoint.vector(&path("A_log"), value_heads)?.iter().map(|log| log.exp()).collect();
        let bias = graph.checkpoint.vector(&path("dt_bias"), value_heads)?;
        let rule = Op::GatedDelta(GatedDelta { key_heads, key_dim, value_dim, rate, bias });
        let attended = graph.op(&input_of(&path("norm")), rule, &[qkv, b, a]);

        // Unlike the model's other norms, this one never adds 1 to its weight.
        let norm =
            RmsNorm { weight: graph.checkpoint.vector(&path("norm.weight"), value_dim)?, eps: self.norm.eps };
        let normed = graph.op(&path("norm.ungated"), Op::RmsNorm(norm), &[attended]);
        let gate = graph.op(&path("norm.gate"), Op::Activation(Activation::Silu), &[z]);
        let gated = graph.op(&path("norm"), Op::Mul, &[gate, normed]);
        let output = graph.linear(&path("out_proj"), gated, self.hidden, false)?;
        Ok(graph.returns(module, output))
    }
}

impl LinearAttention {
    /// The tensors `qkv`, `z`, `b` and `a`.
    fn project(&self, graph: &mut Builder, module: &str, x: NodeId) -> Result<[NodeId; 4], ModelError> {
        let (heads, groups) = (self.value_heads, self.key_heads);
        let (keys, values) = (groups * self.key_dim, heads * self.value_dim);
        let path = |part: &str| format!("{module}.in_proj_{part}");
        let mut project = |part, outputs| graph.within(module).linear(&path(part), x, outputs, false);
        if !self.is_fused {
            return Ok([
                project("qkv", 2 * keys + values)?,
                project("z", values)?,
                project("b", heads)?,
                project("a", heads)?,
            ]);
        }
        let (qkvz, ba) = (project("qkvz", 2 * keys + 2 * values)?, project("ba", 2 * heads)?);
        let (k, v, gates) = (self.key_dim, values / groups, heads / groups);
        let columns =
            [0..k, k..2 * k, 2 * k..2 * k + v].into_iter().flat_map(|part| graph.columns(qkvz, groups, part));
        let select = Op::Select(columns.collect());
        Ok([
            graph.op(&path("qkv"), select, &[qkvz]),
            graph.split(&path("z"), qkvz, groups, 2 * k + v..2 * k + 2 * v),
            graph.split(&path("b"), ba, groups, 0..gates),
            graph.split(&path("a"), ba, groups, gates..2 * gates),
        ])
    }
}
