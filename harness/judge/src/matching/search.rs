//! Knows a wrong tensor by the ops that read it, where no other layer has it right.
//!
//! Each tap that is left over is tried as the output of each node that nothing vouches for. It is that output if a later
//! op then gives another of the taps, which does not happen by chance.

use std::collections::BTreeSet;

use layerdiff_cpu::parallel;
use layerdiff_model::NodeId;

use super::distance::{MARGIN, NEAR, distance};
use super::dump::{Dump, Sources};
use super::names::Matches;
use super::numbering::numbers_in;
use super::sample::{Changes, Pass, overlaid};
use super::tap::TapId;
use crate::ops;

/// The taps that are tried for one node.
const MAX_TAPS: usize = 12;
/// The blocks whose nodes are tried, from the first that has any. The last layer's output and the head are tried too.
const BLOCKS: usize = 2;

/// Taps that are taken for the outputs of some nodes.
type Guess = Vec<(NodeId, TapId)>;

impl Dump<'_> {
    /// The taps among `left` that the ops after them show to be the outputs of nodes that have none.
    pub fn known_by_readers(&self, left: &[TapId], sources: &Sources, pass: &Pass) -> Matches {
        let (graph, open) = (self.graph(), self.open_nodes(pass));
        let alone =
            |&id: &NodeId| Vec::from_iter(self.likeliest(id, left, pass).into_iter().map(|tap| (id, tap)));
        let mut guesses = Vec::from_iter(open.iter().flat_map(alone).map(|one| vec![one]));
        // A kernel that serves two inputs of one op, as RoPE does, makes both wrong.
        for reader in sources.keys().map(|&id| &graph.nodes[id]) {
            let with_earlier = |&input: &NodeId| {
                let earlier = graph.nodes[input].inputs.iter().filter(|_| !graph.nodes[input].op.is_matmul());
                Vec::from_iter(earlier.chain([&input]).filter(|id| open.contains(id)).flat_map(alone))
            };
            let inputs =
                Vec::from_iter(reader.inputs.iter().filter(|id| open.contains(id)).map(with_earlier));
            if let [first, second, ..] = &inputs[..] {
                let pairs = first.iter().flat_map(|&a| second.iter().map(move |&b| vec![a, b]));
                guesses.extend(pairs.filter(|pair| pair[0].0 != pair[1].0 && pair[0].1 != pair[1].1));
            }
        }
        let scored = parallel::map(guesses, |guess| Some((self.score(&guess, left, pass)?, guess)));
        let mut scored = Vec::from_iter(scored.into_iter().flatten());
        scored.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut found, mut taken) = (Matches::new(), BTreeSet::new());
        for (_, guess) in scored {
            if guess.iter().all(|(id, tap)| !found.contains_key(id) && !taken.contains(tap)) {
                taken.extend(guess.iter().map(|&(_, tap)| tap));
                found.extend(guess.into_iter().map(|(id, tap)| (id, vec![tap])));
            }
        }
        found
    }

    /// Some of the unrecorded nodes after which nothing was recorded, or something that is far from its replay.
    fn open_nodes(&self, pass: &Pass) -> BTreeSet<NodeId> {
        let (graph, mut is_vouched) = (self.graph(), vec![None; self.sample.end]);
        for id in (0..self.sample.end).rev() {
            is_vouched[id] = match pass.recorded.get(&id) {
                Some(recorded) => Some(distance(recorded, &pass.replays[id]) <= NEAR),
                None => graph.readers(id).iter().filter_map(|&reader| *is_vouched.get(reader)?).min(),
            };
        }
        let is_open = |&id: &NodeId| {
            is_vouched[id] != Some(true)
                && !pass.recorded.contains_key(&id)
                && !ops::rules(&graph.nodes[id].op).is_choice()
        };
        let open = Vec::from_iter((0..self.sample.end).filter(is_open));
        let first =
            Vec::from_iter(open.chunk_by(|&a, &b| self.block(a) == self.block(b)).take(BLOCKS).flatten());
        let last_layer = graph.blocks.iter().rfind(|block| block.layer.is_some()).map(|block| block.output());
        open.iter().filter(|id| first.contains(id) || Some(**id) >= last_layer).copied().collect()
    }

    /// The taps that are worth trying for node `id`: first those with its layer in their names, and then the nearest.
    fn likeliest(&self, id: NodeId, left: &[TapId], pass: &Pass) -> Vec<TapId> {
        let (layer, width) = (self.layer(id).map(|layer| layer as i64), self.graph().nodes[id].width);
        let fitting =
            left.iter().filter(|&&tap| self.taps[tap].width == width && !self.taps[tap].holds_integers);
        let mut ranked = Vec::from_iter(fitting.map(|&tap| {
            let first = numbers_in(self.taps[tap].name).first().copied();
            let rank = [layer, layer.map(|layer| layer + 1)].iter().position(|&number| number == first);
            (rank.unwrap_or(2), distance(&self.values[tap], &pass.replays[id]), tap)
        }));
        ranked.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        ranked.into_iter().take(MAX_TAPS).map(|(.., tap)| tap).collect()
    }

    /// How near the best tensor that follows from `guess` comes to a tap, if that is near and was not before.
    fn score(&self, guess: &Guess, left: &[TapId], pass: &Pass) -> Option<f64> {
        let (graph, last) = (self.graph(), guess.iter().map(|&(id, _)| id).max()?);
        let filled = |&(id, tap): &(NodeId, TapId)| (id, overlaid(&pass.replays[id], &self.values[tap]));
        let mut changes = Changes::from_iter(guess.iter().map(filled));
        let block = graph.blocks.get(self.block(last + 1))?;
        let reached = self.sample.propagate(pass, &mut changes, block.nodes.end, |_| true);
        changes.retain(|id, _| guess.iter().all(|(own, _)| own != id));
        let recorded = reached.iter().filter_map(|(&id, replay)| Some((id, replay, pass.recorded.get(&id)?)));
        let unknown = changes.iter().flat_map(|(&id, replay)| {
            let related =
                left.iter().filter(move |&&tap| self.nearest(tap, [(id, &**replay)].into_iter()).is_some());
            related.map(move |&tap| (id, replay, &self.values[tap]))
        });
        let scores = recorded.chain(unknown).filter_map(|(id, replay, tap)| {
            let (apart, before) = (distance(tap, replay), distance(tap, &pass.replays[id]));
            // An op that changes little would explain a tap by the tap itself, or by a copy.
            let is_new = |&(_, own): &(NodeId, TapId)| distance(tap, &self.values[own]) > MARGIN * apart;
            (apart <= NEAR && MARGIN * apart < before && guess.iter().all(is_new)).then_some(apart)
        });
        scores.min_by(f64::total_cmp)
    }
}
