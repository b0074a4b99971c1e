//! Lists each known mistake with the ops of a span that may make it, from the likeliest on.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::Op;
use layerdiff_cpu::parallel;
use layerdiff_model::{NodeId, split_layer};
use ndarray::s;

use super::replay::{SpanReplay, role};
use crate::ops::{self, Guess, Mistake, Piece, tile_around};

/// One mistake in one set of ops.
pub(super) struct Attempt {
    pub mistake: &'static Mistake,
    /// In graph order. Those in which the mistake cannot be made stay right.
    pub nodes: Vec<NodeId>,
    /// Those nodes in words, and their kind of op.
    pub place: String,
    pub op: &'static str,
    /// A node in which it can be made, and the guesses for that.
    pub example: NodeId,
    pub guesses: Vec<Guess>,
    /// Whether it lets a token see later ones, so that it cannot be replayed on a part of a step.
    pub looks_ahead: bool,
}

/// A mistake that can be made in some node, with its guesses and whether it looks ahead.
type Possible = (&'static Mistake, Vec<Guess>, bool);

/// Every attempt that `mistakes` allow in the span.
///
/// Each op's file lists its common mistakes first. So the first of every op come before the later ones of any, and all
/// ops of a kind come before a part of them. Matrix products are late, as their mistakes take longest to replay.
pub(super) fn attempts(replay: &SpanReplay, mistakes: &[&'static Mistake]) -> Vec<Attempt> {
    /// A mistake that this many kinds of op can make says little about any, and comes this many places later.
    const GENERAL: (usize, usize) = (3, 8);
    let (graph, span) = (replay.span.graph, replay.span);
    // The nodes of one role in layers of one kind allow the same mistakes, so the first of them stands for all.
    let mut firsts = BTreeMap::new();
    let mut example = |id: NodeId| match replay.crosses_layers {
        true => *firsts
            .entry((role(&graph.nodes[id]), graph.nodes[id].op.name(), is_sliding(replay, id)))
            .or_insert(id),
        false => id,
    };
    let examples = BTreeMap::from_iter(span.nodes.iter().map(|&id| (id, example(id))));
    let distinct = BTreeSet::from_iter(examples.values().copied());
    let possible = BTreeMap::from_iter(parallel::map(distinct, |id| (id, possible_in(replay, id, mistakes))));
    let mut kinds = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (&id, (mistake, ..)) in possible.iter().flat_map(|(id, all)| all.iter().map(move |each| (id, each))) {
        kinds.entry(mistake.id).or_default().insert(graph.nodes[id].op.name());
    }

    let mut all = Vec::new();
    for (nodes, place, is_whole_kind) in sets(replay) {
        let (op, mut seen) = (&graph.nodes[nodes[0]].op, BTreeSet::new());
        let weight = if is_whole_kind { 1 } else { 4 } * if op.is_matmul() { 4 } else { 1 };
        for example in BTreeSet::from_iter(nodes.iter().map(|id| examples[id])) {
            for (rank, &(mistake, ref guesses, looks_ahead)) in possible[&example].iter().enumerate() {
                let rank = 1 + rank + if kinds[mistake.id].len() >= GENERAL.0 { GENERAL.1 } else { 0 };
                let (nodes, place, guesses) = (nodes.clone(), place.clone(), guesses.clone());
                let attempt = Attempt { mistake, nodes, place, op: op.name(), example, guesses, looks_ahead };
                all.extend(seen.insert(mistake.id).then_some((rank * weight, attempt)));
            }
        }
    }
    if replay.budget.is_some() {
        all.sort_by_key(|(order, _)| *order);
    }
    all.into_iter().map(|(_, attempt)| attempt).collect()
}

/// The sets of nodes that may share a mistake, each in words and with whether it has all ops of its kind.
///
/// Within a layer, they are each op and each kind of op. Over several, an engine runs the same code in all. They are
/// then each kind of op, and its part that is in the layers, in one module, in one role or in one kind of layer.
fn sets(replay: &SpanReplay) -> Vec<(Vec<NodeId>, String, bool)> {
    let graph = replay.span.graph;
    let mut groups = BTreeMap::<(usize, &str, String), Vec<NodeId>>::new();
    for &id in &replay.span.nodes {
        let (node, op) = (&graph.nodes[id], graph.nodes[id].op.name());
        let words = if matches!(node.op, Op::Unary(_) | Op::Binary(_)) { "element-wise op" } else { op };
        let mut places = vec![Some(format!("every {words}"))];
        if replay.crosses_layers {
            let is_in_layer = replay.block_of(id).layer.is_some();
            let module =
                split_layer(node.name()).and_then(|(_, _, rest)| rest.trim_matches('.').rsplit_once('.'));
            let window = if is_sliding(replay, id) { "with" } else { "without" };
            places.extend([
                is_in_layer.then(|| format!("every {words} of the layers")),
                Some(format!("every {}", role(node))),
                module.map(|(module, _)| format!("every {words} of {module}")),
                is_in_layer.then(|| format!("every {words} of the layers {window} a sliding window")),
            ]);
        } else {
            places.push(Some(node.name().to_owned()));
        }
        for (level, place) in places.into_iter().enumerate() {
            place.into_iter().for_each(|place| groups.entry((level, op, place)).or_default().push(id));
        }
    }
    let mut sets = BTreeMap::new();
    for ((level, _, place), nodes) in groups {
        let place = if let [only] = nodes[..] { graph.nodes[only].name().to_owned() } else { place };
        sets.entry(nodes).or_insert((place, level == 0));
    }
    sets.into_iter().map(|(nodes, (place, is_whole_kind))| (nodes, place, is_whole_kind)).collect()
}

/// Whether the layer of node `id` attends through a sliding window.
fn is_sliding(replay: &SpanReplay, id: NodeId) -> bool {
    let nodes = &replay.span.graph.nodes[replay.block_of(id).nodes.clone()];
    nodes.iter().filter_map(|node| node.op.as_attention()).any(|op| op.window.is_some())
}

/// Those of `mistakes` that node `id` can make.
fn possible_in(replay: &SpanReplay, id: NodeId, mistakes: &[&'static Mistake]) -> Vec<Possible> {
    let (piece, neighbours) = (replay.piece(id, &replay.wrong_rows), replay.neighbours(id));
    // A few rows of a matrix allow the same mistakes as all do.
    let (part, _) = tile_around(piece.op, 0, replay.span.graph.nodes[id].width);
    let (site, small) =
        (ops::site(piece.clone(), &neighbours), ops::site(Piece { op: &part, ..piece }, &neighbours));
    let possible = |&mistake: &&'static Mistake| {
        let guesses = (mistake.guesses)(&site);
        let guess = *guesses.iter().find(|&&guess| (mistake.run)(&small, guess).is_some())?;
        Some((mistake, guesses, replay.budget.is_some() && looks_ahead(replay, id, mistake, guess)))
    };
    mistakes.iter().filter_map(possible).collect()
}

/// Whether, under `mistake`, the token before the sample's last one depends on what that one puts in the cache.
fn looks_ahead(replay: &SpanReplay, id: NodeId, mistake: &Mistake, guess: Guess) -> bool {
    let last = replay.sample[replay.sample.len() - 1];
    if replay.span.graph.nodes[id].op.cache_width().is_none() || last.position == last.step_start {
        return false;
    }
    let mut piece = replay.piece(id, &replay.timeline.rows[last.index - 1..last.index]);
    let run = |piece: &Piece| (mistake.run)(&ops::site(piece.clone(), &[]), guess);
    let before = run(&piece);
    for input in (0..piece.inputs.len()).filter(|&input| piece.op.looks_back_at(input)) {
        piece.inputs[input].slice_mut(s![last.position.., ..]).mapv_inplace(|x| x + 1.0);
    }
    run(&piece) != before
}
