//! The residual stream: the embedding that starts it, the layers' norms and sums on it, and the head that ends it.

use layerdiff_core::{Op, Weight};

use super::builder::{Builder, input_of};
use super::experts::Experts;
use crate::{NodeId, Result};

pub const EMBEDDING: &str = "model.embed_tokens";
const FINAL_NORM: &str = "model.norm";
const HEAD: &str = "lm_head";

/// The module of the decoder layer with this index.
#[derive(Clone, Copy)]
pub struct LayerPath(pub usize);

impl LayerPath {
    pub fn module(self) -> String {
        format!("model.layers.{}", self.0)
    }

    pub fn child(self, child: &str) -> String {
        format!("{}.{child}", self.module())
    }
}

impl Builder {
    /// Looks the tokens up, and perhaps scales the result. It also gives the table, for a head that is tied to it.
    pub fn embedding(&mut self, scale: Option<f64>) -> Result<(NodeId, Weight)> {
        let table = self.checkpoint.matrix(EMBEDDING, self.common.vocabulary, self.common.hidden)?;
        let x = self.op(EMBEDDING, Op::Embed(table.clone()), &[]);
        let x = scale.map_or(x, |scale| self.op(&input_of(&LayerPath(0).module()), Op::Scale(scale), &[x]));
        self.end_block(None, &[EMBEDDING])?;
        Ok((x, table))
    }

    /// Starts a layer with the norm of its input `x`.
    pub fn input_norm(&mut self, layer: LayerPath, x: NodeId) -> Result<NodeId> {
        self.within(&layer.module()).norm(&layer.child("input_layernorm"), x)
    }

    /// Adds a `branch` to the layer's input `x`. Gives the sum, and what the layer's child `norm` makes of it.
    pub fn add_and_norm(
        &mut self,
        layer: LayerPath,
        norm: &str,
        [x, branch]: [NodeId; 2],
    ) -> Result<[NodeId; 2]> {
        let sum = self.within(&layer.module()).op(&input_of(&layer.child(norm)), Op::Add, &[x, branch]);
        Ok([sum, self.norm(&layer.child(norm), sum)?])
    }

    /// The usual second half of a layer, which gives its output. It adds the attention's `branch` to the layer's input
    /// `x`, and then adds what the `experts`, or else a gated MLP, make of the normed sum.
    pub fn add_and_feed_forward(
        &mut self,
        layer: LayerPath,
        experts: Option<&Experts>,
        [x, branch]: [NodeId; 2],
    ) -> Result<NodeId> {
        let [sum, normed] = self.add_and_norm(layer, "post_attention_layernorm", [x, branch])?;
        let branch = match experts {
            Some(experts) => self.experts(&layer.child("mlp"), experts, normed)?,
            None => self.mlp(&layer.child("mlp"), None, self.common.intermediate, normed)?,
        };
        self.end_layer(layer, Op::Add, &[sum, branch])
    }

    /// Appends the op that gives a layer's output.
    pub fn end_layer(&mut self, layer: LayerPath, op: Op, inputs: &[NodeId]) -> Result<NodeId> {
        let output = self.op(&layer.module(), op, inputs);
        self.end_block(Some(layer.0), &[&layer.module()]).map(|()| output)
    }

    /// The final norm and the logits, which may have a soft `cap`. `table` is the embedding's.
    pub fn head(&mut self, x: NodeId, table: Weight, cap: Option<f64>) -> Result<()> {
        let normed = self.norm(FINAL_NORM, x)?;
        self.returns("model", normed);
        // transformers uses a stored head even where the config ties it.
        let logits = if self.common.tied_head && !self.checkpoint.has(&format!("{HEAD}.weight")) {
            self.tied_linear(HEAD, normed, table)
        } else {
            self.linear(HEAD, normed, self.common.vocabulary, false)?
        };
        let logits = match cap {
            Some(cap) => self.op("logits", Op::SoftCap(cap), &[logits]),
            None => self.returns("logits", logits),
        };
        // MLX wraps the text model of a multimodal checkpoint in a module of this name.
        self.returns("language_model", logits);
        self.end_block(None, &[FINAL_NORM, HEAD])
    }
}
