//! Finds each node's tensors in a trace, where one tensor may stand under several names.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use layerdiff_core::{Op, Precision};
use layerdiff_model::{Graph, NodeId};
use layerdiff_trace::{Recorded, Trace, TraceError};

use crate::cache::Cache;
use crate::mismatch::{Mismatch, Place, is_cast};
use crate::naming;
use crate::precision::precision_of;
use crate::rounding::Allow;
use crate::state::State;
use crate::timeline::Timeline;

/// What an engine recorded of one node.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub(crate) output: Option<Recorded>,
    /// The output as later ops get it, if an enclosing module returned something else.
    pub(crate) returned: Option<Recorded>,
    /// The first input as this op got it, if that is not the producer's output bit for bit.
    pub(crate) fed: Option<Recorded>,
    pub(crate) mismatch: Option<Mismatch>,
    /// The node's recorded caches that could not be judged.
    pub(crate) unjudged: Vec<String>,
    pub(crate) state: Option<State>,
    pub(crate) is_fused: bool,
}

impl Observation {
    /// A tensor that the engine did not compute. Later ops read it, and it is not judged.
    pub fn given(values: Recorded) -> Self {
        Self { returned: Some(values), ..Self::default() }
    }

    /// A result inside a fused kernel. It is replayed, and the kernel's output answers for it.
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

/// A trace, matched to a graph.
#[derive(Debug)]
pub struct Observer<'a> {
    graph: &'a Graph,
    trace: &'a Trace,
    /// For each node, the names of its output in this trace.
    names: Vec<Vec<&'a str>>,
    /// For each node, the tap that stands for its output.
    sources: Vec<Option<&'a str>>,
    present: Vec<Vec<bool>>,
    caches: Vec<Cache<'a>>,
    states: Vec<State>,
    pub(crate) timeline: Arc<Timeline>,
    precision: Precision,
    /// For each node, further taps of its output, with rows that its source lacks.
    supplements: Vec<Vec<&'a str>>,
    /// The nodes to judge.
    chosen: Range<NodeId>,
}

impl<'a> Observer<'a> {
    /// Checks the shape of every tap that the graph knows.
    pub fn new(graph: &'a Graph, trace: &'a Trace, allow: Allow) -> Result<Self, TraceError> {
        let own = naming::names(graph, trace)?;
        let mut names: Vec<Vec<&str>> = Vec::new();
        for (node, own) in graph.nodes.iter().zip(&own) {
            names.push(own.clone());
            if let Some(&input) = node.inputs.first() {
                names[input].extend(node.fed.iter().map(String::as_str));
            }
        }
        let (mut sources, mut supplements, mut present) =
            (Vec::<Option<&str>>::new(), Vec::new(), Vec::new());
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
            sources.push(found.first().map(|(name, _)| *name));
            supplements.push(found.iter().skip(1).map(|(name, _)| *name).collect());
            present.push(covered);
        }
        let (caches, timeline) = (Cache::all(graph, trace, allow), Arc::new(Timeline::new(trace.schedule())));
        for cache in caches.iter().filter(|cache| sources[cache.source].is_none()) {
            present[cache.source] = cache.first_written(&timeline).present;
        }

