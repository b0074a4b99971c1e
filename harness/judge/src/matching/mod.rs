//! Finds from their values what the taps of a trace hold, where their names or their forms are not the reference's.
//!
//! `dump` reads a few rows of every tap, and `sample` replays the graph on those rows. `names` then gives each unknown tap
//! the node that it is nearest to, `form` and `shift` find the form in which a tap holds its node, and `settle` and
//! `shifted` keep the forms that `readers` shows to be undone. The result is a trace in the reference's names and forms, which
//! is judged as any other is. So nothing here can pass a tensor. It only decides what the tensor is held against.

mod copies;
mod distance;
mod dump;
mod form;
mod names;
mod numbering;
mod readers;
mod report;
mod sample;
mod search;
mod settle;
mod shift;
mod shifted;
mod tap;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_core::Precision;
use layerdiff_model::{Graph, NodeId, canonical_path};
use layerdiff_report::{Evidence, Fault, Gap};
use layerdiff_trace::{Alias, Form, Trace};

use self::copies::Rest;
use self::distance::{RELATED, SAME, distance};
use self::dump::{Dump, Sources};
use self::readers::Reader;
use self::sample::{Changes, Pass};
use self::settle::Settled;
use self::tap::{Tap, TapId};

/// What the taps of one trace were found to hold.
pub struct Matching<'a> {
    trace: &'a Trace,
    dump: Dump<'a>,
    sources: Sources,
    pass: Pass,
    settled: Settled,
    rest: Rest,
    /// The taps that have one node's name and hold another's tensor, each with that other node.
    misnamed: BTreeMap<TapId, NodeId>,
    /// The taps that were taken for a node and then given up.
    withdrawn: Vec<Gap>,
}

impl<'a> Matching<'a> {
    /// Looks into the taps that `graph` has no name for, that are too wide, or that were wrong when the trace was `judged`
    /// as it is. Only the `nodes` and the block after them count. `None` if that finds nothing new.
    pub fn find(
        graph: &'a Graph,
        nodes: &Range<NodeId>,
        trace: &'a Trace,
        judged: Option<&Evidence>,
    ) -> Option<Self> {
        let next = graph.blocks.iter().find(|block| block.nodes.end > nodes.end);
        let wrong = canonical_taps(judged.map_or(&[], |evidence| &evidence.faults));
        let dump = Dump::read(graph, next.map_or(nodes.end, |block| block.nodes.end), trace, &wrong)?;
        let (mut given, mut misnamed) = (dump.by_name(), BTreeMap::new());
        let mut walked = dump.walk(&given);
        for (named, held) in dump.misnamed(&given, &walked.0) {
            let Some(tap) = given.remove(&named) else { continue };
            given.extend(dump.named[named].get(1).map(|&other| (named, other)));
            given.entry(held).or_insert(tap);
            misnamed.insert(tap, held);
        }
        if !misnamed.is_empty() {
            walked = dump.walk(&given);
        }
        let (mut sources, (pass, forms)) = dump.with_found_names(&given, walked);
        let (mut pass, fitted) = dump
            .with_shifts(&sources, &pass, &forms)
            .unwrap_or((pass, Settled { forms, ..Settled::default() }));
        let mut settled = dump.settle(&sources, &mut pass, &fitted.forms);
        settled.unconfirmed.extend(fitted.unconfirmed);
        sources.retain(|id, tap| {
            dump.taps[*tap].width == graph.nodes[*id].width || settled.forms.contains_key(id)
        });
        let gaps = judged.map(|evidence| {
            BTreeSet::from_iter(evidence.gaps.iter().flat_map(|gap| &gap.taps).map(String::as_str))
        });
        let is_open = |&tap: &TapId| {
            let Tap { name, own_name, .. } = dump.taps[tap];
            // The copies of a tensor are no longer seen to be copies once its columns are moved.
            !trace.import_info().inner_nodes.contains(name)
                && (!settled.forms.is_empty() || gaps.as_ref().is_none_or(|gaps| gaps.contains(own_name)))
        };
        let rest = dump.rest(
            &sources,
            &settled.forms,
            &Vec::from_iter(dump.unnamed.iter().copied().filter(is_open)),
        );
        let is_same = misnamed.is_empty() && settled.forms.is_empty() && rest.copies.is_empty();
        let matching = Self { trace, dump, sources, pass, settled, rest, misnamed, withdrawn: Vec::new() };
        (!is_same || matching.found().next().is_some()).then_some(matching)
    }

