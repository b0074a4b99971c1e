//! Finds the runs of ops in a block that a backend computes in one kernel.

use layerdiff_core::{Backend, BackendError, Fused, Op, Precision};
use layerdiff_model::{Block, Graph, NodeId};

/// Fused kernels that together stand in for the `inner` nodes, whose results then exist nowhere. A backend takes all
/// of a group or none, as a norm may have several readers.
pub(super) struct FusedGroup<K = Fused> {
    pub inner: Vec<NodeId>,
    pub kernels: Vec<FusedKernel<K>>,
}

/// A kernel, or before that the ops that it is asked to compute, with the node that it gives and those that it reads.
pub(super) struct FusedKernel<K> {
    pub output: NodeId,
    pub kernel: K,
    pub inputs: Vec<NodeId>,
}

/// Offers the backend each run of ops that could be fused, the longest first, and gives those that it takes.
pub(super) fn prepare<B: Backend>(
    graph: &Graph,
    block: &Block,
    backend: &mut B,
    precision: Precision,
) -> Result<Vec<FusedGroup<B::Kernel>>, BackendError> {
    let patterns = [gated_matmul, norm_matmul, gate];
    let offers =
        patterns.into_iter().flat_map(|pattern| block.nodes.clone().filter_map(move |id| pattern(graph, id)));
    let (mut groups, mut taken) = (Vec::new(), Vec::new());
    for FusedGroup { inner, kernels } in offers {
        let nodes = Vec::from_iter(inner.iter().copied().chain(kernels.iter().map(|each| each.output)));
        if !nodes.iter().all(|id| block.nodes.contains(id) && !taken.contains(id)) {
            continue;
        }
        let prepare = |FusedKernel { output, kernel, inputs }| {
            Ok(FusedKernel { output, kernel: backend.prepare_fused(&kernel, precision)?, inputs })
        };
        match kernels.into_iter().map(prepare).collect() {
            Err(BackendError::Unsupported) => continue,
            kernels => groups.push(FusedGroup { inner, kernels: kernels? }),
        }
        taken.extend(nodes);
    }
    Ok(groups)
}

fn norm_matmul(graph: &Graph, id: NodeId) -> Option<FusedGroup> {
    let Op::RmsNorm(norm) = &graph.nodes[id].op else { return None };
    let kernel = |reader: NodeId| {
        let Op::Matmul(matmul) = &graph.nodes[reader].op else { return None };
        let kernel = Fused::NormMatmul { norm: norm.clone(), matmul: matmul.clone() };
        Some(FusedKernel { output: reader, kernel, inputs: graph.nodes[id].inputs.clone() })
    };
    let kernels: Vec<_> = graph.readers(id).iter().copied().map(kernel).collect::<Option<_>>()?;
    (!kernels.is_empty()).then(|| FusedGroup { inner: vec![id], kernels })
}

fn gate(graph: &Graph, id: NodeId) -> Option<FusedGroup> {
    let (Op::Mul, &[activated, up]) = (&graph.nodes[id].op, &graph.nodes[id].inputs[..]) else { return None };
    let Op::Activation(activation) = graph.nodes[activated].op else { return None };
    let inputs = vec![graph.nodes[activated].inputs[0], up];
    let kernels = vec![FusedKernel { output: id, kernel: Fused::Gate(activation), inputs }];
    (graph.readers(activated) == [id] && up != activated)
        .then(|| FusedGroup { inner: vec![activated], kernels })
}

fn gated_matmul(graph: &Graph, id: NodeId) -> Option<FusedGroup> {
    let FusedGroup { inner, kernels } = gate(graph, id)?;
    let FusedKernel { kernel: Fused::Gate(activation), inputs: projections, .. } = &kernels[0] else {
        return None;
    };
    let [gate, up] = [0, 1].map(|index| &graph.nodes[projections[index]]);
    let (Op::Matmul(gate_op), Op::Matmul(up_op)) = (&gate.op, &up.op) else { return None };
    let fused = Fused::GatedMatmul { gate: gate_op.clone(), up: up_op.clone(), activation: *activation };
    let is_private = projections.iter().all(|&projection| graph.readers(projection).len() == 1);
    let kernels = vec![FusedKernel { output: id, kernel: fused, inputs: gate.inputs.clone() }];
    (is_private && gate.inputs == up.inputs)
        .then(|| FusedGroup { inner: [&inner[..], projections].concat(), kernels })
}
