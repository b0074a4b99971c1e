//! A gated MLP.

use layerdiff_core::Op;

use super::builder::{Builder, input_of};
use crate::{NodeId, Result};

impl Builder {
    /// `parent` is a module around this one that has the same input.
    pub fn mlp(
        &mut self,
        module: &str,
        parent: Option<&str>,
        intermediate: usize,
        x: NodeId,
    ) -> Result<NodeId> {
        let bias = self.common.mlp_bias;
        let path = |child: &str| format!("{module}.{child}");
        let project = |graph: &mut Self, child: &str| {
            let graph = parent.into_iter().chain([module]).fold(graph, Builder::within);
            graph.linear(&path(child), x, intermediate, bias)
        };
        let gate = project(self, "gate_proj")?;
        let gate = self.module(&path("act_fn"), Op::Activation(self.common.activation), gate);
        let up = project(self, "up_proj")?;
        let gated = self.op(&input_of(&path("down_proj")), Op::Mul, &[gate, up]);
        let output = self.linear(&path("down_proj"), gated, self.common.hidden, bias)?;
        Ok(self.returns(module, output))
    }
}
