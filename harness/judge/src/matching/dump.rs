//! The taps of a trace on the rows of a sample, and the node that each is taken for.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_cpu::parallel;
use layerdiff_model::{Graph, NodeId, kind_of};
use layerdiff_trace::{Trace, is_cache_or_state};
use ndarray::ArcArray2;

use super::distance::{NEAR, SAME, distance};
use super::form::FittedForm;
use super::sample::{Changes, Pass, Sample};
use super::tap::{Tap, TapId};
use crate::taps::names_by_node;

/// The tap that each node's output is taken from. Several nodes share a tap that is wider than they are.
pub(super) type Sources = BTreeMap<NodeId, TapId>;

/// The form of each node whose tap is not simply the reference's tensor.
pub(super) type Forms = BTreeMap<NodeId, FittedForm>;

/// What stands before and after the layer in a node's name, which is the same for its like in every layer.
pub(super) type Kind<'a> = (&'a str, &'a str);

pub(super) struct Dump<'a> {
    pub sample: Sample<'a>,
    pub taps: Vec<Tap<'a>>,
    /// Each tap on the rows of the sample.
    pub values: Vec<ArcArray2<f32>>,
    /// For each node, the taps that have one of its names, or hold it as a cache. The first stands for the node.
    pub named: Vec<Vec<TapId>>,
    /// The taps whose names the graph does not have.
    pub unnamed: Vec<TapId>,
}

impl<'a> Dump<'a> {
    /// Reads the taps of the nodes before `end`. The sample has rows of each tap that is unnamed, too wide or `wrong`.
    /// `None` if there is no such tap.
    pub fn read(graph: &'a Graph, end: NodeId, trace: &'a Trace, wrong: &BTreeSet<String>) -> Option<Self> {
        let taps = Vec::from_iter(trace.taps().filter_map(|names| Tap::of(trace, names)));
        let ids = BTreeMap::from_iter(taps.iter().enumerate().map(|(id, tap)| (tap.name, id)));
        let (mut named, mut unnamed) = (Vec::new(), BTreeSet::from_iter(0..taps.len()));
        let mut questioned = BTreeSet::new();
        for (node, names) in graph.nodes.iter().zip(names_by_node(graph, trace)) {
            let mut own = Vec::from_iter(names.iter().filter_map(|name| ids.get(name).copied()));
            own.retain(|&tap| {
                let Tap { name, width, .. } = taps[tap];
                let is_wider = width > node.width && !matches!(trace.present(name, node.width), Ok(Some(_)));
                questioned.extend((is_wider || wrong.contains(name)).then_some(tap));
                is_wider || width == node.width
            });
            named.push(own);
        }
        for name in graph.nodes.iter().flat_map(|node| node.names.iter().chain(&node.fed)) {
            ids.get(&**name).map(|tap| unnamed.remove(tap));
        }
        unnamed.retain(|&tap| !is_cache_or_state(taps[tap].name));
        questioned.extend(&unnamed);
        let sample = Sample::new(graph, end, trace.schedule(), questioned.iter().map(|&tap| &taps[tap]))?;
        let values = parallel::map(&taps, |tap| tap.read(&sample.rows));
        let mut unnamed = Vec::from_iter(unnamed);
        unnamed.sort_by_key(|&tap| taps[tap].is_move);
        Some(Self { sample, taps, values, named, unnamed })
    }

