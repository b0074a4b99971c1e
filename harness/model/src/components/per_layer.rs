//! Gemma 4's second embedding, of which each layer gets a slice.

use std::f64::consts::FRAC_1_SQRT_2;

use layerdiff_core::Op;

use super::builder::{Builder, input_of};
use crate::{NodeId, Result};

const TABLE: &str = "model.embed_tokens_per_layer";
const PROJECTION: &str = "model.per_layer_model_projection";
const NORM: &str = "model.per_layer_projection_norm";
const INPUTS: &str = "model.per_layer_inputs";

impl Builder {
    /// Mixes a lookup with a projection of the scaled embedding `x`, to a slice of `width` for each of the `layers`.
    pub fn per_layer_inputs(&mut self, x: NodeId, layers: usize, width: usize) -> Result<NodeId> {
        let all = layers * width;
        let table = self.checkpoint.matrix(TABLE, self.common.vocabulary, all)?;
        let looked_up = self.op(TABLE, Op::Embed(table), &[]);
        let looked_up = self.op(&format!("{TABLE}.scaled"), Op::Scale((width as f64).sqrt()), &[looked_up]);
        let projected = self.linear(PROJECTION, x, all, false)?;
        let projected =
            self.op(&input_of(NORM), Op::Scale((self.common.hidden as f64).sqrt().recip()), &[projected]);
        let normed = self.head_norm(NORM, projected, width)?;
        let sum = self.op(&input_of(INPUTS), Op::Add, &[normed, looked_up]);
        let inputs = self.op(INPUTS, Op::Scale(FRAC_1_SQRT_2), &[sum]);
        self.end_block(None, &[TABLE, PROJECTION, NORM]).map(|()| inputs)
    }

    /// What a layer adds to `x` from its slice of `inputs`, which has this `width`.
    pub fn per_layer_branch(
        &mut self,
        index: usize,
        x: NodeId,
        inputs: NodeId,
        width: usize,
    ) -> Result<NodeId> {
        let path = |child: &str| format!("model.layers.{index}.{child}");
        let gate = self.linear(&path("per_layer_input_gate"), x, width, false)?;
        let gate = self.module(&path("act_fn"), Op::Activation(self.common.activation), gate);
        let own = self.split(&path("per_layer_input"), inputs, 1, index * width..(index + 1) * width);
        let gated = self.op(&input_of(&path("per_layer_projection")), Op::Mul, &[gate, own]);
        let projected = self.linear(&path("per_layer_projection"), gated, self.common.hidden, false)?;
        self.norm(&path("post_per_layer_input_norm"), projected)
    }
}