    /// The trace in the reference's names and forms.
    pub fn trace(&self) -> Trace {
        let (Dump { taps, named, .. }, graph) = (&self.dump, self.dump.graph());
        let alias = |name: String, tap: TapId, form| Alias {
            name,
            source: taps[tap].name.into(),
            width: taps[tap].width,
            form,
        };
        // A misnamed tap that no node takes must still be a copy of one that is judged.
        let copies = self.misnamed.keys().filter(|&tap| !self.sources.values().any(|source| source == tap));
        let mut aliases = Vec::from_iter(
            copies.map(|&tap| alias(format!("{} (as recorded)", taps[tap].name), tap, Form::default())),
        );
        for (&id, &source) in &self.sources {
            let form = self.settled.forms.get(&id).map(|form| form.form(&graph.nodes[id]));
            if !named[id].contains(&source) {
                aliases.push(alias(
                    graph.nodes[id].name().to_owned(),
                    source,
                    form.clone().unwrap_or_default(),
                ));
            }
            // The other columns of an inner node are still one, and something judged must follow them.
            if taps[source].width > graph.nodes[id].width && self.is_inner(source) {
                aliases.push(alias(taps[source].name.to_owned(), source, Form::default()));
            }
            let Some(form) = form else { continue };
            let is_alike = |tap: &&TapId| taps[**tap].width == taps[source].width;
            let own = named[id].iter().filter(is_alike).filter(|tap| !self.misnamed.contains_key(tap));
            aliases.extend(own.map(|&tap| alias(taps[tap].name.to_owned(), tap, form.clone())));
        }
        self.trace.with_aliases(&aliases, &Vec::from_iter(self.rest.copies.iter().map(|&tap| taps[tap].name)))
    }

    /// Gives up each name that was found for a tensor with one of these `faults`, unless it is certain. A tensor that the
    /// graph lacks, such as a product before its bias, may be near one that it has. Returns whether any was given up.
    pub fn withdraw_uncertain(&mut self, faults: &[Fault]) -> bool {
        let wrong = canonical_taps(faults);
        let is_wrong = |id: NodeId| wrong.contains(self.dump.graph().nodes[id].name());
        let mut uncertain = Vec::new();
        let found = self.found().filter(|(_, tap)| !self.misnamed.contains_key(tap));
        for like in self.dump.by_kind(found.map(|(id, _)| id)).into_values() {
            let wrong =
                Vec::from_iter(like.iter().filter(|&&id| is_wrong(id)).map(|&id| (id, self.reader(id))));
            let is_known = 2 * wrong.len() <= like.len()
                || wrong
                    .iter()
                    .any(|&(id, reader)| reader == Some(Reader::TookRecorded) || self.is_exact(id));
            uncertain.extend(wrong.into_iter().filter(|&(id, reader)| {
                !is_known || reader == Some(Reader::TookExpected) && self.distance(id) > RELATED
            }));
        }
        for &(id, reader) in &uncertain {
            let (apart, ours) = (100.0 * self.distance(id), self.dump.graph().nodes[id].name());
            let Some(tap) = self.sources.remove(&id).map(|tap| &self.dump.taps[tap]) else { continue };
            self.settled.forms.remove(&id);
            if reader != Some(Reader::TookExpected)
                || !self.trace.import_info().inner_nodes.contains(tap.name)
            {
                let reason = format!(
                    "it is {apart:.2}% from {ours}, and nothing shows whether it is that tensor with a fault or \
                     another one; if it is that, give it that name with --map"
                );
                self.withdrawn.push(Gap::at(tap.own_name, reason));
            }
        }
        !uncertain.is_empty()
    }

    fn is_inner(&self, tap: TapId) -> bool {
        self.trace.import_info().inner_nodes.contains(self.dump.taps[tap].name)
    }

    /// The nodes whose taps do not have their names.
    fn found(&self) -> impl Iterator<Item = (NodeId, TapId)> {
        self.sources
            .iter()
            .map(|(&id, &tap)| (id, tap))
            .filter(|(id, tap)| !self.dump.named[*id].contains(tap))
    }

    /// How far the tap of node `id` is from its replay.
    fn distance(&self, id: NodeId) -> f64 {
        self.pass
            .recorded
            .get(&id)
            .map_or(f64::INFINITY, |recorded| distance(recorded, &self.pass.replays[id]))
    }

    /// Whether most rows of the tap of node `id` are within one rounding of its replay, which no other tensor is.
    fn is_exact(&self, id: NodeId) -> bool {
        let values = &self.dump.values[self.sources[&id]];
        let holds = |precision: &Precision| values.iter().all(|&x| x.is_nan() || precision.round(x) == x);
        let precision = Precision::ALL.into_iter().rfind(holds).unwrap_or_default();
        self.distance(id) <= precision.unit_roundoff().max(SAME)
    }

    /// Whether the ops after node `id` read its tap, or something nearer to its replay.
    fn reader(&self, id: NodeId) -> Option<Reader> {
        let recorded = Changes::from([(id, self.pass.recorded.get(&id)?.clone())]);
        self.dump.sample.readers(&self.pass, id, &self.pass.replays[id], &recorded).into_iter().max()
    }
}

fn canonical_taps(faults: &[Fault]) -> BTreeSet<String> {
    faults.iter().map(|fault| canonical_path(&fault.tap)).collect()
}
