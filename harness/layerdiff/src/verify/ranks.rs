//! Judges a run whose tensors are split over several ranks, each with a trace of its own.
//!
//! Split taps are joined. Taps that every rank has whole should agree, and if they do not, each rank's are judged.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Precision, Rounding};
use layerdiff_model::{Graph, NodeId, graph_order};
use layerdiff_report::wording::list;
use layerdiff_report::{Evidence, Fault, Observed};
use layerdiff_trace::{Ranks, Shard, Trace};

use super::Verify;
use super::partial_sums::{PARTIAL, PartialSum};
use crate::{Error, Report};

/// Partial sums differ from each other by about their own size, and copies that were rounded otherwise by far less than
/// this share of it.
const FAR_APART: f32 = 0.1;

impl Verify<'_> {
    /// As [`run`](Self::run), for a tensor-parallel engine that wrote one trace for each rank.
    pub fn run_ranks(&self, traces: &[Trace]) -> Result<Report, Error> {
        let (first, others) = traces.split_first().ok_or(Error::NoTokens)?;
        if others.is_empty() && first.metadata().rank.is_none() {
            return self.run(first);
        }
        let split = Split::new(self.model.graph(), Ranks::new(first, others)?);
        let (whole, own) = (split.joined(0), self.clone().allow(Rounding::RoundedPartialSums));
        let (mut evidence, figures) = own.gather(&whole)?;
        let mut wrong_on =
            BTreeMap::from_iter(evidence.faults.iter().map(|fault| (fault.tap.clone(), vec![0])));
        for rank in (1..traces.len()).filter(|_| !split.disputed.is_empty()) {
            let (more, _) =
                own.clone().drift(false).gather_with_logprobs(&split.joined(rank), Precision::F32)?;
            for fault in more.faults {
                let ranks = wrong_on.entry(fault.tap.clone()).or_default();
                evidence.faults.extend(ranks.is_empty().then_some(fault));
                ranks.push(rank);
            }
            evidence
                .gaps
                .extend(Vec::from_iter(more.gaps.into_iter().filter(|gap| !evidence.gaps.contains(gap))));
        }
        evidence.faults.iter_mut().for_each(|fault| split.qualify(fault, &wrong_on[&fault.tap]));
        let chosen = self.layers.nodes(split.graph)?;
        for &name in &split.partial {
            let node = split.nodes.get(name.trim_end_matches(PARTIAL)).copied();
            if node.is_none_or(|node| chosen.contains(&node)) {
                PartialSum { split: &split, whole: &whole, name, node }.add_to(&mut evidence)?;
            }
        }
        split.finish(&mut evidence, &whole);
        Ok(self.conclude(&whole, evidence, figures))
    }
}

/// How the taps of a run lie over its ranks.
pub(super) struct Split<'a> {
    pub graph: &'a Graph,
    pub ranks: Ranks<'a>,
    /// The node that each of the graph's names stands for.
    nodes: BTreeMap<&'a str, NodeId>,
    /// The copies of each tap.
    pub copies: BTreeMap<&'a str, Vec<Vec<Shard>>>,
    /// The taps that hold each rank's part of a sum.
    partial: BTreeSet<&'a str>,
    /// The other taps whose copies differ.
    disputed: BTreeSet<&'a str>,
}

impl<'a> Split<'a> {
    fn new(graph: &'a Graph, ranks: Ranks<'a>) -> Self {
        let mut nodes = BTreeMap::new();
        for (id, node) in graph.nodes.iter().enumerate() {
            nodes.extend(node.names.iter().map(|name| (name.as_str(), id)));
            nodes.extend(
                node.inputs
                    .first()
                    .into_iter()
                    .flat_map(|&input| node.fed.iter().map(move |name| (name.as_str(), input))),
            );
        }
        let width = |name: &str| nodes.get(name.trim_end_matches(PARTIAL)).map(|&id| graph.nodes[id].width);
        let copies =
            BTreeMap::from_iter(ranks.taps().into_iter().map(|name| (name, ranks.copies(name, width(name)))));
        let mut split =
            Self { graph, ranks, nodes, copies, partial: BTreeSet::new(), disputed: BTreeSet::new() };
        for (&name, copies) in &split.copies {
            let agrees = |copy: &Vec<Shard>| {
                copy.iter().zip(&copies[0]).all(|(a, b)| split.ranks.agree(name, [a.rank, b.rank]))
            };
            if name.ends_with(PARTIAL) || !copies.iter().all(agrees) && split.is_before_reduction(name) {
                split.partial.insert(name);
            } else if !copies.iter().all(agrees) {
                split.disputed.insert(name);
            }
        }
        split
    }

