//! The pre-norm decoder that all families share: each layer mixes tokens, and then runs an MLP on each.

mod attention;
mod delta;
mod experts;
mod mlp;
mod per_layer;

use layerdiff_core::{Activation, Op};

pub use attention::SelfAttention;
pub use delta::LinearAttention;
pub use experts::Experts;
pub use per_layer::PerLayerInput;

use crate::builder::{Builder, Norm, input_of};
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

/// What a family adds to Llama's layout.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// Each query and key head is normed before RoPE.
    pub head_norms: bool,
    /// Each value head is normed, with no weight.
    pub value_norm: bool,
    /// `q_proj` also gives a gate for the result of attention.
    pub attention_gate: bool,
    /// The embedding is multiplied by √hidden.
    pub scaled_embedding: bool,
    /// Each branch is normed again before it is added.
    pub branch_norms: bool,
    /// Each layer's output is multiplied by its `layer_scalar`.
    pub layer_scalar: bool,
    pub per_layer_input: Option<PerLayerInput>,
    /// A layer with experts also has a dense MLP, and adds the results of both.
    pub experts_beside_mlp: bool,
    pub logit_cap: Option<f64>,
}

/// What may differ from layer to layer.
#[derive(Clone)]
pub struct Layer {
    pub attention: SelfAttention,
    /// Takes the place of `attention`.
    pub linear_attention: Option<LinearAttention>,
    pub intermediate: usize,
    /// Takes the place of the dense MLP, unless [`Extras::experts_beside_mlp`] is set.
    pub experts: Option<Experts>,
}

/// Everything but the weights.
pub struct Decoder {
    pub vocabulary: usize,
    pub hidden: usize,
    pub norm: Norm,
    pub activation: Activation,
    pub tied_head: bool,
    pub biases: Biases,
    pub extras: Extras,
    pub layers: Vec<Layer>,
}

/// What a layer reads besides its input.
#[derive(Default)]
struct Shared {
    /// The keys and values of each earlier layer that has its own.
    caches: Vec<Option<[NodeId; 2]>>,
    /// The node with the inputs of all layers, and the width of one.
    per_layer_inputs: Option<(NodeId, usize)>,
}

impl Decoder {
    /// This decoder with one window for each layer.
    pub fn with_windows(mut self, windows: Vec<Option<usize>>) -> Self {
        self.layers.iter_mut().zip(windows).for_each(|(layer, window)| layer.attention.window = window);
        self
    }

    pub fn graph(mut self, checkpoint: Checkpoint) -> Result<Graph, ModelError> {
        self.norm.adds_one &= !delta::is_converted_by_mlx(&checkpoint);
        let mut graph = Builder::new(checkpoint);
        let table = graph.checkpoint.matrix(EMBEDDING, self.vocabulary, self.hidden)?;
        let mut x = graph.op(EMBEDDING, Op::Embed(table.clone()), &[]);
        if self.extras.scaled_embedding {
            x = graph.op(&input_of("model.layers.0"), Op::Scale((self.hidden as f64).sqrt()), &[x]);
        }
        graph.end_block(None, &[EMBEDDING])?;

        let inputs = self.extras.per_layer_input.map(|sizes| self.per_layer_inputs(&mut graph, x, sizes));
        let mut shared = Shared { per_layer_inputs: inputs.transpose()?, ..Shared::default() };
        for index in 0..self.layers.len() {
            x = self.layer(&mut graph, index, x, &mut shared)?;
        }

        let normed = graph.norm(FINAL_NORM, x, self.hidden, self.norm)?;
        graph.returns("model", normed);
        // transformers uses a stored head even where the config ties it.
        let mut logits = if self.tied_head && !graph.checkpoint.has(&format!("{HEAD}.weight")) {
            graph.tied_linear(HEAD, normed, table)
        } else {
            graph.linear(HEAD, normed, self.vocabulary, false)?
        };
        logits = match self.extras.logit_cap {
            Some(cap) => graph.op("logits", Op::SoftCap(cap), &[logits]),
            None => graph.returns("logits", logits),
        };
        // MLX wraps the text model of a multimodal checkpoint in a module of this name.
        graph.returns("language_model", logits);
        graph.end_block(None, &[FINAL_NORM, HEAD])?;
        Ok(graph.finish(self.vocabulary))
    }

    fn layer(
        &self,
        graph: &mut Builder,
        index: usize,
        x: NodeId,
        shared: &mut Shared,
    ) -> Result<NodeId, ModelError> {
        let (layer, module, extras) = (&self.layers[index], format!("model.layers.{index}"), self.extras);
        let path = |child: &str| format!("{module}.{child}");
        let norm = |graph: &mut Builder, child: &str, x| graph.norm(&path(child), x, self.hidden, self.norm);

        let normed = norm(graph.within(&module), "input_layernorm", x)?;
        let (mut branch, cache) = match &layer.linear_attention {
            Some(linear) => (self.linear_attention(graph, &path("linear_attn"), linear, normed)?, None),
            None => self.attention(graph, &path("self_attn"), &layer.attention, normed, &shared.caches)?,
        };
        shared.caches.push(cache);
        let mut second_norm = "post_attention_layernorm";
        if extras.branch_norms {
            branch = norm(graph, second_norm, branch)?;
            second_norm = "pre_feedforward_layernorm";
        }
        let x = graph.within(&module).op(&input_of(&path(second_norm)), Op::Add, &[x, branch]);

        let normed = norm(graph, second_norm, x)?;
        let mut branch = match &layer.experts {
            Some(experts) if extras.experts_beside_mlp => {
                let dense = self.mlp(graph, &path("mlp"), None, layer.intermediate, normed)?;
                self.experts_beside_mlp(graph, &module, experts, [x, dense])?
            }
            Some(experts) => self.experts(graph, &path("mlp"), experts, normed)?,
            None => self.mlp(graph, &path("mlp"), None, layer.intermediate, normed)?,
        };
        if extras.branch_norms {
            branch = norm(graph, "post_feedforward_layernorm", branch)?;
        }
        let mut last = [x, branch];
        if let Some(inputs) = shared.per_layer_inputs {
            let x = graph.op(&input_of(&path("per_layer_input_gate")), Op::Add, &last);
            last = [x, self.per_layer_branch(graph, index, x, inputs)?];
        }
        let x = if extras.layer_scalar {
            let x = graph.op(&input_of(&path("layer_scalar")), Op::Add, &last);
            let scalar = graph.checkpoint.vector(&path("layer_scalar"), 1)?[0];
            graph.op(&module, Op::Scale(scalar.into()), &[x])
        } else {
            graph.op(&module, Op::Add, &last)
        };
        graph.end_block(Some(index), &[&module])?;
        Ok(x)
    }
}
