//! Finds each node's tensors in a trace, where one tensor may stand under several names.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use layerdiff_core::{Allow, Op, Precision, Row, Timeline};
use layerdiff_model::{Graph, NodeId};
use layerdiff_report::Gap;
use layerdiff_trace::{Recorded, Rescaling, Trace, TraceError};

use crate::taps::cache::CacheTap;
use crate::taps::mismatch::{CopyKind, Mismatch, is_cast};
use crate::taps::naming;
use crate::taps::precision::Precisions;
use crate::taps::state::StateTap;

/// What an engine recorded of one node. Its arrays may have any memory layout.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub(crate) output: Option<Recorded>,
    /// The output as later ops get it, if an enclosing module returned something else.
    pub(crate) returned: Option<Recorded>,
    /// The first input as this op got it, if that is not the producer's output bit for bit.
    pub(crate) fed: Option<Recorded>,
    pub(crate) mismatch: Option<Mismatch>,
    /// The node's recorded caches that could not be judged.
    pub(crate) gaps: Vec<Gap>,
    pub(crate) state: Option<StateTap>,
    pub(crate) is_fused: bool,
}

impl Observation {
    /// A tensor that the engine did not compute. Later ops read it, and it is not judged.
    pub fn given(values: Recorded) -> Self {
        Self { returned: Some(values), ..Self::default() }
    }

    /// A result inside a fused kernel. It is replayed, and an error in it shows in the kernel's output.
    pub fn fused() -> Self {
        Self { is_fused: true, ..Self::default() }
    }

    /// The node's output, if any of it was recorded.
    pub fn output(&self) -> Option<&Recorded> {
        self.output.as_ref()
    }
}

impl From<Recorded> for Observation {
    fn from(output: Recorded) -> Self {
        Self { output: Some(output), ..Self::default() }
    }
}

/// For each node, the names of the taps that would hold its output, as such or in a cache.
///
/// Unlike an [`Observer`], it takes a trace in which some taps have other widths than their nodes.
pub(crate) fn names_by_node<'a>(graph: &'a Graph, trace: &'a Trace) -> Vec<Vec<&'a str>> {
    let own = naming::names(graph, trace).unwrap_or_else(|_| naming::in_graph(graph));
    let mut names = naming::with_copies(graph, &own);
    CacheTap::all(graph, trace, Allow::default())
        .iter()
        .for_each(|cache| names[cache.source].push(cache.tap));
    names
}

/// A trace that is matched to a graph, and gives an [`Observation`] of each node.
#[derive(Debug)]
pub struct Observer<'a> {
    pub(crate) graph: &'a Graph,
    pub(super) trace: &'a Trace,
    /// For each node, the names of its output in this trace.
    names: Vec<Vec<&'a str>>,
    /// For each node, the taps that stand for its output. Each later one has rows that those before it lack.
    sources: Vec<Vec<&'a str>>,
    present: Vec<Vec<bool>>,
    caches: Vec<CacheTap<'a>>,
    states: Vec<StateTap>,
    pub(crate) timeline: Arc<Timeline>,
    precisions: Precisions,
    /// The nodes to judge.
    chosen: Range<NodeId>,
}

impl<'a> Observer<'a> {
    /// Checks the shape of every tap that the graph knows.
    pub fn new(graph: &'a Graph, trace: &'a Trace, allow: Allow) -> Result<Self, TraceError> {
        let own = naming::names(graph, trace)?;
        let names = naming::with_copies(graph, &own);
        let (mut sources, mut present) = (Vec::<Vec<&str>>::new(), Vec::new());
        let count = |rows: &[bool]| rows.iter().filter(|&&is_there| is_there).count();
        for (node, names) in graph.nodes.iter().zip(names) {
            let mut found = Vec::new();
            for name in names {
                found.extend(trace.present(name, node.width)?.map(|rows| (name, rows)));
            }
            found.sort_by_key(|(_, rows)| Reverse(count(rows)));
            let mut covered = vec![false; trace.schedule().rows()];
            found.retain(|(_, rows)| {
                let before = count(&covered);
                covered.iter_mut().zip(rows).for_each(|(is_covered, is_there)| *is_covered |= is_there);
                count(&covered) > before
            });
            sources.push(found.iter().map(|(name, _)| *name).collect());
            present.push(covered);
        }
        let (caches, timeline) =
            (CacheTap::all(graph, trace, allow), Arc::new(Timeline::new(trace.schedule())));
        for cache in caches.iter().filter(|cache| sources[cache.source].is_empty()) {
            present[cache.source] = cache.first_written(&timeline).present;
        }
        Ok(Self {
            precisions: Precisions::read(graph, trace, &sources),
            graph,
            trace,
            names: own,
            sources,
            present,
            caches,
            states: StateTap::all(graph, trace),
            timeline,
            chosen: 0..graph.nodes.len(),
        })
    }