    /// The recorded taps that hold the output of `node`.
    pub fn taps_of(&self, node: NodeId) -> impl Iterator<Item = &'a str> {
        self.copies.keys().copied().filter(move |name| self.nodes.get(name) == Some(&node))
    }

    fn is_split(&self, name: &str) -> bool {
        self.copies.get(name).is_some_and(|copies| copies[0].len() > 1)
    }

    /// Whether the copies of `name` are the ranks' parts of a sum, although their name does not say so.
    fn is_before_reduction(&self, name: &str) -> bool {
        let Some(node) = self.nodes.get(name).map(|&id| &self.graph.nodes[id]) else { return false };
        let has_whole_input =
            node.inputs.iter().flat_map(|&id| self.taps_of(id)).any(|tap| !self.is_split(tap));
        let is_of_experts =
            node.names.iter().any(|own| [".mlp", "experts", "moe"].iter().any(|end| own.ends_with(end)));
        let has_named_parts =
            node.names.iter().any(|own| self.copies.contains_key(&*format!("{own}{PARTIAL}")));
        let is_sum = is_of_experts || matches!(node.op, Op::Matmul(_) | Op::Embed(_)) && !has_whole_input;
        is_sum && !has_named_parts && !self.is_split(name) && self.is_far_apart(name)
    }

    /// Whether the copies of `name` differ by far more than rounding.
    pub fn is_far_apart(&self, name: &str) -> bool {
        let Some(copies) = self.copies.get(name) else { return false };
        let values = |copy: &Vec<Shard>| {
            let tensors = self.ranks.all()[copy[0].rank].tensors(name);
            Vec::from_iter(
                tensors.iter().flat_map(|tensor| tensor.rows.clone().flat_map(|row| tensor.row(row).values)),
            )
        };
        let first = values(&copies[0]);
        copies[1..].iter().any(|copy| {
            let apart = values(copy).iter().zip(&first).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
            apart > FAR_APART.powi(2) * first.iter().map(|value| value * value).sum::<f32>()
        })
    }

    /// The run with the copies that `rank` has a part in, and without partial sums.
    fn joined(&self, rank: usize) -> Trace {
        let own = |copies: &'_ Vec<Vec<Shard>>| {
            copies.iter().position(|copy| copy.iter().any(|it| it.rank == rank))
        };
        let taps = self.copies.iter().filter(|(name, _)| !self.partial.contains(*name));
        self.ranks.joined(taps.map(|(&name, copies)| (name, &copies[own(copies).unwrap_or(0)][..])))
    }

    /// Says on which ranks `fault` was found, or that a difference between the ranks may be all that it shows.
    fn qualify(&self, fault: &mut Fault, ranks: &[usize]) {
        let name = fault.canonical_tap();
        let is_disputed = self.disputed.contains(&*name);
        let earlier = self.disputed.iter().filter(|other| graph_order(other) < graph_order(&name));
        let mixes_ranks = self.is_split(&name) || !fault.missing_taps.is_empty();
        if name.ends_with("topk_ids") && is_disputed {
            fault.doubt = Some(
                "the ranks record other experts; record the choice as it is before they are split".to_owned(),
            );
        } else if let Some(earlier) = earlier.max_by_key(|other| graph_order(other))
            && mixes_ranks
            && !(is_disputed && self.is_far_apart(&name))
        {
            fault.doubt =
                Some(format!("the ranks disagree on {earlier}, so its parts come from different inputs"));
        } else if is_disputed {
            let ranks = list(&Vec::from_iter(ranks.iter().map(|rank| format!("rank {rank}"))));
            fault.observed.push(Observed::new(
                "ranks-disagree",
                format!("the ranks should hold the same values, and differ; it is wrong on {ranks}"),
            ));
        }
    }

    /// Puts the faults in the order of the model, and turns them into doubts if the run cannot be replayed.
    fn finish(&self, evidence: &mut Evidence, whole: &Trace) {
        evidence.faults.sort_by_cached_key(|fault| {
            let name = fault.canonical_tap();
            self.nodes.get(name.trim_end_matches(PARTIAL)).copied().unwrap_or(usize::MAX)
        });
        super::doubt_if_unmodelled(whole, evidence);
        evidence.engine = format!("{}, {} ranks", evidence.engine, self.ranks.all().len());
    }
}
