//! Finds the runs of ops in a block that a backend computes in one kernel.

use layerdiff_core::{Backend, BackendError, Fused, Op, Precision};
use layerdiff_model::{Block, Graph, NodeId};

/// Fused kernels that together stand in for the `inner` nodes, whose results then exist nowhere. A backend takes all
/// of a group or none, as a norm may have several readers.
pub(super) struct Group<K = Fused> {
    pub inner: Vec<NodeId>,
    /// Each with the node that it computes, and with the nodes that it reads.
    pub kernels: Vec<(NodeId, K, Vec<NodeId>)>,
}

/// Offers the backend each run of ops that could be fused, the longest first, and gives those that it takes.
pub(super) fn prepare<B: Backend>(
    graph: &Graph,
    block: &Block,
    backend: &mut B,
    precision: Precision,
) -> Result<Vec<Group<B::Kernel>>, BackendError> {
    let patterns = [gated_matmul, norm_matmul, gate];
    let offers =
        patterns.into_iter().flat_map(|pattern| block.nodes.clone().filter_map(move |id| pattern(graph, id)));
    let (mut groups, mut taken) = (Vec::new(), Vec::new());
    for Group { inner, kernels } in offers {
        let nodes = Vec::from_iter(inner.iter().copied().chain(kernels.iter().map(|(output, ..)| *output)));
        if !nodes.iter().all(|id| block.nodes.contains(id) && !taken.contains(id)) {
            continue;
        }
        let prepare =
            |(output, fused, inputs)| Ok((output, backend.prepare_fused(&fused, precision)?, inputs));
        match kernels.into_iter().map(prepare).collect() {
            Err(BackendError::Unsupported) => continue,
            kernels => groups.push(Group { inner, kernels: kernels? }),
        }
        taken.extend(nodes);
    }
    Ok(groups)
}

fn norm_matmul(graph: &Graph, id: NodeId) -> Option<Group> {
    let Op::RmsNorm(norm) = &graph.nodes[id].op else { return None };
    let kernel = |reader: NodeId| {
        let Op::Matmul(matmul) = &graph.nodes[reader].op else { return None };
        Some((
            reader,
            Fused::NormMatmul { norm: norm.clone(), matmul: matmul.clone() },
            graph.nodes[id].inputs.clone(),
        ))
    };
    let kernels: Vec<_> = graph.readers(id).iter().copied().map(kernel).collect::<Option<_>>()?;
    (!kernels.is_empty()).then(|| Group { inner: vec![id], kernels })
}

fn gate(graph: &Graph, id: NodeId) -> Option<Group> {
    let (Op::Mul, &[activated, up]) = (&graph.nodes[id].op, &graph.nodes[id].inputs[..]) else { return None };
    let Op::Activation(activation) = graph.nodes[activated].op else { return None };
    let kernels = vec![(id, Fused::Gate(activation), vec![graph.nodes[activated].inputs[0], up])];
    (graph.readers(activated) == [id] && up != activated).then(|| Group { inner: vec![activated], kernels })
}

fn gated_matmul(graph: &Graph, id: NodeId) -> Option<Group> {
    let Group { inner, kernels } = gate(graph, id)?;
    let (_, Fused::Gate(activation), projections) = &kernels[0] else { return None };
    let [gate, up] = [0, 1].map(|index| &graph.nodes[projections[index]]);
    let (Op::Matmul(gate_op), Op::Matmul(up_op)) = (&gate.op, &up.op) else { return None };
    let fused = Fused::GatedMatmul { gate: gate_op.clone(), up: up_op.clone(), activation: *activation };
    let is_private = projections.iter().all(|&projection| graph.readers(projection).len() == 1);
    let kernels = vec![(id, fused, gate.inputs.clone())];
    (is_private && gate.inputs == up.inputs)
        .then(|| Group { inner: [&inner[..], projections].concat(), kernels })
}