    /// Leaves the nodes outside `chosen` unjudged. Those before it are still read where it depends on them.
    #[must_use]
    pub fn only(self, chosen: Range<NodeId>) -> Self {
        Self { chosen, ..self }
    }

    /// Whether the node is chosen and no gap, and any of its output was recorded.
    pub fn is_judged(&self, id: NodeId) -> bool {
        self.is_computed(id) && self.present[id].contains(&true)
    }

    /// Whether the node is chosen, and the graph says how to compute it.
    fn is_computed(&self, id: NodeId) -> bool {
        self.chosen.contains(&id) && !self.graph.gaps.contains_key(&id)
    }

    /// The canonical name of the tap that each chosen node is judged by.
    pub fn judged_taps(&self) -> impl Iterator<Item = &str> {
        self.chosen
            .clone()
            .filter(|&id| self.is_computed(id))
            .filter_map(|id| self.sources[id].first().copied())
    }

    /// Which nodes lack rows that a judged node depends on, and so have to be replayed.
    pub(crate) fn needs_replay(&self) -> Vec<bool> {
        let mut needs_replay = vec![false; self.graph.nodes.len()];
        for (id, node) in self.graph.nodes.iter().enumerate().rev() {
            let is_judged = self.is_judged(id);
            let has_state = self.chosen.contains(&id) && self.states.iter().any(|state| state.node == id);
            let needs_all = needs_replay[id] || has_state || is_judged && node.op.has_history();
            for &input in node.inputs.iter().filter(|input| !self.graph.gaps.contains_key(input)) {
                let mut rows = self.present[input].iter().zip(&self.present[id]);
                needs_replay[input] |=
                    rows.any(|(&has, &is_there)| !has && (is_there && is_judged || needs_all));
            }
        }
        needs_replay
    }

    /// The last chosen node of which anything was recorded: its output, its input, its cache or its state.
    pub fn last_recorded(&self) -> Option<NodeId> {
        self.chosen.clone().rfind(|&id| {
            self.is_judged(id)
                || self.has_recorded_input(id)
                || self.caches.iter().any(|cache| cache.attention == id)
                || self.states.iter().any(|state| state.node == id)
        })
    }

    /// The first node of which any output or input was recorded.
    pub fn first_recorded(&self) -> Option<NodeId> {
        (0..self.graph.nodes.len())
            .find(|&id| self.present[id].contains(&true) || self.has_recorded_input(id))
    }

    fn has_recorded_input(&self, id: NodeId) -> bool {
        self.graph.nodes[id].fed.iter().any(|name| self.trace.stored(name).next().is_some())
    }

    /// The canonical names under which the graph can take a tensor from this trace.
    pub fn known_taps(&self) -> BTreeSet<&str> {
        let fed = self.graph.nodes.iter().flat_map(|node| &node.fed).map(String::as_str);
        let known = self.names.iter().flatten().copied().chain(fed);
        let known = known.chain(self.caches.iter().map(|cache| cache.tap));
        known.chain(self.states.iter().map(|state| &*state.tap)).collect()
    }

    /// The types that the engine computes in, as its values show them.
    pub fn precisions(&self) -> &Precisions {
        &self.precisions
    }

