//! The parts of a layer's `self_attn`, which is the `module` that each of them takes.

use layerdiff_core::{Attention, Op, Rope};

use super::builder::{Builder, input_of};
use crate::{NodeId, Result};

/// The settings of grouped-query attention with RoPE. `kv_heads` divides `heads`.
#[derive(Clone)]
pub struct SelfAttention {
    pub heads: usize,
    pub kv_heads: usize,
    /// It also has the size of a head.
    pub rope: Rope,
    pub scale: f64,
    pub window: Option<usize>,
    pub soft_cap: Option<f64>,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

impl SelfAttention {
    /// A copy for each layer, with that layer's window.
    pub fn with_windows(&self, windows: impl IntoIterator<Item = Option<usize>>) -> Vec<Self> {
        windows.into_iter().map(|window| Self { window, ..self.clone() }).collect()
    }

    /// Projects the module's input `x` to this many `heads`, through its `child`.
    pub fn project(
        &self,
        graph: &mut Builder,
        module: &str,
        child: &str,
        heads: usize,
        x: NodeId,
    ) -> Result<NodeId> {
        graph.within(module).linear(
            &format!("{module}.{child}"),
            x,
            heads * self.rope.head_dim,
            self.qkv_bias,
        )
    }

    /// The queries, keys and values.
    pub fn qkv(&self, graph: &mut Builder, module: &str, x: NodeId) -> Result<[NodeId; 3]> {
        let mut project = |child, heads| self.project(graph, module, child, heads, x);
        Ok([
            project("q_proj", self.heads)?,
            project("k_proj", self.kv_heads)?,
            project("v_proj", self.kv_heads)?,
        ])
    }

    /// Norms each head of the queries and of the keys.
    pub fn norm_heads(&self, graph: &mut Builder, module: &str, [q, k]: [NodeId; 2]) -> Result<[NodeId; 2]> {
        let mut norm = |child, x| graph.head_norm(&format!("{module}.{child}"), x, self.rope.head_dim);
        Ok([norm("q_norm", q)?, norm("k_norm", k)?])
    }

    /// Applies RoPE to the queries and to the keys.
    pub fn rotate(&self, graph: &mut Builder, module: &str, [q, k]: [NodeId; 2]) -> [NodeId; 2] {
        [("q_rope", q), ("k_rope", k)]
            .map(|(tap, x)| graph.op(&format!("{module}.{tap}"), Op::Rope(self.rope.clone()), &[x]))
    }

    /// Attention itself, of inputs `q`, `k` and `v`.
    pub fn op(&self) -> Op {
        let &Self { heads, kv_heads, scale, window, soft_cap, .. } = self;
        Op::Attention(Attention { heads, kv_heads, head_dim: self.rope.head_dim, scale, window, soft_cap })
    }

    /// Ends the module: appends the `op` that gives the input of `o_proj`, and then that projection.
    pub fn output(&self, graph: &mut Builder, module: &str, op: Op, inputs: &[NodeId]) -> Result<NodeId> {
        let projection = format!("{module}.o_proj");
        let x = graph.op(&input_of(&projection), op, inputs);
        let output = graph.linear(&projection, x, graph.common.hidden, self.output_bias)?;
        Ok(graph.returns(module, output))
    }
}