    pub fn graph(&self) -> &'a Graph {
        self.sample.graph
    }

    pub fn kind(&self, id: NodeId) -> Kind<'a> {
        kind_of(self.graph().nodes[id].name())
    }

    /// These `nodes`, grouped by their kind.
    pub fn by_kind(&self, nodes: impl Iterator<Item = NodeId>) -> BTreeMap<Kind<'a>, Vec<NodeId>> {
        let mut by_kind = BTreeMap::<Kind, Vec<NodeId>>::new();
        nodes.for_each(|id| by_kind.entry(self.kind(id)).or_default().push(id));
        by_kind
    }

    /// The decoder layer that node `id` is in.
    pub fn layer(&self, id: NodeId) -> Option<usize> {
        self.graph().blocks[self.block(id)].layer
    }

    /// The index of the block that node `id` is in.
    pub fn block(&self, id: NodeId) -> usize {
        self.graph().blocks.partition_point(|block| block.nodes.end <= id)
    }

    /// Each node's tap, going by names alone.
    pub fn by_name(&self) -> Sources {
        let all = self.named[..self.sample.end].iter().enumerate();
        all.filter_map(|(id, taps)| Some((id, *taps.first()?))).collect()
    }

    /// The values of `tap` as those of node `id`, with `form` undone.
    pub fn undone(&self, id: NodeId, tap: TapId, form: &FittedForm) -> ArcArray2<f32> {
        form.form(&self.graph().nodes[id]).undo(&self.values[tap])
    }

    /// The same with nothing undone, apart from leaving out the columns of other tensors.
    pub fn as_recorded(&self, id: NodeId, tap: TapId, form: &FittedForm) -> ArcArray2<f32> {
        self.undone(id, tap, &form.as_recorded(self.taps[tap].width))
    }

    /// Replays the graph from these `sources`, each in the form that fits it. No reader has been asked about those yet.
    pub fn walk(&self, sources: &Sources) -> (Pass, Forms) {
        self.walk_refined(sources, |_, _, _| None)
    }

    /// The same, where `refine` may give a node a better form than the one that was found for its replay.
    pub fn walk_refined(
        &self,
        sources: &Sources,
        refine: impl Fn(NodeId, Option<&FittedForm>, &ArcArray2<f32>) -> Option<FittedForm>,
    ) -> (Pass, Forms) {
        let (graph, mut forms, mut latest) = (self.graph(), Forms::new(), BTreeMap::<Kind, NodeId>::new());
        let pass = self.sample.walk(|id, pass| {
            let (node, tap) = (&graph.nodes[id], *sources.get(&id)?);
            let (recorded, replay) = (&self.values[tap], &pass.replays[id]);
            if distance(recorded, replay) > SAME {
                let related = node.inputs.iter().chain(latest.get(&self.kind(id)));
                let hints = related.filter_map(|other| forms.get(other)?.columns.as_ref());
                let found = FittedForm::find(graph, id, recorded, replay, hints);
                let found = found.or_else(|| self.inherited(id, sources, &forms, pass));
                if let Some(found) = refine(id, found.as_ref(), replay).or(found) {
                    forms.insert(id, found);
                    latest.insert(self.kind(id), id);
                }
            }
            let form = forms.get(&id).map(|form| form.form(node)).unwrap_or_default();
            (form.columns.is_some() || self.taps[tap].width == node.width).then_some((&self.taps[tap], form))
        });
        (pass, forms)
    }

    /// The form that a wrong tensor would have if it were right, which is that of its input. There is none if the op is
    /// right for the input as it was recorded, because the op then knows nothing of that form.
    fn inherited(&self, id: NodeId, sources: &Sources, forms: &Forms, pass: &Pass) -> Option<FittedForm> {
        let (node, recorded) = (&self.graph().nodes[id], &self.values[sources[&id]]);
        let &[input] = &node.inputs[..] else { return None };
        let is_alike =
            !node.op.is_matmul() && [self.graph().nodes[input].width, node.width] == [recorded.ncols(); 2];
        let form = forms.get(&input).filter(|_| is_alike)?;
        let changes = Changes::from([(input, self.as_recorded(input, sources[&input], form))]);
        let replays = [&pass.replays[id], &self.sample.replay(id, pass, &changes)];
        let is_wrong = replays.iter().all(|replay| distance(recorded, replay) > NEAR);
        Some(form.passed_on()).filter(|form| is_wrong && !form.is_only_cut())
    }
}
