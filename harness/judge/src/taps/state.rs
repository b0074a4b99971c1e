//! A recorded state of a convolution, a delta rule or a scan.

use layerdiff_core::{Op, Precision};
use layerdiff_model::{Graph, NodeId, StoredTensor};
use layerdiff_trace::Trace;

use crate::taps::naming::owner;

/// A `.conv_state` or a `.state` tap.
#[derive(Clone, Debug)]
pub(crate) struct StateTap {
    /// The canonical name.
    pub tap: String,
    /// The engine's name.
    pub name: String,
    /// The op that keeps it.
    pub node: NodeId,
    pub by_step: Vec<(usize, StoredTensor)>,
}

impl StateTap {
    /// The states that `trace` holds.
    pub fn all(graph: &Graph, trace: &Trace) -> Vec<Self> {
        let find = |(tap, name): (&str, &str)| {
            let node = match tap.rsplit_once('.')? {
                (module, "conv_state") => owner(graph, module, |op| matches!(op, Op::Conv(_)))?,
                (module, "state") => owner(graph, module, |op| {
                    matches!(op, Op::GatedDelta(_) | Op::DeltaRule(_) | Op::SelectiveScan(_))
                })?,
                _ => return None,
            };
            let by_step = trace.stored(tap).map(|(step, tensor)| (step, tensor.clone())).collect();
            Some(Self { tap: tap.to_owned(), name: name.to_owned(), node, by_step })
        };
        trace.taps().filter_map(find).collect()
    }

    /// Its values in all steps.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        self.by_step.iter().filter_map(|(_, tensor)| decoded(tensor)).flatten()
    }

    /// The coarsest of its stored types and the `engine`'s.
    pub fn precision(&self, engine: Precision) -> Precision {
        self.by_step.iter().filter_map(|(_, tensor)| tensor.precision()).fold(engine, Precision::max)
    }
}

/// A tensor's values, if they are floating-point numbers.
pub(crate) fn decoded(tensor: &StoredTensor) -> Option<Vec<f32>> {
    Some(tensor.precision()?.decode(&tensor.bytes))
}
