//! Appends ops to a graph, with their weights from a checkpoint and their taps named after modules.

use std::ops::Range;
use std::sync::Arc;

use layerdiff_core::{Activation, Matmul, Op, RmsNorm, Weight};
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::graph::UNSCALED;
use crate::origins::{self, Origins};
use crate::{Block, Graph, Node, NodeId, Result};

/// The tensor of a projection that multiplies its result, as NVFP4 has one in GGUF.
pub const OUTPUT_SCALE: &str = "output_scale";

/// A graph under construction, with the tensors that no op has taken yet.
pub struct Builder {
    pub checkpoint: Checkpoint,
    pub common: CommonSettings,
    pub origins: Origins,
    /// Whether the checkpoint's norms already have the 1 of [`CommonSettings::norm_adds_one`].
    pub has_shifted_norms: bool,
    nodes: Vec<Node>,
    blocks: Vec<Block>,
    /// The `:in` names of enclosing modules, which go to the next node.
    entered: Vec<String>,
}

/// The settings that every family has, and that components read without being given them.
#[derive(Clone, Copy)]
pub struct CommonSettings {
    pub vocabulary: usize,
    pub hidden: usize,
    /// The layers to build. If the model was cut short, its family has settings for more.
    pub layers: usize,
    /// Of a dense MLP.
    pub intermediate: usize,
    pub mlp_bias: bool,
    /// Of every RMSNorm.
    pub eps: f64,
    /// Whether a norm's weight is 1 more than what is stored.
    pub norm_adds_one: bool,
    pub activation: Activation,
    /// Whether the head may use the embedding's table.
    pub tied_head: bool,
}

/// The tap that holds a module's first input.
pub fn input_of(module: &str) -> String {
    format!("{module}:in")
}

/// The tap that holds what `tap` holds, before it is multiplied by a stored factor.
pub fn unscaled(tap: &str) -> String {
    format!("{tap}{UNSCALED}")
}

/// The columns `part` of each of `groups` runs of `group` columns.
pub fn grouped_columns(groups: usize, group: usize, part: Range<usize>) -> impl Iterator<Item = usize> {
    (0..groups).flat_map(move |index| index * group + part.start..index * group + part.end)
}

impl Builder {
    pub fn new(checkpoint: Checkpoint, common: CommonSettings) -> Self {
        let (origins, has_shifted_norms) = (Origins::default(), checkpoint.has_shifted_norms());
        Self {
            checkpoint,
            common,
            origins,
            has_shifted_norms,
            nodes: Vec::new(),
            blocks: Vec::new(),
            entered: Vec::new(),
        }
    }

    pub fn width(&self, node: NodeId) -> usize {
        self.nodes[node].width
    }

    /// The inputs of the node whose output is called `name`.
    ///
    /// # Panics
    /// If there is none, which is a mistake in a family.
    pub fn inputs_of(&self, name: &str) -> &[NodeId] {
        let node = self.nodes.iter().rfind(|node| node.name() == name);
        &node.unwrap_or_else(|| panic!("no node {name}")).inputs
    }

    /// Says that the next op gets its first input as the input of `module`.
    pub fn within(&mut self, module: &str) -> &mut Self {
        self.entered.push(input_of(module));
        self
    }

    /// Says that `node` is also the output of the enclosing `module`.
    pub fn returns(&mut self, module: &str, node: NodeId) -> NodeId {
        self.nodes[node].names.push(module.to_owned());
        node
    }

    /// Appends an op whose output a trace holds as `name`.
    ///
    /// # Panics
    /// If the inputs do not fit the op. That is a mistake in a family, since weights are read in the shapes
    /// that their inputs call for.
    pub fn op(&mut self, name: &str, op: Op, inputs: &[NodeId]) -> NodeId {
        let widths: Vec<usize> = inputs.iter().map(|&input| self.width(input)).collect();
        let width =
            op.output_width(&widths).unwrap_or_else(|| panic!("{name} cannot take widths {widths:?}"));
        let mut fed = std::mem::take(&mut self.entered);
        fed.retain(|tap| inputs.first().is_some_and(|&first| !self.nodes[first].names.contains(tap)));
        self.nodes.push(Node { op, inputs: inputs.to_vec(), width, names: vec![name.to_owned()], fed });
        self.nodes.len() - 1
    }

    /// Appends an op that is a whole module, so that a trace holds its input too.
    pub fn module(&mut self, module: &str, op: Op, input: NodeId) -> NodeId {
        self.within(module).op(module, op, &[input])
    }

