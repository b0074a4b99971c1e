//! A mixture of gated MLPs, in Qwen's layout and in Gemma 4's.

use std::sync::Arc;

use layerdiff_core::{Activation, Factors, Op, Weight};
use serde_json::Value;

use super::builder::{Builder, input_of, unscaled};
use crate::{NodeId, Result, origins};

/// The sizes of a mixture of experts. `chosen` is at most `count`.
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
pub struct ExpertModules<'a> {
    /// One around the others that has the same input.
    pub parent: Option<&'a str>,
    /// transformers' module, which returns the weighted sum of the chosen experts' results.
    pub summed: &'a str,
    /// MLX's module, which returns those results side by side.
    pub stacked: &'a str,
}

/// One of the three projections of every expert.
struct ExpertMatrices {
    weights: Vec<Weight>,
    scales: Option<Arc<[f32]>>,
    /// The template of the weights in a graph file.
    origin: Value,
}

impl Builder {
    /// Qwen's `mlp`, which holds the router, the experts and perhaps a shared one.
    pub fn experts(&mut self, module: &str, experts: &Experts, x: NodeId) -> Result<NodeId> {
        let &Experts { count, chosen, renormalise, shared, .. } = experts;
        let path = |child: &str| format!("{module}.{child}");
        let logits = self.within(module).linear(&path("gate"), x, count, false)?;
        let ids = self.op(&path("gate.topk_ids"), Op::TopK(chosen), &[logits]);
        let weights = self.op(&path("gate.topk_weights"), Op::RouterWeights { renormalise }, &[logits, ids]);
        let modules =
            ExpertModules { parent: Some(module), summed: &path("experts"), stacked: &path("switch_mlp") };
        let routed = self.chosen_experts(&modules, experts, [x, ids, weights])?;

        let Some(intermediate) = shared else { return Ok(self.returns(module, routed)) };
        let result = self.mlp(&path("shared_expert"), Some(module), intermediate, x)?;
        let gate = self.within(module).linear(&path("shared_expert_gate"), x, 1, false)?;
        let weight = self.op(&path("shared_expert_weight"), Op::Activation(Activation::Sigmoid), &[gate]);
        let weighted = self.op(&path("shared_expert_weighted"), Op::WeightedSum, &[result, weight]);
        Ok(self.op(module, Op::Add, &[routed, weighted]))
    }

    /// Gemma 4's router, which scales each column of its input and each expert's weight. Gives ids and weights.
    pub fn scaled_router(
        &mut self,
        module: &str,
        &Experts { count, chosen, renormalise, .. }: &Experts,
        x: NodeId,
    ) -> Result<[NodeId; 2]> {
        let path = |child: &str| format!("{module}.{child}");
        let hidden = self.common.hidden;
        let x = self.within(module).unweighted_norm(&path("norm"), x, hidden);
        let by_column =
            Factors::Columns(self.stored((&path("scale"), "column_factors"), &path("scale"), &[hidden])?);
        let x = self.op(&path("scale"), Op::Rescale(by_column), &[x]);
        let x = self.op(&input_of(&path("proj")), Op::Scale((hidden as f64).sqrt().recip()), &[x]);
        let logits = self.linear(&path("proj"), x, count, false)?;
        // transformers' router returns these probabilities too, and nothing reads them.
        self.op(module, Op::Softmax, &[logits]);
        let ids = self.op(&path("topk_ids"), Op::TopK(chosen), &[logits]);
        let tap = path("topk_weights");
        let weights = self.op(&unscaled(&tap), Op::RouterWeights { renormalise }, &[logits, ids]);
        let by_expert =
            Factors::Experts(self.stored((&tap, "expert_factors"), &path("per_expert_scale"), &[count])?);
        Ok([ids, self.op(&tap, Op::Rescale(by_expert), &[weights, ids])])
    }