    /// Whether the 16-bit tensors in the trace are the very ones that the engine computed with, if anything tells.
    ///
    /// An engine's sum or product of two tensors is then that of their records, rounded once. It is not if the
    /// engine had more bits than the trace keeps.
    pub fn has_exact_operands(&self) -> Result<Option<bool>, TraceError> {
        const MAX_OPS: usize = 15;
        let mut votes = Vec::new();
        for (id, node) in self.graph.nodes.iter().enumerate() {
            let combine: fn(f32, f32) -> f32 = match node.op {
                _ if votes.len() == MAX_OPS => break,
                Op::Add => |a, b| a + b,
                Op::Mul => |a, b| a * b,
                _ => continue,
            };
            let (ids, by_step) = ([node.inputs[0], node.inputs[1], id], self.precisions.of_node(id));
            let tells = |row: &&Row| {
                by_step[row.step] != Precision::F32 && ids.iter().all(|&id| self.present[id][row.index])
            };
            let Some(row) = self.timeline.rows.iter().rfind(tells) else { continue };
            let [a, b, y] = ids.map(|id| self.output(id, &(row.index..row.index + 1)));
            let (Some(a), Some(b), Some(y)) = (a?, b?, y?) else { continue };
            let round = |value| by_step[row.step].round(value);
            let triples = a.values.iter().zip(&b.values).zip(&y.values);
            let differing = triples.filter(|&((&a, &b), &y)| round(combine(a, b)) != round(y)).count();
            votes.push(differing * 20 < node.width);
        }
        let exact = votes.iter().filter(|&&is_exact| is_exact).count();
        Ok((!votes.is_empty()).then_some(2 * exact >= votes.len()))
    }

    /// Reads `rows` of a node's tensors, and compares their copies. Caches need all rows.
    pub fn observe(&self, id: NodeId, rows: &Range<usize>) -> Result<Observation, TraceError> {
        if !self.is_computed(id) {
            let given = self.output(id, rows)?.map(Observation::given);
            return self.with_given_rows(id, rows, self.rescaled(id, given.unwrap_or_default()));
        }
        let node = &self.graph.nodes[id];
        let mut observation = Observation::default();
        if let Some(&input) = node.inputs.first()
            && let Some(source) = self.passed_on(input)
        {
            // Several ops share a module's input, and a change in it is reported at the first of them.
            let earlier = &self.graph.nodes[input..id];
            let is_first = |name: &str| !earlier.iter().any(|node| node.fed.iter().any(|fed| fed == name));
            (observation.fed, observation.mismatch) =
                self.follow(source, &node.fed, input, rows, is_first)?;
        }
        observation.output = self.output(id, rows)?;
        if let Some(source) = self.sources[id].first() {
            let (returned, mismatch) = self.follow(source, &self.names[id], id, rows, |_| true)?;
            observation.returned =
                returned.filter(|returned| returned.present == self.present[id][rows.clone()]);
            observation.mismatch =
                observation.mismatch.or(mismatch.map(|found| Mismatch { kind: CopyKind::Output, ..found }));
        }
        for cache in self.caches.iter().filter(|cache| cache.attention == id) {
            let (mismatch, is_complete) =
                cache.check(self.output(cache.source, rows)?.as_ref(), &self.timeline);
            observation.mismatch = observation.mismatch.or(mismatch);
            let reason = match self.timeline.rows.iter().any(|row| row.own_width < row.step_width) {
                true => {
                    "a cache is judged only after steps with one sequence; record `k_rope` and `v_proj` in its place"
                }
                false => {
                    "it is quantized, or not laid out as [positions, width]; record it so, in floating point"
                }
            };
            observation.gaps.extend((!is_complete).then(|| Gap::at(cache.name, reason)));
        }
        observation.state = self.states.iter().find(|state| state.node == id).cloned();
        self.with_given_rows(id, rows, self.rescaled(id, observation))
    }