    /// The values of the checkpoint's `tensor`, for the field `key` of the op of the node that will be called `node`.
    pub fn stored(
        &mut self,
        (node, key): (&str, &'static str),
        tensor: &str,
        shape: &[usize],
    ) -> Result<Arc<[f32]>> {
        self.origins.set(node, key, origins::tensor(&self.checkpoint.spelling(tensor), shape));
        self.checkpoint.floats(tensor, shape)
    }

    /// Drops the tensors of a module that the model does not run.
    pub fn discard(&mut self, module: &str) {
        self.origins.unused.extend(self.checkpoint.discard(module));
    }

    /// A projection by the tensors of `module`.
    pub fn linear(&mut self, module: &str, x: NodeId, outputs: usize, bias: bool) -> Result<NodeId> {
        let order = self.checkpoint.column_order(module);
        let weight = self.checkpoint.matrix(module, outputs, self.width(x))?;
        let bias =
            bias.then(|| self.stored((module, "bias"), &format!("{module}.bias"), &[outputs])).transpose()?;
        self.within(module);
        let x = order.map_or(x, |order| self.op(&format!("{module}.stored_order"), Op::Select(order), &[x]));
        let Some(scale) = self.output_scales(module, 1)?.map(|scales| scales[0]) else {
            return Ok(self.op(module, Op::Matmul(Matmul { weight, bias }), &[x]));
        };
        // The scale belongs to the weight alone, so the bias goes in divided by it.
        let bias = bias.map(|bias| bias.iter().map(|value| value / scale).collect());
        let product = self.op(&unscaled(module), Op::Matmul(Matmul { weight, bias }), &[x]);
        Ok(self.op(module, Op::Scale(scale.into()), &[product]))
    }

    /// The [scale](OUTPUT_SCALE) of each of the `count` matrices of `module`, if they have one.
    pub fn output_scales(&mut self, module: &str, count: usize) -> Result<Option<Arc<[f32]>>> {
        let name = format!("{module}.{OUTPUT_SCALE}");
        self.checkpoint.has(&name).then(|| self.checkpoint.vector(&name, count)).transpose()
    }

    /// A projection by a weight that is not stored under its name.
    pub fn tied_linear(&mut self, module: &str, x: NodeId, weight: Weight) -> NodeId {
        self.module(module, Op::Matmul(Matmul { weight, bias: None }), x)
    }

    /// RMSNorm over the whole row.
    pub fn norm(&mut self, module: &str, x: NodeId) -> Result<NodeId> {
        self.head_norm(module, x, self.width(x))
    }

    /// RMSNorm over each run of `length` values.
    pub fn head_norm(&mut self, module: &str, x: NodeId, length: usize) -> Result<NodeId> {
        let CommonSettings { eps, norm_adds_one, .. } = self.common;
        let mut weight = self.stored((module, "weight"), &format!("{module}.weight"), &[length])?;
        if norm_adds_one {
            self.origins.change(module, "weight", |stored| json!({ "function": "add", "of": [stored, 1.0] }));
        }
        if norm_adds_one && !self.has_shifted_norms {
            weight = weight.iter().map(|w| 1.0 + w).collect();
        }
        Ok(self.module(module, Op::RmsNorm(RmsNorm { weight, eps }), x))
    }

    /// The same with no weight.
    pub fn unweighted_norm(&mut self, module: &str, x: NodeId, length: usize) -> NodeId {
        let norm = RmsNorm { weight: vec![1.0; length].into(), eps: self.common.eps };
        self.module(module, Op::RmsNorm(norm), x)
    }

    /// Appends an op that takes the columns `part` of each of the `groups` equal groups of a fused tensor.
    pub fn split(&mut self, name: &str, x: NodeId, groups: usize, part: Range<usize>) -> NodeId {
        self.op(name, Op::Select(grouped_columns(groups, self.width(x) / groups, part).collect()), &[x])
    }

    /// Makes a block of the nodes since the last one. They must have used every tensor of `modules`.
    pub fn end_block(&mut self, layer: Option<usize>, modules: &[&str]) -> Result<()> {
        let first = self.blocks.last().map_or(0, |block| block.nodes.end);
        self.blocks.push(Block { layer, nodes: first..self.nodes.len() });
        modules.iter().try_for_each(|module| self.checkpoint.refuse_leftovers(module))
    }

    pub fn finish(self) -> (Graph, Origins) {
        (Graph::new(self.nodes, self.blocks, self.common.vocabulary), self.origins)
    }
}
