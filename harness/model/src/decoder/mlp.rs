//! A gated MLP.

use layerdiff_core::Op;

use super::Decoder;
use crate::builder::{Builder, input_of};
use crate::{ModelError, NodeId};

impl Decoder {
    /// `parent` is a module around this one that has the same input.
    pub fn mlp(
        &self,
        graph: &mut Builder,
        module: &str,
        parent: Option<&str>,
        intermediate: usize,
        x: NodeId,
    ) -> Result<NodeId, ModelError> {
        let path = |child: &str| format!("{module}.{child}");
        let project = |graph: &mut Builder, child: &str| {
            let graph = parent.into_iter().chain([module]).fold(graph, Builder::within);
            graph.linear(&path(child), x, intermediate, self.biases.mlp)
        };
        let gate = project(graph, "gate_proj")?;
        let gate = graph.module(&path("act_fn"), Op::Activation(self.activation), gate);
        let up = project(graph, "up_proj")?;
        let gated = graph.op(&input_of(&path("down_proj")), Op::Mul, &[gate, up]);
        let output = graph.linear(&path("down_proj"), gated, self.hidden, self.biases.mlp)?;
        Ok(graph.returns(module, output))
    }
}
