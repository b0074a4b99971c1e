//! Reads an engine's precision off its values, for each step and tensor.
//!
//! The type that a tensor is stored in says little: many dumps widen their values to f32, and some save a bf16 run
//! as f16. So the type is the coarsest that holds the values exactly.

use std::collections::BTreeMap;

use layerdiff_core::Precision;
use layerdiff_model::{Graph, NodeId, kind_of};
use layerdiff_trace::Trace;
use layerdiff_trace::precision::{shown_by, usual};

use crate::ops::{self, OutputKind};

/// The type of each node's output in each step of a run.
#[derive(Clone, Debug)]
pub struct Precisions {
    /// The finest and the coarsest type that a whole step computes in.
    range: [Precision; 2],
    /// Empty where all of a run is in one type.
    by_node: Vec<Vec<Precision>>,
    /// The coarsest type of a step that has a tensor stored as f16.
    stored_as_f16: Option<Precision>,
}

impl Precisions {
    pub(crate) fn uniform(precision: Precision) -> Self {
        Self { range: [precision; 2], by_node: Vec::new(), stored_as_f16: None }
    }

    /// `taps` has, for each node, the taps that hold its output.
    ///
    /// A step is held to the type of its tensors: see [`usual`]. A tensor is held to a coarser one if it is stored in
    /// that, or if the same tensor of every other layer has it too. An op that rounds to a coarser type in one layer only
    /// is a fault.
    pub(crate) fn read(graph: &Graph, trace: &Trace, taps: &[Vec<&str>]) -> Self {
        let steps = trace.schedule().steps.len();
        let (mut stored, mut stored_as_f16) = (vec![vec![Precision::F32; steps]; taps.len()], None);
        let is_computed = computed(graph);
        let mut shown = vec![BTreeMap::<NodeId, Precision>::new(); steps];
        for (id, taps) in taps.iter().enumerate() {
            for (step, tensor) in taps.iter().flat_map(|tap| trace.stored(tap)) {
                stored[id][step] = stored[id][step].max(tensor.precision().unwrap_or_default());
                let own = shown_by(tensor).filter(|_| is_computed[id]);
                shown[step].extend(own.map(|own| (id, own)));
            }
        }
        // Where no values tell, tensors of 16 bits may be of either type.
        let is_narrow = stored.iter().flatten().any(|&stored| stored != Precision::F32);
        let by_step = step_precisions(&shown, if is_narrow { Precision::Bf16 } else { Precision::F32 });
        let kinds = Vec::from_iter(graph.nodes.iter().map(|node| kind_of(node.name())));
        let (mut in_step, mut in_like_steps) = (BTreeMap::new(), BTreeMap::new());
        for (step, shown) in shown.iter().enumerate() {
            for (&id, &own) in shown {
                let finest = |finest: &mut Precision| *finest = own.min(*finest);
                in_step.entry((kinds[id], step)).and_modify(finest).or_insert(own);
                in_like_steps.entry((kinds[id], by_step[step])).and_modify(finest).or_insert(own);
                stored_as_f16 =
                    stored_as_f16.max((stored[id][step] == Precision::F16).then_some(by_step[step]));
            }
        }
        let mut by_node = stored;
        for (id, own) in by_node.iter_mut().enumerate() {
            let mut so_far = Precision::F32;
            for (step, (own, &usual)) in own.iter_mut().zip(&by_step).enumerate() {
                let of_kind = in_step.get(&(kinds[id], step)).or(in_like_steps.get(&(kinds[id], usual)));
                *own = usual.max(*own).max(of_kind.copied().unwrap_or_default()).max(so_far);
                // A recurrent state keeps the roundings of earlier steps.
                so_far = if graph.nodes[id].op.is_recurrent() { *own } else { so_far };
            }
        }
        let range = [by_step.iter().min(), by_step.iter().max()].map(|end| end.copied().unwrap_or_default());
        Self { range, by_node, stored_as_f16 }
    }

    /// These, with nothing finer than `precision`.
    #[must_use]
    pub fn at_least(&self, precision: Precision) -> Self {
        let raise = |own: Precision| own.max(precision);
        Self { range: self.range.map(raise), stored_as_f16: self.stored_as_f16.map(raise), ..self.clone() }
    }

    /// The finest type that a whole step computes in.
    pub fn finest(&self) -> Precision {
        self.range[0]
    }

    /// The coarsest type that a whole step computes in.
    pub fn coarsest(&self) -> Precision {
        self.range[1]
    }

    /// The types that a node is held to, by step. It is empty if the whole run has one type.
    pub fn of_node(&self, id: NodeId) -> &[Precision] {
        self.by_node.get(id).map_or(&[], Vec::as_slice)
    }

    /// Whether bf16 values were saved as f16, which changes the largest and the smallest of them.
    pub(crate) fn is_bf16_in_f16(&self) -> bool {
        self.stored_as_f16 == Some(Precision::Bf16)
    }
}

/// Whether each node's values show the type that the engine computes in. An embedding is a copy of weights, and so is
/// what only picks from it or scales it by a power of two.
fn computed(graph: &Graph) -> Vec<bool> {
    let mut is_computed = Vec::new();
    for node in &graph.nodes {
        is_computed.push(match ops::rules(&node.op).output {
            OutputKind::Lookup | OutputKind::Whole | OutputKind::Choice { .. } => false,
            OutputKind::Scaled => node.inputs.iter().any(|&input| is_computed[input]),
            OutputKind::Elementwise | OutputKind::Mixed => true,
        });
    }
    is_computed
}

/// The type of each step, from those that its tensors show, or `otherwise` if none shows any.
fn step_precisions(shown: &[BTreeMap<NodeId, Precision>], otherwise: Precision) -> Vec<Precision> {
    let own = Vec::from_iter(shown.iter().map(|step| usual(step.values().copied().collect())));
    let coarsest = own.iter().flatten().max().copied().unwrap_or(otherwise);
    let coarse_steps = shown.iter().zip(&own).filter(|(_, own)| **own == Some(coarsest));
    let in_coarse_steps = BTreeMap::from_iter(coarse_steps.flat_map(|(step, _)| step));
    // A step may have recorded only tensors that are always fine, such as a residual in f32. So it counts as finer
    // only if some tensor is finer in it than in the coarsest steps.
    let settle = |(step, own): (&BTreeMap<NodeId, Precision>, &Option<Precision>)| {
        let has_changed =
            step.iter().any(|(id, now)| in_coarse_steps.get(id).is_some_and(|other| now < *other));
        own.filter(|_| has_changed).unwrap_or(coarsest)
    };
    shown.iter().zip(&own).map(settle).collect()
}