    /// The sum of the results of the experts `ids`, each times its one of the `weights`.
    pub fn chosen_experts(
        &mut self,
        modules: &ExpertModules,
        experts: &Experts,
        [x, ids, weights]: [NodeId; 3],
    ) -> Result<NodeId> {
        let &ExpertModules { parent, summed, stacked } = modules;
        let inner = |child: &str| format!("{stacked}.{child}");
        let [gate, up, down] = projections(self, modules, experts)?;
        let project = |builder: &mut Self, child: &str, projection: ExpertMatrices| {
            let builder = parent.into_iter().chain([summed, stacked]).fold(builder, Self::within);
            projection.append(builder, &inner(child), [x, ids])
        };
        let gate = project(self, "gate_proj", gate);
        let gate = self.op(&inner("act_fn"), Op::Activation(self.common.activation), &[gate]);
        let up = project(self, "up_proj", up);
        let gated = self.op(&input_of(&inner("down_proj")), Op::Mul, &[gate, up]);
        let results = down.append(self, stacked, [gated, ids]);
        Ok(self.op(summed, Op::WeightedSum, &[results, weights]))
    }
}

impl ExpertMatrices {
    fn append(self, graph: &mut Builder, tap: &str, [x, ids]: [NodeId; 2]) -> NodeId {
        graph.origins.set(tap, "expert", self.origin);
        let matmul = Op::ExpertMatmul(self.weights.into());
        let Some(scales) = self.scales else { return graph.op(tap, matmul, &[x, ids]) };
        let products = graph.op(&unscaled(tap), matmul, &[x, ids]);
        graph.op(tap, Op::Rescale(Factors::Experts(scales)), &[products, ids])
    }
}

/// The gate, up and down matrices: stored one by one, stacked, or stacked with each gate above its up.
fn projections(
    graph: &mut Builder,
    modules: &ExpertModules,
    &Experts { count, intermediate, .. }: &Experts,
) -> Result<[ExpertMatrices; 3]> {
    let hidden = graph.common.hidden;
    let stacked = |child: &str| format!("{}.{child}", modules.stacked);
    // transformers' stacks are parameters of `experts`, and no modules with a weight.
    for child in ["gate_up_proj", "down_proj"] {
        graph.checkpoint.rename(&format!("{}.{child}", modules.summed), format!("{}.weight", stacked(child)));
    }
    let is_fused = graph.checkpoint.has(&stacked("gate_up_proj.weight"));
    let mut take = |child: &str, rows, columns| {
        let (scales, checkpoint) = (graph.output_scales(&stacked(child), count)?, &mut graph.checkpoint);
        let is_stack = checkpoint.has(&format!("{}.weight", stacked(child)));
        let weights: Vec<Weight> = if is_stack {
            checkpoint.stack(&stacked(child), count, rows, columns)
        } else {
            let own =
                |index| checkpoint.matrix(&format!("{}.{index}.{child}", modules.summed), rows, columns);
            (0..count).map(own).collect()
        }?;
        let first = origins::float_name(weights[0].name());
        let origin = match is_stack {
            true => origins::tensor(&first, &[count, rows, columns]),
            false => origins::tensor(&first.replace(".experts.0.", ".experts.{}."), &[rows, columns]),
        };
        Result::Ok(ExpertMatrices { weights, scales, origin })
    };
    let [gate, up] = if is_fused {
        let both = take("gate_up_proj", 2 * intermediate, hidden)?;
        [0, intermediate].map(|first| {
            let mut origin = both.origin.clone();
            origin["rows"] = origins::run(first, &[intermediate], &[1]);
            let weights = both.weights.iter().map(|expert| expert.row_range(first, intermediate)).collect();
            ExpertMatrices { weights, scales: both.scales.clone(), origin }
        })
    } else {
        [take("gate_proj", intermediate, hidden)?, take("up_proj", intermediate, hidden)?]
    };
    Ok([gate, up, take("down_proj", hidden, intermediate)?])
}
