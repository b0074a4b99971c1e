//! A mixture of gated MLPs, in Qwen's layout and in Gemma 4's.

use std::sync::Arc;

use layerdiff_core::{Activation, Factors, Op, Weight};

use super::Decoder;
use crate::builder::{Builder, input_of, unscaled};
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

/// The modules that hold a layer's experts.
struct Modules<'a> {
    /// One around the others that has the same input.
    parent: Option<&'a str>,
    /// transformers' module, which returns the weighted sum of the chosen experts' results.
    summed: &'a str,
    /// MLX's module, which returns those results side by side.
    stacked: &'a str,
}

/// One of the three projections of every expert.
struct Projection {
    weights: Vec<Weight>,
    scales: Option<Arc<[f32]>>,
}

impl Decoder {
    /// Qwen's `mlp`, which holds the router, the experts and perhaps a shared one.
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
        let modules =
            Modules { parent: Some(module), summed: &path("experts"), stacked: &path("switch_mlp") };
        let routed = self.chosen_experts(graph, &modules, experts, [x, ids, weights])?;

        let Some(intermediate) = shared else { return Ok(graph.returns(module, routed)) };
        let result = self.mlp(graph, &path("shared_expert"), Some(module), intermediate, x)?;
        let gate = graph.within(module).linear(&path("shared_expert_gate"), x, 1, false)?;
        let weight = graph.op(&path("shared_expert_weight"), Op::Activation(Activation::Sigmoid), &[gate]);
        let weighted = graph.op(&path("shared_expert_weighted"), Op::WeightedSum, &[result, weight]);
        Ok(graph.op(module, Op::Add, &[routed, weighted]))
    }

    /// Gemma 4's experts, which read the residual `x` through norms of their own. Gives their result plus
    /// `dense`, which is that of the layer's MLP.
    pub(super) fn experts_beside_mlp(
        &self,
        graph: &mut Builder,
        layer: &str,
        experts: &Experts,
        [x, dense]: [NodeId; 2],
    ) -> Result<NodeId, ModelError> {
        let path = |child: &str| format!("{layer}.{child}");
        let norm = |graph: &mut Builder, child: &str, x| graph.norm(&path(child), x, self.hidden, self.norm);
        let dense = norm(graph, "post_feedforward_layernorm_1", dense)?;
        let [ids, weights] = self.scaled_router(graph, &path("router"), experts, x)?;
        let normed = norm(graph, "pre_feedforward_layernorm_2", x)?;
        let modules =
            Modules { parent: None, summed: &path("experts"), stacked: &path("experts.switch_glu") };
        let routed = self.chosen_experts(graph, &modules, experts, [normed, ids, weights])?;
        let routed = norm(graph, "post_feedforward_layernorm_2", routed)?;
        Ok(graph.op(&input_of(&path("post_feedforward_layernorm")), Op::Add, &[dense, routed]))
    }

    /// Gemma 4's router, which scales each column of its input and each expert's weight. Gives ids and weights.
    fn scaled_router(
        &self,
        graph: &mut Builder,
        module: &str,
        &Experts { count, chosen, renormalise, .. }: &Experts,
        x: NodeId,
    ) -> Result<[NodeId; 2], ModelError> {
        let path = |child: &str| format!("{module}.{child}");
        let x = graph.within(module).unweighted_norm(&path("norm"), x, self.hidden, self.norm);
        let by_column = Factors::Columns(graph.checkpoint.vector(&path("scale"), self.hidden)?);
        let x = graph.op(&path("scale"), Op::Rescale(by_column), &[x]);
        let x = graph.op(&input_of(&path("proj")), Op::Scale((self.hidden as f64).sqrt().recip()), &[x]);
        let logits = graph.linear(&path("proj"), x, count, false)?;
        // transformers' router returns these probabilities too, and nothing reads them.
        graph.op(module, Op::Softmax, &[logits]);
        let ids = graph.op(&path("topk_ids"), Op::TopK(chosen), &[logits]);
        let tap = path("topk_weights");
        let weights = graph.op(&unscaled(&tap), Op::RouterWeights { renormalise }, &[logits, ids]);
        let by_expert = Factors::Experts(graph.checkpoint.vector(&path("per_expert_scale"), count)?);
        Ok([ids, graph.op(&tap, Op::Rescale(by_expert), &[weights, ids])])
    }

    /// The sum of the results of the experts `ids`, each times its one of the `weights`.
    fn chosen_experts(
        &self,
        graph: &mut Builder,
        modules: &Modules,
        experts: &Experts,
        [x, ids, weights]: [NodeId; 3],
    ) -> Result<NodeId, ModelError> {
        let &Modules { parent, summed, stacked } = modules;
        let inner = |child: &str| format!("{stacked}.{child}");
        let [gate, up, down] = projections(graph, modules, experts, self.hidden)?;
        let project = |graph: &mut Builder, child: &str, projection: Projection| {
            let graph = parent.into_iter().chain([summed, stacked]).fold(graph, Builder::within);
            projection.append(graph, &inner(child), [x, ids])
        };
        let gate = project(graph, "gate_proj", gate);
        let gate = graph.op(&inner("act_fn"), Op::Activation(self.activation), &[gate]);
        let up = project(graph, "up_proj", up);
        let gated = graph.op(&input_of(&inner("down_proj")), Op::Mul, &[gate, up]);
        let results = down.append(graph, stacked, [gated, ids]);
        Ok(graph.op(summed, Op::WeightedSum, &[results, weights]))
    }
}

