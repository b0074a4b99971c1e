//! A layer's `mlp`: one gated MLP, or a mixture of them.

use layerdiff_core::{Activation, Op, Weight};

use super::Decoder;
use crate::builder::{Builder, input_of};
use crate::checkpoint::Checkpoint;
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

    /// MLX's `switch_mlp` returns each chosen expert's result, and transformers' `experts` their weighted sum.
    pub(super) fn experts(
        &self,
        graph: &mut Builder,
        module: &str,
        experts: &Experts,
        x: NodeId,
    ) -> Result<NodeId, ModelError> {
        let &Experts { count, chosen, renormalise, shared, .. } = experts;
        let path = |child: &str| format!("{module}.{child}");
        let logits = graph.within(module).linear(&path("gate"), x, count, false)?;
        let ids = graph.op(&path("gate.topk_ids"), Op::TopK(chosen), &[logits]);
        let weights = graph.op(&path("gate.topk_weights"), Op::RouterWeights { renormalise }, &[logits, ids]);

        let (stacked, summed) = (path("switch_mlp"), path("experts"));
        let inner = |child: &str| format!("{stacked}.{child}");
        let [gate, up, down] = expert_weights(&mut graph.checkpoint, module, experts, self.hidden)?
            .map(|weights| Op::ExpertMatmul(weights.into()));
        let project = |graph: &mut Builder, child: &str, op| {
            graph.within(module).within(&summed).within(&stacked).op(&inner(child), op, &[x, ids])
        };
        let gate = project(graph, "gate_proj", gate);
        let gate = graph.op(&inner("act_fn"), Op::Activation(self.activation), &[gate]);
        let up = project(graph, "up_proj", up);
        let gated = graph.op(&input_of(&inner("down_proj")), Op::Mul, &[gate, up]);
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

/// Each expert's gate, up and down matrix: stored one by one, stacked, or stacked with each gate above its up.
fn expert_weights(
    checkpoint: &mut Checkpoint,
    module: &str,
    &Experts { count, intermediate, .. }: &Experts,
    hidden: usize,
) -> Result<[Vec<Weight>; 3], ModelError> {
    let stacked = |child: &str| format!("{module}.switch_mlp.{child}");
    // transformers' stacks are parameters of `experts`, and no modules with a weight.
    for child in ["gate_up_proj", "down_proj"] {
        checkpoint.rename(&format!("{module}.experts.{child}"), format!("{}.weight", stacked(child)));
    }
    let is_fused = checkpoint.has(&stacked("gate_up_proj.weight"));
    let mut take = |child: &str, rows, columns| {
        if checkpoint.has(&format!("{}.weight", stacked(child))) {
            return checkpoint.stack(&stacked(child), count, rows, columns);
        }
        (0..count)
            .map(|index| checkpoint.matrix(&format!("{module}.experts.{index}.{child}"), rows, columns))
            .collect()
    };
    let [gate, up] = if is_fused {
        let both = take("gate_up_proj", 2 * intermediate, hidden)?;
        [0, intermediate].map(|first| both.iter().map(|expert| expert.block(first, intermediate)).collect())
    } else {
        [take("gate_proj", intermediate, hidden)?, take("up_proj", intermediate, hidden)?]
    };
    Ok([gate, up, take("down_proj", hidden, intermediate)?])
}