    /// A node's output on the trace's rows of padding.
    pub(crate) fn padding(&self, id: NodeId) -> Option<Vec<(usize, Vec<f32>)>> {
        self.trace.padding(self.sources[id].first()?, self.graph.nodes[id].width)
    }

    /// What turns the engine's values of a node into the reference's, if it has them in another form.
    pub(crate) fn rescaling(&self, id: NodeId) -> Option<&Rescaling> {
        let caches = self.caches.iter().filter(|cache| cache.source == id).map(|cache| &cache.tap);
        self.trace.rescaling(self.sources[id].iter().chain(caches).next()?)
    }

    /// `observation` of node `id` with the reference's values. Its copies were compared as the engine had them.
    fn rescaled(&self, id: NodeId, mut observation: Observation) -> Observation {
        let Observation { output, returned, fed, .. } = &mut observation;
        let input = self.graph.nodes[id].inputs.first().copied();
        for (recorded, node) in [(output, Some(id)), (returned, Some(id)), (fed, input)] {
            if let Some((recorded, rescaling)) = recorded.as_mut().zip(node.and_then(|id| self.rescaling(id)))
            {
                rescaling.apply(&mut recorded.values);
            }
        }
        observation
    }

    /// A node's output from its own tap, or else from the cache that it went into.
    fn output(&self, id: NodeId, rows: &Range<usize>) -> Result<Option<Recorded>, TraceError> {
        if let [source, supplements @ ..] = &self.sources[id][..] {
            let read = |name| self.trace.read_rows(name, self.graph.nodes[id].width, rows);
            let Some(mut output) = read(source)? else { return Ok(None) };
            for name in supplements {
                read(name)?.iter().for_each(|more| output.supplement(more));
            }
            return Ok(Some(output));
        }
        let cache = self.caches.iter().find(|cache| cache.source == id && self.present[id].contains(&true));
        Ok(cache.map(|cache| cache.first_written(&self.timeline)))
    }

    /// The outermost record of a node's output.
    fn passed_on(&self, id: NodeId) -> Option<&'a str> {
        let node = &self.graph.nodes[id];
        let is_full = |name: &&str| matches!(self.trace.present(name, node.width), Ok(Some(rows)) if rows == self.present[id]);
        self.names[id].iter().rev().copied().find(is_full).or(self.sources[id].first().copied())
    }

    /// Follows a tensor from `source` through its `copies`. Gives the last copy if it is not the source
    /// bit for bit, and the first change that is more than a cast and that `is_reported` accepts.
    fn follow(
        &self,
        source: &str,
        copies: &[impl AsRef<str>],
        id: NodeId,
        rows: &Range<usize>,
        is_reported: impl Fn(&str) -> bool,
    ) -> Result<(Option<Recorded>, Option<Mismatch>), TraceError> {
        let width = self.graph.nodes[id].width;
        let (mut previous, mut last, mut mismatch) = (source, None::<Recorded>, None);
        for name in copies.iter().map(AsRef::as_ref).filter(|name| self.trace.stored(name).next().is_some()) {
            if !self.trace.are_identical(previous, name, rows)
                && let (Some(mut original), Some(copy)) =
                    (self.trace.read_rows(previous, width, rows)?, self.trace.read_rows(name, width, rows)?)
            {
                // Each name may have been recorded in other steps.
                if original.present.contains(&false) {
                    last.iter().chain(&self.output(id, rows)?).for_each(|other| original.supplement(other));
                }
                // A dump may have widened a copy that the engine cast to its own type.
                let precision = copy.precision.max(self.precisions.coarsest());
                let mut as_cast = Recorded { precision, ..copy.clone() };
                if self.graph.fed_from_outside.contains(&id) {
                    self.leave_out_given_rows(&mut as_cast, rows);
                }
                if mismatch.is_none() && is_reported(name) && !is_cast(&original, &as_cast) {
                    mismatch = Some(Mismatch {
                        original,
                        copy: Recorded { precision: copy.precision, ..as_cast },
                        kind: CopyKind::Input,
                    });
                }
                last = Some(copy);
            }
            previous = name;
        }
        Ok((last, mismatch))
    }
}