impl Projection {
    fn append(self, graph: &mut Builder, tap: &str, [x, ids]: [NodeId; 2]) -> NodeId {
        let matmul = Op::ExpertMatmul(self.weights.into());
        let Some(scales) = self.scales else { return graph.op(tap, matmul, &[x, ids]) };
        let products = graph.op(&unscaled(tap), matmul, &[x, ids]);
        graph.op(tap, Op::Rescale(Factors::Experts(scales)), &[products, ids])
    }
}

/// The gate, up and down matrices: stored one by one, stacked, or stacked with each gate above its up.
fn projections(
    graph: &mut Builder,
    modules: &Modules,
    &Experts { count, intermediate, .. }: &Experts,
    hidden: usize,
) -> Result<[Projection; 3], ModelError> {
    let stacked = |child: &str| format!("{}.{child}", modules.stacked);
    // transformers' stacks are parameters of `experts`, and no modules with a weight.
    for child in ["gate_up_proj", "down_proj"] {
        graph.checkpoint.rename(&format!("{}.{child}", modules.summed), format!("{}.weight", stacked(child)));
    }
    let is_fused = graph.checkpoint.has(&stacked("gate_up_proj.weight"));
    let mut take = |child: &str, rows, columns| {
        let (scales, checkpoint) = (graph.output_scales(&stacked(child), count)?, &mut graph.checkpoint);
        let weights = if checkpoint.has(&format!("{}.weight", stacked(child))) {
            checkpoint.stack(&stacked(child), count, rows, columns)
        } else {
            let own =
                |index| checkpoint.matrix(&format!("{}.{index}.{child}", modules.summed), rows, columns);
            (0..count).map(own).collect()
        };
        weights.map(|weights| Projection { weights, scales })
    };
    let [gate, up] = if is_fused {
        let both = take("gate_up_proj", 2 * intermediate, hidden)?;
        [0, intermediate].map(|first| Projection {
            weights: both.weights.iter().map(|expert| expert.block(first, intermediate)).collect(),
            scales: both.scales.clone(),
        })
    } else {
        [take("gate_proj", intermediate, hidden)?, take("up_proj", intermediate, hidden)?]
    };
    Ok([gate, up, take("down_proj", hidden, intermediate)?])
}
