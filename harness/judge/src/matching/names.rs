//! Finds the node that each tap with an unknown name holds.
//!
//! A right tensor is its node's replay, perhaps in another form. A wrong one is not, and is known in two other ways:
//! `numbering` takes it from the names of the other layers, and `search` from the ops that read it.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_cpu::parallel;
use layerdiff_model::NodeId;
use ndarray::{ArrayRef2, s};

use super::distance::{MARGIN, NEAR, RELATED, SAME, distance, distance_of_ids, may_be_related};
use super::dump::{Dump, Forms, Sources};
use super::form::FittedForm;
use super::readers::Reader;
use super::sample::{Changes, Pass};
use super::tap::TapId;
use crate::ops;

/// The taps that may be each node's output. Any after the first are copies of it.
pub(super) type Matches = BTreeMap<NodeId, Vec<TapId>>;

/// Each round replays the graph once, and gets past one more wrong op that every layer has.
const MAX_ROUNDS: usize = 10;

impl Dump<'_> {
    /// `given` and the taps that were found for other nodes, with the [walk](Self::walk) from all of them. It starts from that of `given`.
    pub fn with_found_names(
        &self,
        given: &Sources,
        (mut pass, mut forms): (Pass, Forms),
    ) -> (Sources, (Pass, Forms)) {
        // What is sure is kept from round to round, as a tensor that is read wrongly in one may hide those after it.
        let (mut sources, mut sure) = (given.clone(), Matches::new());
        for _ in 0..if self.unnamed.is_empty() { 0 } else { MAX_ROUNDS } {
            let replays = || pass.replays.iter().map(|replay| &**replay).enumerate();
            let nearest = parallel::map(&self.unnamed, |&tap| {
                let own = self.computed_from(tap, &sources);
                Some((tap, self.nearest(tap, replays().filter(|(id, _)| !own.contains(id)))?))
            });
            let nearest = BTreeMap::from_iter(nearest.into_iter().flatten());
            let is_near = |tap: &TapId| nearest.get(tap).is_some_and(|&(_, apart)| apart <= NEAR);
            let (near, related): (Matches, Matches) =
                best_taps(nearest.clone()).into_iter().partition(|(_, taps)| is_near(&taps[0]));
            sure.retain(|_, taps| !is_near(&taps[0]));
            sure.extend(near);
            let completed = |sure: &Matches| {
                let is_free = |(_, taps): &(&NodeId, &Vec<TapId>)| {
                    sure.values().all(|others| !others.contains(&taps[0]))
                };
                let all =
                    related.iter().filter(is_free).chain(sure).filter(|(id, _)| !given.contains_key(id));
                let mut found = self.with_numbering(&all.map(|(&id, taps)| (id, taps.clone())).collect());
                found.extend(given);
                found
            };
            let mut next = completed(&sure);
            let whole =
                sources.iter().filter(|(id, tap)| self.graph().nodes[**id].width == self.taps[**tap].width);
            let taken = BTreeSet::from_iter(whole.map(|(_, &tap)| tap));
            let left = Vec::from_iter(
                self.unnamed.iter().copied().filter(|tap| !is_near(tap) && !taken.contains(tap)),
            );
            for search in [Self::in_other_forms, Self::known_by_readers] {
                if next == sources && !left.is_empty() {
                    let more = search(self, &left, &sources, &pass);
                    sure.extend(more);
                    next = completed(&sure);
                }
            }
            if next == sources {
                break;
            }
            sources = next;
            (pass, forms) = self.walk(&sources);
        }
        (sources, (pass, forms))
    }

    /// The unrecorded nodes whose replays are computed from `tap`. Where an op changes little, as a residual sum does,
    /// such a replay is near the tap whether or not the tap is that node's.
    fn computed_from(&self, tap: TapId, sources: &Sources) -> BTreeSet<NodeId> {
        let mut pending = Vec::from_iter(sources.iter().filter(|(_, own)| **own == tap).map(|(&id, _)| id));
        let mut reached = BTreeSet::new();
        while let Some(id) = pending.pop() {
            let readers = self.graph().readers(id).iter().copied();
            pending.extend(readers.filter(|reader| !sources.contains_key(reader) && reached.insert(*reader)));
        }
        reached
    }

    /// The one among some nodes' `replays` that `tap` is nearest to, and their distance, if it is related to any.
    pub fn nearest<'r>(
        &self,
        tap: TapId,
        replays: impl Iterator<Item = (NodeId, &'r ArrayRef2<f32>)>,
    ) -> Option<(NodeId, f64)> {
        let recorded = &self.values[tap];
        let related =
            replays.filter(|(_, replay)| replay.dim() == recorded.dim()).filter_map(|(id, replay)| {
                if self.graph().nodes[id].op.gives_ids() {
                    return (distance_of_ids(recorded, replay) == 0.0).then_some((id, 0.0));
                }
                (!self.taps[tap].holds_integers && may_be_related(recorded, replay)).then_some(())?;
                // Where the tokens' rows are much alike, being near one of them says less.
                let between_rows = distance(&replay.slice(s![1.., ..]), &replay.slice(s![..-1, ..]));
                Some((id, distance(recorded, replay)))
                    .filter(|it| it.1 <= RELATED * between_rows.clamp(0.1, 1.0))
            });
        related.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The taps among `left` that hold an unrecorded node in another form. Two layers are enough to learn the others' names.
    fn in_other_forms(&self, left: &[TapId], sources: &Sources, pass: &Pass) -> Matches {
        const LAYERS: usize = 2;
        let (graph, mut seen) = (self.graph(), BTreeMap::new());
        let mut is_early =
            |id: &NodeId| *seen.entry(self.kind(*id)).and_modify(|n| *n += 1).or_insert(1) <= LAYERS;
        let is_open = |id: &NodeId| !sources.contains_key(id) && !graph.nodes[*id].inputs.is_empty();
        let open = Vec::from_iter((0..self.sample.end).filter(|id| is_early(id) && is_open(id)));
        let proposals = parallel::map(left.iter().filter(|&&tap| !self.taps[tap].holds_integers), |&tap| {
            let mut fits = Vec::from_iter(open.iter().filter_map(|&id| {
                let form = FittedForm::find(graph, id, &self.values[tap], &pass.replays[id], [].into_iter())?;
                let left = distance(&self.undone(id, tap, &form), &pass.replays[id]);
                (left <= NEAR).then_some((left, id, form))
            }));
            fits.sort_by(|a, b| a.0.total_cmp(&b.0));
            // Each column of a tap belongs to the node that it fits best.
            let mut is_taken = vec![false; self.taps[tap].width];
            for (&id, _) in sources.iter().filter(|(_, own)| **own == tap) {
                let form = FittedForm::find(graph, id, &self.values[tap], &pass.replays[id], [].into_iter());
                form.iter()
                    .flat_map(|it| it.columns.iter().flat_map(|it| it.iter()))
                    .for_each(|&at| is_taken[at] = true);
            }
            fits.retain(|(_, id, form)| {
                let all = Vec::from_iter(0..graph.nodes[*id].width);
                let columns = form.columns.as_deref().unwrap_or(&all);
                let is_free = columns.iter().all(|&column| !is_taken[column]);
                columns.iter().filter(|_| is_free).for_each(|&column| is_taken[column] = true);
                is_free
            });
            Vec::from_iter(fits.into_iter().map(|(left, id, _)| (tap, (id, left))))
        });
        best_taps(proposals.into_iter().flatten())
    }

    /// The taps that have one node's name and plainly hold another's tensor, each with that other node.
    ///
    /// Such a tap may also be a fault, as when an op is skipped. So the readers of the named node must show that they
    /// got the right value, unless the tensor is one that is computed from that value.
    pub fn misnamed(&self, sources: &Sources, pass: &Pass) -> Vec<(NodeId, NodeId)> {
        let graph = self.graph();
        let moved = parallel::map(sources, |(&id, &tap)| {
            let (recorded, replay) = (&self.values[tap], &pass.replays[id]);
            let own = distance(recorded, replay);
            (own > NEAR && own.is_finite() && self.named[id].contains(&tap)).then_some(())?;
            let near = |block: usize| &graph.blocks[block.min(graph.blocks.len() - 1)].nodes;
            let near = near(self.block(id).saturating_sub(1)).start..near(self.block(id) + 1).end;
            let is_quick = |id: NodeId| {
                !ops::rules(&graph.nodes[id].op).has_matrix() && !graph.nodes[id].op.has_history()
            };
            let mut later = Changes::from([(id, replay.clone())]);
            let reached = self.sample.propagate(pass, &mut later, near.end, is_quick);
            later.extend(reached);
            let earlier = (near.start..id).map(|other| (other, &*pass.replays[other]));
            let (other, apart) =
                self.nearest(tap, earlier.chain(later.iter().map(|(id, it)| (*id, &**it))))?;
            // A norm without its weight is near its own input, and a product without its factor is its own input. If a form
            // fits as well, its readers decide.
            let in_form = pass.recorded.get(&id).map_or(own, |undone| distance(undone, replay));
            (apart * MARGIN < own.min(in_form)).then_some(())?;
            let readers = self.sample.readers(pass, id, replay, &Changes::from([(id, recorded.clone())]));
            let is_misnamed = match readers.into_iter().max() {
                Some(Reader::TookRecorded) => false,
                Some(Reader::TookExpected) if !sources.contains_key(&other) => true,
                _ => other > id,
            };
            is_misnamed.then_some((id, other))
        });
        moved.into_iter().flatten().collect()
    }
}

/// For each node, the tap that is nearest to it among those that are nearer to no other node, and that tap's copies.
fn best_taps(nearest: impl IntoIterator<Item = (TapId, (NodeId, f64))>) -> Matches {
    let mut all = Vec::from_iter(nearest);
    all.sort_by(|a, b| a.1.1.total_cmp(&b.1.1));
    let (mut matches, mut least) = (Matches::new(), BTreeMap::new());
    for (tap, (id, apart)) in all {
        if apart <= *least.entry(id).or_insert(apart) * (1.0 + SAME) {
            matches.entry(id).or_default().push(tap);
        }
    }
    matches
}
