//! Gemma 4's second embedding, of which each layer gets a slice.

use std::f64::consts::FRAC_1_SQRT_2;

use layerdiff_core::Op;

use super::Decoder;
use crate::builder::{Builder, input_of};
use crate::{ModelError, NodeId};

const TABLE: &str = "model.embed_tokens_per_layer";
const PROJECTION: &str = "model.per_layer_model_projection";
const NORM: &str = "model.per_layer_projection_norm";
const INPUTS: &str = "model.per_layer_inputs";

/// The sizes of that embedding.
#[derive(Clone, Copy)]
pub struct PerLayerInput {
    /// Of one layer's slice.
    pub width: usize,
    /// The layers that it has slices for, which are more than the model's if that was cut short.
    pub layers: usize,
}

impl Decoder {
    /// A block that mixes a lookup with a projection of the scaled embedding `x`, for all layers at once.
    pub(super) fn per_layer_inputs(
        &self,
        graph: &mut Builder,
        x: NodeId,
        PerLayerInput { width, layers }: PerLayerInput,
    ) -> Result<(NodeId, usize), ModelError> {
        let all = layers * width;
        let table = graph.checkpoint.matrix(TABLE, self.vocabulary, all)?;
        let looked_up = graph.op(TABLE, Op::Embed(table), &[]);
        let looked_up = graph.op(&format!("{TABLE}.scaled"), Op::Scale((width as f64).sqrt()), &[looked_up]);
        let projected = graph.linear(PROJECTION, x, all, false)?;
        let projected =
            graph.op(&input_of(NORM), Op::Scale((self.hidden as f64).sqrt().recip()), &[projected]);
        let normed = graph.norm(NORM, projected, width, self.norm)?;
        let sum = graph.op(&input_of(INPUTS), Op::Add, &[normed, looked_up]);
        let inputs = graph.op(INPUTS, Op::Scale(FRAC_1_SQRT_2), &[sum]);
        graph.end_block(None, &[TABLE, PROJECTION, NORM])?;
        Ok((inputs, width))
    }

    /// What layer `index` adds to `x` from its slice of `inputs`.
    pub(super) fn per_layer_branch(
        &self,
        graph: &mut Builder,
        index: usize,
        x: NodeId,
        (inputs, width): (NodeId, usize),
    ) -> Result<NodeId, ModelError> {
        let path = |child: &str| format!("model.layers.{index}.{child}");
        let gate = graph.linear(&path("per_layer_input_gate"), x, width, false)?;
        let gate = graph.module(&path("act_fn"), Op::Activation(self.activation), gate);
        let own = graph.split(&path("per_layer_input"), inputs, 1, index * width..(index + 1) * width);
        let gated = graph.op(&input_of(&path("per_layer_projection")), Op::Mul, &[gate, own]);
        let projected = graph.linear(&path("per_layer_projection"), gated, self.hidden, false)?;
        graph.norm(&path("post_per_layer_input_norm"), projected, self.hidden, self.norm)
    }
}
