//! Decides which inner nodes of an engine's graph may stay unjudged.
//!
//! Such a node is a step within an op, so an error in it shows in the tensors that are computed from it. That makes it
//! harmless only if one of those was judged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_model::{Graph, NodeId};
use layerdiff_report::Gap;
use layerdiff_trace::Trace;

const LOGITS: &str = "logits";
const NOTHING_FOLLOWS: &str = "it matches no tensor of the model, and nothing that follows it was judged; record the run \
                               up to the logits, or give it the model's name with --map";
const NOTHING_MATCHED: &str = "no tensor of its layer matches one of the model's; check that the engine ran this \
                               checkpoint on these tokens, or name the layers' outputs with --map";

const MAY_FOLLOW_LOGITS: &str = "it is as wide as the logits and matches no tensor of the model, so it may come after \
                                 them; if it is the logits, give it that name with --map";

/// How far the judged tensors of a trace reach.
pub(super) struct Reach<'a> {
    graph: &'a Graph,
    trace: &'a Trace,
    /// The last judged node of each step.
    last: BTreeMap<usize, NodeId>,
    /// The layers that the judge was asked for, and of which it got no tensor.
    empty_layers: BTreeSet<usize>,
}

impl<'a> Reach<'a> {
    /// The judge was asked for these `nodes`, and took the taps `judged`.
    pub fn new(graph: &'a Graph, nodes: &Range<NodeId>, trace: &'a Trace, judged: &[&str]) -> Self {
        let judged = BTreeSet::from_iter(judged.iter().copied());
        let mut recorded = BTreeSet::new();
        for (id, node) in
            graph.nodes.iter().enumerate().filter(|_| !trace.import_info().inner_nodes.is_empty())
        {
            let inputs = node.fed.iter().filter_map(|name| Some((*node.inputs.first()?, name)));
            let taps = node.names.iter().map(|name| (id, name)).chain(inputs);
            for (id, name) in taps.filter(|(_, name)| judged.contains(name.as_str())) {
                recorded.extend(trace.stored(name).map(|(step, _)| (id, step)));
            }
        }
        let is_empty = |own: &Range<NodeId>| recorded.range((own.start, 0)..(own.end, 0)).next().is_none();
        let empty =
            graph.blocks.iter().filter(|block| nodes.contains(&block.output()) && is_empty(&block.nodes));
        let empty_layers = empty.filter_map(|block| block.layer).collect();
        Self { graph, trace, last: recorded.into_iter().map(|(id, step)| (step, id)).collect(), empty_layers }
    }

    /// The gaps that the inner nodes leave which are no taps, such as attention's scores.
    pub fn gaps_without_rows(&self) -> impl Iterator<Item = Gap> {
        self.trace.import_info().rowless_nodes.iter().filter_map(|name| self.gap(name, name))
    }

    /// The gap that the unjudged inner node `name` leaves, if any. `own` is the dump's name for it.
    pub fn gap(&self, name: &str, own: &str) -> Option<Gap> {
        // Masks, scores and routers hold −∞ on purpose.
        let non_finite = self.trace.non_finite(name).filter(|&value| value != f32::NEG_INFINITY);
        let layers = &self.trace.import_info().inner_layers;
        let layer = layers.get(name).copied();
        // A node of no known layer may come anywhere before the logits.
        let block = self.graph.blocks.iter().rfind(|block| layer.is_some() && block.layer == layer);
        let end = block.map_or(self.graph.output(), |block| block.output());
        let mut steps = self.trace.stored(name).map(|(step, _)| step).peekable();
        let is_followed = match steps.peek() {
            Some(_) => steps.all(|step| self.last.get(&step) >= Some(&end)),
            None => self.last.values().any(|&last| last >= end),
        };
        let is_in_empty_layer = match layer {
            Some(layer) => self.empty_layers.contains(&layer),
            None => layers.is_empty() && !self.empty_layers.is_empty(),
        };
        Gap::non_finite(own, non_finite)
            .or_else(|| {
                (layer.is_none() && self.may_follow_logits(name)).then(|| Gap::at(own, MAY_FOLLOW_LOGITS))
            })
            .or_else(|| is_in_empty_layer.then(|| Gap::at(own, NOTHING_MATCHED)))
            .or_else(|| (!is_followed).then(|| Gap::at(own, NOTHING_FOLLOWS)))
    }

    /// Whether the tap `name` may be the engine's real result. It is not if the dump itself names its logits.
    fn may_follow_logits(&self, name: &str) -> bool {
        let (head, width) = (self.graph.blocks.last(), self.graph.nodes[self.graph.output()].width);
        let earlier = &self.graph.nodes[..head.map_or(0, |head| head.nodes.start)];
        self.trace.stored(LOGITS).next().is_none()
            && self.trace.tensors(name).first().is_some_and(|tensor| tensor.width == width)
            && earlier.iter().all(|node| node.width != width)
    }
}