        let computed = graph.nodes.iter().zip(&sources).filter(|(node, _)| !matches!(node.op, Op::Embed(_)));
        let precision = precision_of(trace, computed.filter_map(|(_, source)| *source));
        Ok(Self {
            precision,
            supplements,
            graph,
            trace,
            names: own,
            sources,
            present,
            caches,
            states: State::all(graph, trace),
            timeline,
            chosen: 0..graph.nodes.len(),
        })
    }

    /// Leaves the nodes outside `chosen` unjudged. Those before it are still read where it depends on them.
    #[must_use]
    pub fn only(self, chosen: Range<NodeId>) -> Self {
        Self { chosen, ..self }
    }

    /// Whether the node is chosen, and any of its output was recorded.
    pub fn is_judged(&self, id: NodeId) -> bool {
        self.chosen.contains(&id) && self.present[id].contains(&true)
    }

    /// Which nodes lack rows that a judged node depends on, and so have to be replayed.
    pub(crate) fn bridged(&self) -> Vec<bool> {
        let mut bridged = vec![false; self.graph.nodes.len()];
        for (id, node) in self.graph.nodes.iter().enumerate().rev() {
            let is_judged = self.is_judged(id);
            let needs_all = bridged[id] || is_judged && node.op.has_history();
            for &input in &node.inputs {
                let mut rows = self.present[input].iter().zip(&self.present[id]);
                bridged[input] |= rows.any(|(&has, &is_there)| !has && (is_there && is_judged || needs_all));
            }
        }
        bridged
    }

    /// The trace's own names of the tensors that are no part of the graph.
    pub fn unknown_taps(&self) -> Vec<String> {
        let fed = self.graph.nodes.iter().flat_map(|node| &node.fed).map(String::as_str);
        let known = self.names.iter().flatten().copied().chain(fed);
        let known = known.chain(self.caches.iter().map(|cache| cache.tap));
        let known: BTreeSet<&str> = known.chain(self.states().map(|state| &*state.tap)).collect();
        let unknown = self.trace.taps().filter(|(canonical, _)| !known.contains(canonical));
        unknown.map(|(_, own)| own.to_owned()).chain(self.trace.strays().iter().cloned()).collect()
    }

    /// The type that the engine computes in: see [`precision_of`].
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Reads `rows` of a node's tensors, and compares their copies. Caches need all rows.
    pub fn observe(&self, id: NodeId, rows: &Range<usize>) -> Result<Observation, TraceError> {
        if !self.chosen.contains(&id) {
            return Ok(self.output(id, rows)?.map(Observation::given).unwrap_or_default());
        }
        let node = &self.graph.nodes[id];
        let mut observation = Observation::default();
        if let Some(&input) = node.inputs.first()
            && let Some(source) = self.passed_on(input)
        {
            // Several ops share a module's input, and the first of them answers for it.
            let earlier = &self.graph.nodes[input..id];
            let is_first = |name: &str| !earlier.iter().any(|node| node.fed.iter().any(|fed| fed == name));
            (observation.fed, observation.mismatch) =
                self.follow(source, &node.fed, input, rows, is_first)?;
        }
        observation.output = self.output(id, rows)?;
        if let Some(source) = self.sources[id] {
            let (returned, mismatch) = self.follow(source, &self.names[id], id, rows, |_| true)?;
            observation.returned =
                returned.filter(|returned| returned.present == self.present[id][rows.clone()]);
            observation.mismatch =
                observation.mismatch.or(mismatch.map(|found| Mismatch { place: Place::Output, ..found }));
        }
        for cache in self.caches.iter().filter(|cache| cache.attention == id) {
            let (mismatch, is_complete) =
                cache.check(self.output(cache.source, rows)?.as_ref(), &self.timeline);
            observation.mismatch = observation.mismatch.or(mismatch);
            observation.unjudged.extend((!is_complete).then(|| cache.name.to_owned()));
        }
        observation.state = self.states().find(|state| state.node == id).cloned();
        Ok(observation)
    }

    /// The states that are not past the last judged node, where the walk may end.
    fn states(&self) -> impl Iterator<Item = &State> {
        let is_reached =
            |id| !self.chosen.contains(&id) || (id..self.chosen.end).any(|id| self.is_judged(id));
        self.states.iter().filter(move |state| is_reached(state.node))
    }

    /// A node's output from its own tap, or else from the cache that it went into.
    fn output(&self, id: NodeId, rows: &Range<usize>) -> Result<Option<Recorded>, TraceError> {
        if let Some(source) = self.sources[id] {
            let read = |name| self.trace.read_rows(name, self.graph.nodes[id].width, rows);
            let Some(mut output) = read(source)? else { return Ok(None) };
            for &name in &self.supplements[id] {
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
        self.names[id].iter().rev().copied().find(is_full).or(self.sources[id])
    }

    /// Follows a tensor from `source` through its `copies`. Gives the last copy if it is not the source
    /// bit for bit, and the first change that is more than a cast and that `answers_for` accepts.
    fn follow(
        &self,
        source: &str,
        copies: &[impl AsRef<str>],
        id: NodeId,
        rows: &Range<usize>,
        answers_for: impl Fn(&str) -> bool,
    ) -> Result<(Option<Recorded>, Option<Mismatch>), TraceError> {
        let width = self.graph.nodes[id].width;
        let (mut previous, mut last, mut mismatch) = (source, None, None);
        for name in copies.iter().map(AsRef::as_ref).filter(|name| self.trace.stored(name).next().is_some()) {
            if !self.trace.are_identical(previous, name, rows)
                && let (Some(original), Some(copy)) =
                    (self.trace.read_rows(previous, width, rows)?, self.trace.read_rows(name, width, rows)?)
            {
                // A dump may have widened a copy that the engine cast to its own type.
                let as_cast = Recorded { precision: copy.precision.max(self.precision), ..copy.clone() };
                if mismatch.is_none() && answers_for(name) && !is_cast(&original, &as_cast) {
                    mismatch = Some(Mismatch { original, copy: copy.clone(), place: Place::Input });
                }
                last = Some(copy);
            }
            previous = name;
        }
        Ok((last, mismatch))
    }
}
