//! A layer's `mlp`: one gated MLP, or a mixture of them.

use layerdiff_core::{Activation, Op};

use super::Decoder;
use crate::builder::{Builder, input_of};
use crate::{ModelError, NodeId};

/// `chosen` is at most `count`.
#[derive(Clone, Copy)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    pub intermediate: usize,
    pub renormalise: bool,
    /// The intermediate size of an expert that every token goes through.
    pub shared: Option<usize>,
}

impl Decoder {
    /// `parent` is a module around this one that has the same input.
    pub(super) fn mlp(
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

    /// MLX's `switch_mlp` returns each chosen expert's result, and transformers' `experts` their weighted sum.
    pub(super) fn experts(
        &self,
        graph: &mut Builder,
        module: &str,
        experts: &Experts,
        x: NodeId,
    ) -> Result<NodeId, ModelError> {
        let &Experts { count, chosen, intermediate, renormalise, shared } = experts;
        let path = |child: &str| format!("{module}.{child}");
        let logits = graph.within(module).linear(&path("gate"), x, count, false)?;
        let ids = graph.op(&path("gate.topk_ids"), Op::TopK(chosen), &[logits]);
        let weights = graph.op(&path("gate.topk_weights"), Op::RouterWeights { renormalise }, &[logits, ids]);

        let (stacked, summed) = (path("switch_mlp"), path("experts"));
        let inner = |child: &str| format!("{stacked}.{child}");
        let matmul = |graph: &mut Builder, child: &str, rows, columns| {
            let checkpoint = &mut graph.checkpoint;
            let weights = if checkpoint.has(&format!("{}.weight", inner(child))) {
                checkpoint.stack(&inner(child), count, rows, columns)
            } else {
                (0..count)
                    .map(|index| checkpoint.matrix(&format!("{summed}.{index}.{child}"), rows, columns))
                    .collect()
            };
            weights.map(|weights| Op::ExpertMatmul(weights.into()))
        };
        let project = |graph: &mut Builder, child: &str| -> Result<NodeId, ModelError> {
            let op = matmul(graph, child, intermediate, self.hidden)?;
            Ok(graph.within(module).within(&summed).within(&stacked).op(&inner(child), op, &[x, ids]))
        };
        let gate = project(graph, "gate_proj")?;
        let gate = graph.op(&inner("act_fn"), Op::Activation(self.activation), &[gate]);
        let up = project(graph, "up_proj")?;
        let gated = graph.op(&input_of(&inner("down_proj")), Op::Mul, &[gate, up]);
        let down = matmul(graph, "down_proj", self.hidden, intermediate)?;
        let results = graph.op(&stacked, down, &[gated, ids]);
        let routed = graph.op(&summed, Op::WeightedSum, &[results, weights]);

        let Some(intermediate) = shared else { return Ok(graph.returns(module, routed)) };
        let result = self.mlp(graph, &path("shared_expert"), Some(module), intermediate, x)?;
        let gate = graph.within(module).linear(&path("shared_expert_gate"), x, 1, false)?;
        let weight = graph.op(&path("shared_expert_weight"), Op::Activation(Activation::Sigmoid), &[gate]);
        let weighted = graph.op(&path("shared_expert_weighted"), Op::WeightedSum, &[result, weight]);
        Ok(graph.op(module, Op::Add, &[routed, weighted]))
    }
}
