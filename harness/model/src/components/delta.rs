//! A layer's `linear_attn`: a causal convolution, the gated delta rule and a gated norm.

use layerdiff_core::{Activation, Conv, Factors, GatedDelta, Op, RmsNorm};
use serde_json::json;

use super::builder::{Builder, grouped_columns, input_of, unscaled};
use crate::checkpoint::reordered;
use crate::{NodeId, Result, origins};

/// The sizes of linear attention. `key_heads` divides `value_heads`, and there are at least 2 `taps`.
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

impl Builder {
    pub fn linear_attention(
        &mut self,
        module: &str,
        settings: &LinearAttention,
        x: NodeId,
    ) -> Result<NodeId> {
        let &LinearAttention { key_heads, value_heads, key_dim, value_dim, taps, .. } = settings;
        let path = |child: &str| format!("{module}.{child}");
        let [qkv, z, b, a] = settings.project(self, module, x)?;

        let channels = self.width(qkv);
        let shape = if self.has_shifted_norms { [channels, taps, 1] } else { [channels, 1, taps] };
        let stored = self.stored((&path("conv1d"), "weight"), &path("conv1d.weight"), &shape)?;
        let by_tap = origins::run(0, &[taps, channels], &[1, taps]);
        let reshaped =
            |stored| json!({ "reshape": [taps, channels], "of": { "take": by_tap, "of": stored } });
        self.origins.change(&path("conv1d"), "weight", reshaped);
        let weight =
            (0..stored.len()).map(|index| stored[index % channels * taps + index / channels]).collect();
        let convolved = self.op(&path("conv1d"), Op::Conv(Conv { weight, taps }), &[qkv]);
        let qkv = self.op(&path("conv_act"), Op::Activation(Activation::Silu), &[convolved]);

        let tap = input_of(&path("norm"));
        // GGUF stores `A`, which is −exp(A_log).
        let rate = if self.checkpoint.has(&path("A")) {
            self.checkpoint.vector(&path("A"), value_heads)?.iter().map(|a| -a).collect()
        } else {
            self.stored((&tap, "rate"), &path("A_log"), &[value_heads])?.iter().map(|log| log.exp()).collect()
        };
        self.origins.change(&tap, "rate", |log| json!({ "function": "exp", "of": [log] }));
        let bias = self.stored((&tap, "bias"), &path("dt_bias"), &[value_heads])?;
        let rule = Op::GatedDelta(GatedDelta { key_heads, key_dim, value_dim, rate, bias });
        let attended = self.op(&tap, rule, &[qkv, b, a]);

        // Unlike the model's other norms, this one never adds 1 to its weight.
        let norm = RmsNorm {
            weight: self.stored((&path("norm.ungated"), "weight"), &path("norm.weight"), &[value_dim])?,
            eps: self.common.eps,
        };
        let normed = self.op(&path("norm.ungated"), Op::RmsNorm(norm), &[attended]);
        let gate = self.op(&path("norm.gate"), Op::Activation(Activation::Silu), &[z]);
        let gated = self.op(&path("norm"), Op::Mul, &[gate, normed]);
        let output = self.linear(&path("out_proj"), gated, self.common.hidden, false)?;
        Ok(self.returns(module, output))
    }
}

impl LinearAttention {
    /// The tensors `qkv`, `z`, `b` and `a`.
    fn project(&self, graph: &mut Builder, module: &str, x: NodeId) -> Result<[NodeId; 4]> {
        let (heads, groups) = (self.value_heads, self.key_heads);
        let (keys, values) = (groups * self.key_dim, heads * self.value_dim);
        let path = |part: &str| format!("{module}.in_proj_{part}");
        let project =
            |graph: &mut Builder, part, outputs| graph.within(module).linear(&path(part), x, outputs, false);
        if !self.is_fused {
            return Ok([
                project(graph, "qkv", 2 * keys + values)?,
                project(graph, "z", values)?,
                project(graph, "b", heads)?,
                project(graph, "a", heads)?,
            ]);
        }
        let qkvz = if graph.checkpoint.has(&path("qkv.weight")) {
            // GGUF stores the parts apart, each in a format of its own.
            let hidden = graph.width(x);
            let qkv = graph.checkpoint.matrix(&path("qkv"), 2 * keys + values, hidden)?;
            let z = graph.checkpoint.matrix(&path("z"), values, hidden)?;
            let columns = self.fused_columns();
            let mut order = Vec::from_iter(0..columns.len());
            order.sort_by_key(|&row| columns[row]);
            let (tap, weight) = (path("qkvz"), reordered(&[qkv, z], &order));
            let scales = [graph.output_scales(&path("qkv"), 1)?, graph.output_scales(&path("z"), 1)?];
            if scales == [None, None] {
                graph.within(module).tied_linear(&tap, x, weight)
            } else {
                let scales = scales.map(|scale| scale.map_or(1.0, |scale| scale[0]));
                let by_column =
                    order.iter().map(|&row| scales[usize::from(row >= 2 * keys + values)]).collect();
                let product = graph.within(module).within(&tap).tied_linear(&unscaled(&tap), x, weight);
                graph.op(&tap, Op::Rescale(Factors::Columns(by_column)), &[product])
            }
        } else {
            project(graph, "qkvz", 2 * keys + 2 * values)?
        };
        let (ba, columns, gates) = (project(graph, "ba", 2 * heads)?, self.fused_columns(), heads / groups);
        let (qkv, z) = columns.split_at(2 * keys + values);
        Ok([
            graph.op(&path("qkv"), Op::Select(qkv.into()), &[qkvz]),
            graph.op(&path("z"), Op::Select(z.into()), &[qkvz]),
            graph.split(&path("b"), ba, groups, 0..gates),
            graph.split(&path("a"), ba, groups, gates..2 * gates),
        ])
    }

    /// The columns of `in_proj_qkvz` that hold all of q, then all of k, of v and of z.
    fn fused_columns(&self) -> Vec<usize> {
        let (k, v) = (self.key_dim, self.value_heads / self.key_heads * self.value_dim);
        let parts = [0..k, k..2 * k, 2 * k..2 * k + v, 2 * k + v..2 * (k + v)];
        parts.into_iter().flat_map(|part| grouped_columns(self.key_heads, 2 * (k + v), part)).collect()
    }
}
