//! Finds the runs of ops in a block that a backend computes in one kernel.

use std::collections::BTreeMap;

use layerdiff_core::{Backend, BackendError, Fused, Op, Precision};
use layerdiff_model::{Block, Graph, NodeId};

/// The part that a node has in a fused kernel.
pub(crate) enum Claim<K> {
    /// Its result exists only inside the kernel.
    Inner,
    /// The kernel gives its result, from the outputs of these nodes.
    Output(K, Vec<NodeId>),
}

/// Kernels that stand in for the `inner` nodes only if the backend has all of them, as a norm may have
/// several readers. Each is given with the node that it computes, and its inputs.
struct Offer {
    inner: Vec<NodeId>,
    kernels: Vec<(NodeId, Fused, Vec<NodeId>)>,
}

/// Offers the backend each run of ops that could be fused, the longest first.
pub(crate) fn claims<B: Backend>(
    graph: &Graph,
    block: &Block,
    backend: &mut B,
    precision: Precision,
) -> Result<BTreeMap<NodeId, Claim<B::Kernel>>, BackendError> {
    let patterns = [gated_matmul, norm_matmul, gate];
    let offers =
        patterns.into_iter().flat_map(|pattern| block.nodes.clone().filter_map(move |id| pattern(graph, id)));
    let mut claims = BTreeMap::new();
    for Offer { inner, kernels } in offers {
        let mut nodes = inner.iter().chain(kernels.iter().map(|(output, ..)| output));
        if !nodes.all(|id| block.nodes.contains(id) && !claims.contains_key(id)) {
            continue;
        }
        let prepare = |(output, fused, inputs)| {
            Ok((output, Claim::Output(backend.prepare_fused(&fused, precision)?, inputs)))
        };
        match kernels.into_iter().map(prepare).collect::<Result<Vec<_>, _>>() {
            Ok(outputs) => {
                claims.extend(outputs.into_iter().chain(inner.into_iter().map(|id| (id, Claim::Inner))))
            }
            Err(BackendError::Unsupported) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(claims)
}

fn norm_matmul(graph: &Graph, id: NodeId) -> Option<Offer> {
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
    (!kernels.is_empty()).then(|| Offer { inner: vec![id], kernels })
}

fn gate(graph: &Graph, id: NodeId) -> Option<Offer> {
    let (Op::Mul, &[activated, up]) = (&graph.nodes[id].op, &graph.nodes[id].inputs[..]) else { return None };
    let Op::Activation(activation) = graph.nodes[activated].op else { return None };
    let kernels = vec![(id, Fused::Gate(activation), vec![graph.nodes[activated].inputs[0], up])];
    (graph.readers(activated) == [id] && up != activated).then(|| Offer { inner: vec![activated], kernels })
}

fn gated_matmul(graph: &Graph, id: NodeId) -> Option<Offer> {
    let Offer { inner, kernels } = gate(graph, id)?;
    let (_, Fused::Gate(activation), projections) = &kernels[0] else { return None };
    let [gate, up] = [0, 1].map(|index| &graph.nodes[projections[index]]);
    let (Op::Matmul(gate_op), Op::Matmul(up_op)) = (&gate.op, &up.op) else { return None };
    let fused = Fused::GatedMatmul { gate: gate_op.clone(), up: up_op.clone(), activation: *activation };
    let is_private = projections.iter().all(|&projection| graph.readers(projection).len() == 1);
    let kernels = vec![(id, fused, gate.inputs.clone())];
    (is_private && gate.inputs == up.inputs)
        .then(|| Offer { inner: [&inner[..], projections].concat(), kernels })
}
