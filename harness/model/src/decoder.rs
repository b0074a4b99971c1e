//! The pre-norm decoder that Llama, Mistral and Qwen share: attention and a gated MLP in each layer.

use layerdiff_core::{Activation, Attention, Op, Rope};

use crate::builder::{Builder, input_of};
use crate::checkpoint::Checkpoint;
use crate::{Graph, ModelError, NodeId};

const EMBEDDING: &str = "model.embed_tokens";
const FINAL_NORM: &str = "model.norm";
const HEAD: &str = "lm_head";

/// Which projections add a bias.
#[derive(Clone, Copy, Default)]
pub struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub mlp: bool,
}

/// Everything but the weights. `kv_heads` divides `heads`, and the RoPE's head is even.
pub struct Decoder {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub rope: Rope,
    pub eps: f64,
    pub activation: Activation,
    pub tied_head: bool,
    pub biases: Biases,
    /// Whether each query and key head is normed before RoPE.
    pub head_norms: bool,
    /// One for each layer.
    pub windows: Vec<Option<usize>>,
}

impl Decoder {
    pub fn graph(&self, checkpoint: Checkpoint) -> Result<Graph, ModelError> {
        let mut graph = Builder::new(checkpoint);
        let table = graph.checkpoint.matrix(EMBEDDING, self.vocabulary, self.hidden)?;
        let mut x = graph.op(EMBEDDING, Op::Embed(table.clone()), &[]);
        graph.end_block(None, &[EMBEDDING])?;

        for index in 0..self.windows.len() {
            x = self.layer(&mut graph, index, x)?;
        }

        let normed = graph.norm(FINAL_NORM, x, self.hidden, self.eps)?;
        graph.returns("model", normed);
        // transformers uses a stored head even where the config ties it.
        let logits = if self.tied_head && !graph.checkpoint.has(&format!("{HEAD}.weight")) {
            graph.tied_linear(HEAD, normed, table)
        } else {
            graph.linear(HEAD, normed, self.vocabulary, false)?
        };
        graph.returns("logits", logits);
        graph.end_block(None, &[FINAL_NORM, HEAD])?;
        Ok(graph.finish(self.vocabulary))
    }

    fn layer(&self, graph: &mut Builder, index: usize, x: NodeId) -> Result<NodeId, ModelError> {
        let layer = format!("model.layers.{index}");
        let normed =
            graph.within(&layer).norm(&format!("{layer}.input_layernorm"), x, self.hidden, self.eps)?;
        let attended = self.attention(graph, &format!("{layer}.self_attn"), normed, self.windows[index])?;
        let second_norm = format!("{layer}.post_attention_layernorm");
        let x = graph.within(&layer).op(&input_of(&second_norm), Op::Add, &[x, attended]);

        let normed = graph.norm(&second_norm, x, self.hidden, self.eps)?;
        let mixed = self.mlp(graph, &format!("{layer}.mlp"), normed)?;
        let x = graph.op(&layer, Op::Add, &[x, mixed]);
        graph.end_block(Some(index), &[&layer])?;
        Ok(x)
    }

    fn attention(
        &self,
        graph: &mut Builder,
        module: &str,
        x: NodeId,
        window: Option<usize>,
    ) -> Result<NodeId, ModelError> {
        let &Self { heads, kv_heads, rope: Rope { head_dim, .. }, .. } = self;
        let path = |child: &str| format!("{module}.{child}");
        let mut project =
            |child, heads| graph.within(module).linear(&path(child), x, heads * head_dim, self.biases.qkv);
        let (mut q, mut k, v) =
            (project("q_proj", heads)?, project("k_proj", kv_heads)?, project("v_proj", kv_heads)?);
        if self.head_norms {
            q = graph.norm(&path("q_norm"), q, head_dim, self.eps)?;
            k = graph.norm(&path("k_norm"), k, head_dim, self.eps)?;
        }
        let q = graph.op(&path("q_rope"), Op::Rope(self.rope.clone()), &[q]);
        let k = graph.op(&path("k_rope"), Op::Rope(self.rope.clone()), &[k]);
        let attention =
            Attention { heads, kv_heads, head_dim, scale: 1.0 / (head_dim as f64).sqrt(), window };
        let attended = graph.op(&input_of(&path("o_proj")), Op::Attention(attention), &[q, k, v]);
        let output = graph.linear(&path("o_proj"), attended, self.hidden, self.biases.output)?;
        Ok(graph.returns(module, output))
    }

    fn mlp(&self, graph: &mut Builder, module: &str, x: NodeId) -> Result<NodeId, ModelError> {
        let path = |child: &str| format!("{module}.{child}");
        let gate = graph.within(module).linear(&path("gate_proj"), x, self.intermediate, self.biases.mlp)?;
        let gate = graph.module(&path("act_fn"), Op::Activation(self.activation), gate);
        let up = graph.within(module).linear(&path("up_proj"), x, self.intermediate, self.biases.mlp)?;
        let gated = graph.op(&input_of(&path("down_proj")), Op::Mul, &[gate, up]);
        let output = graph.linear(&path("down_proj"), gated, self.hidden, self.biases.mlp)?;
        Ok(graph.returns(module, output))
    }
}
