//! Finds the runs of ops in a block that a backend computes in one kernel.

use layerdiff_core::{Backend, BackendError, Fused, Op, Precision};
use layerdiff_model::{Block, Graph, NodeId};

/// Fused kernels that together stand in for the `inner` nodes, whose results then exist nowhere. A backend takes all
/// of a group or none, as a norm may have several readers.
pub(super) struct FusedGroup<K = ()> {
    pub inner: Vec<NodeId>,
    pub kernels: Vec<FusedKernel<K>>,
}

/// A run of ops, with the node that it gives and those that it reads. It has a `kernel` once the backend takes it.
pub(super) struct FusedKernel<K = ()> {
    pub fused: Fused,
    pub kernel: K,
    pub inputs: Vec<NodeId>,
    pub output: NodeId,
    /// A later node that it gives too, in the columns after those of `output`. That one may lie in a later block.
    pub second: Option<NodeId>,
}

impl FusedKernel {
    fn new(fused: Fused, inputs: Vec<NodeId>, output: NodeId) -> Self {
        Self { fused, kernel: (), inputs, output, second: None }
    }
}

/// The name of its trial in the op suite, which is also how the coverage of a check lists it.
pub(crate) fn fused_name(fused: &Fused) -> &'static str {
    match fused {
        Fused::NormMatmul { .. } => "fused::norm_matmul",
        Fused::Gate(_) => "fused::gate",
        Fused::GatedMatmul { .. } => "fused::gated_matmul",
        Fused::AddNorm(_) => "fused::add_norm",
        _ => "fused",
    }
}

/// Offers the backend each run of ops that could be fused, the longest first, and gives those that it takes. No run
/// has any of the nodes that are `taken` already.
pub(super) fn prepare<B: Backend>(
    graph: &Graph,
    block: &Block,
    mut taken: Vec<NodeId>,
    backend: &mut B,
    precision: Precision,
) -> Result<Vec<FusedGroup<B::Kernel>>, BackendError> {
    let patterns = [gated_matmul, norm_matmul, add_norm, gate];
    let offers =
        patterns.into_iter().flat_map(|pattern| block.nodes.clone().filter_map(move |id| pattern(graph, id)));
    let mut groups = Vec::new();
    for FusedGroup { inner, kernels } in offers {
        let mut nodes = Vec::from_iter(inner.iter().copied().chain(kernels.iter().map(|each| each.output)));
        let is_in_block = nodes.iter().all(|id| block.nodes.contains(id));
        nodes.extend(kernels.iter().filter_map(|each| each.second));
        if !is_in_block || nodes.iter().any(|id| taken.contains(id)) {
            continue;
        }
        let prepare = |FusedKernel { fused, inputs, output, second, .. }| {
            Ok(FusedKernel {
                kernel: backend.prepare_fused(&fused, precision)?,
                fused,
                inputs,
                output,
                second,
            })
        };
        match kernels.into_iter().map(prepare).collect() {
            Err(BackendError::Unsupported) => continue,
            kernels => groups.push(FusedGroup { inner, kernels: kernels? }),
        }
        taken.extend(nodes);
    }
    Ok(groups)
}

/// A graph's add takes the residual first, and the kernel takes it last.
fn add_norm(graph: &Graph, id: NodeId) -> Option<FusedGroup> {
    let (Op::Add, &[residual, x]) = (&graph.nodes[id].op, &graph.nodes[id].inputs[..]) else { return None };
    let kernel = graph.readers(id).iter().find_map(|&reader| match &graph.nodes[reader].op {
        Op::RmsNorm(norm) if norm.weight.len() == graph.nodes[id].width => {
            let kernel = FusedKernel::new(Fused::AddNorm(norm.clone()), vec![x, residual], id);
            Some(FusedKernel { second: Some(reader), ..kernel })
        }
        _ => None,
    })?;
    Some(FusedGroup { inner: Vec::new(), kernels: vec![kernel] })
}

fn norm_matmul(graph: &Graph, id: NodeId) -> Option<FusedGroup> {
    let Op::RmsNorm(norm) = &graph.nodes[id].op else { return None };
    let kernel = |reader: NodeId| {
        let Op::Matmul(matmul) = &graph.nodes[reader].op else { return None };
        let fused = Fused::NormMatmul { norm: norm.clone(), matmul: matmul.clone() };
        Some(FusedKernel::new(fused, graph.nodes[id].inputs.clone(), reader))
    };
    let kernels: Vec<_> = graph.readers(id).iter().copied().map(kernel).collect::<Option<_>>()?;
    (!kernels.is_empty()).then(|| FusedGroup { inner: vec![id], kernels })
}

fn gate(graph: &Graph, id: NodeId) -> Option<FusedGroup> {
    let (Op::Mul, &[activated, up]) = (&graph.nodes[id].op, &graph.nodes[id].inputs[..]) else { return None };
    let Op::Activation(activation) = graph.nodes[activated].op else { return None };
    let inputs = vec![graph.nodes[activated].inputs[0], up];
    let kernels = vec![FusedKernel::new(Fused::Gate(activation), inputs, id)];
    (graph.readers(activated) == [id] && up != activated)
        .then(|| FusedGroup { inner: vec![activated], kernels })
}

fn gated_matmul(graph: &Graph, id: NodeId) -> Option<FusedGroup> {
    let FusedGroup { inner, kernels } = gate(graph, id)?;
    let FusedKernel { fused: Fused::Gate(activation), inputs: projections, .. } = &kernels[0] else {
        return None;
    };
    let [gate, up] = [0, 1].map(|index| &graph.nodes[projections[index]]);
    let (Op::Matmul(gate_op), Op::Matmul(up_op)) = (&gate.op, &up.op) else { return None };
    let fused = Fused::GatedMatmul { gate: gate_op.clone(), up: up_op.clone(), activation: *activation };
    let is_private = projections.iter().all(|&projection| graph.readers(projection).len() == 1);
    let kernels = vec![FusedKernel::new(fused, gate.inputs.clone(), id)];
    (is_private && gate.inputs == up.inputs)
        .then(|| FusedGroup { inner: [&inner[..], projections].concat(), kernels })
}
