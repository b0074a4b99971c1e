//! What reading a config gives.

use crate::checkpoint::Checkpoint;
use crate::components::{Builder, CommonSettings};
use crate::origins::Origins;
use crate::{Graph, NodeId, Result};

/// A family's own settings, and the forward pass that uses them.
pub trait Forward {
    /// Appends every op, from the embedding to the logits.
    fn forward(&self, graph: &mut Builder) -> Result<()>;

    /// Appends the attention of layer `index` as `module`. A draft head is built around that of its first layer.
    fn attention(&self, graph: &mut Builder, module: &str, index: usize, x: NodeId) -> Result<NodeId>;
}

/// A model without its weights. It comes first so that no weights are downloaded for a config that is refused.
pub struct Family {
    pub common: CommonSettings,
    pub forward: Box<dyn Forward>,
}

impl Family {
    pub fn new(common: CommonSettings, forward: impl Forward + 'static) -> Self {
        Self { common, forward: Box::new(forward) }
    }

    /// The model with these weights, and where its tensors come from.
    pub fn graph(&self, checkpoint: Checkpoint) -> Result<(Graph, Origins)> {
        let mut graph = Builder::new(checkpoint, self.common);
        self.forward.forward(&mut graph)?;
        Ok(graph.finish())
    }
}
