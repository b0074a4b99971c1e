//! The parts of a layer's `self_attn`, which is the `module` that each of them takes.

use layerdiff_core::{Attention, Factors, Op, Rope};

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
    /// Whether each query and key head is normed before RoPE.
    pub head_norms: bool,
    /// Multiplies the queries after RoPE.
    pub query_scale: Option<Factors>,
}

impl SelfAttention {
    /// With none of the options.
    pub fn new(heads: usize, kv_heads: usize, rope: Rope) -> Self {
        let scale = 1.0 / (rope.head_dim as f64).sqrt();
        Self {
            heads,
            kv_heads,
            rope,
            scale,
            window: None,
            soft_cap: None,
            qkv_bias: false,
            output_bias: false,
            head_norms: false,
            query_scale: None,
        }
    }

    /// A copy for each layer, with that layer's window.
    pub fn with_windows(&self, windows: impl IntoIterator<Item = Option<usize>>) -> Vec<Self> {
        windows.into_iter().map(|window| Self { window, ..self.clone() }).collect()
    }

    /// The whole module in its usual form. A family with another form puts it together from the parts below.
    pub fn append(&self, graph: &mut Builder, module: &str, x: NodeId) -> Result<NodeId> {
        let [q, k, v] = self.qkv(graph, module, x)?;
        let qk = if self.head_norms { self.norm_heads(graph, module, [q, k])? } else { [q, k] };
        let [mut q, k] = self.rotate(graph, module, qk);
        if let Some(factors) = &self.query_scale {
            q = graph.op(&format!("{module}.q_scaled"), Op::Rescale(factors.clone()), &[q]);
        }
        self.output(graph, module, self.op(), &[q, k, v])
    }

    /// Projects the module's input `x` to the queries.
    pub fn queries(&self, graph: &mut Builder, module: &str, x: NodeId) -> Result<NodeId> {
        let outputs = self.heads * self.rope.head_dim;
        graph.within(module).linear(&format!("{module}.q_proj"), x, outputs, self.qkv_bias)
    }

    /// Projects it to the keys or to the values, through the module's `child`.
    pub fn kv(&self, graph: &mut Builder, module: &str, child: &str, x: NodeId) -> Result<NodeId> {
        let outputs = self.kv_heads * self.rope.head_dim;
        graph.within(module).linear(&format!("{module}.{child}"), x, outputs, self.qkv_bias)
    }

    /// The queries, keys and values.
    pub fn qkv(&self, graph: &mut Builder, module: &str, x: NodeId) -> Result<[NodeId; 3]> {
        let q = self.queries(graph, module, x)?;
        Ok([q, self.kv(graph, module, "k_proj", x)?, self.kv(graph, module, "v_proj", x)?])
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
