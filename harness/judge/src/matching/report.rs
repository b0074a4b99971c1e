//! Says in a report which names and forms were found.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::{NodeId, canonical_path};
use layerdiff_report::wording::{list, numbered};
use layerdiff_report::{Evidence, FoundForm, Gap, ModelRun};

use super::Matching;
use super::numbering::maps;

impl Matching<'_> {
    /// Completes what was found in [`Matching::trace`]. Its tensors get the dump's own names back, and what the matching
    /// leaves open becomes a gap.
    pub fn add_to(&self, evidence: &mut Evidence, figures: &mut ModelRun) {
        let (graph, taps) = (self.dump.graph(), &self.dump.taps);
        let pairs =
            Vec::from_iter(self.found().map(|(id, tap)| (taps[tap].own_name, graph.nodes[id].name(), id)));
        let theirs = BTreeMap::from_iter(pairs.iter().map(|&(theirs, ours, _)| (ours, theirs)));
        for fault in &mut evidence.faults {
            if let Some(&theirs) = theirs.get(&*canonical_path(&fault.tap)) {
                fault.known_as = Some(std::mem::replace(&mut fault.tap, theirs.to_owned()));
            }
        }
        for tap in evidence.gaps.iter_mut().flat_map(|gap| &mut gap.taps) {
            theirs.get(&**tap).into_iter().for_each(|&theirs| *tap = theirs.to_owned());
        }
        evidence.gaps.splice(0..0, self.gaps());

        // One name cannot be mapped to several, so a fused tensor is listed among the forms alone.
        let is_alone =
            |id: &NodeId| self.sources.values().filter(|&tap| *tap == self.sources[id]).count() == 1;
        let alone = pairs.iter().filter(|(.., id)| is_alone(id));
        figures.names =
            maps(&Vec::from_iter(alone.map(|&(theirs, ours, id)| (theirs, ours, self.dump.layer(id)))));
        figures.forms = self.forms();
        figures.logits_tap = self.sources.get(&graph.output()).map(|&tap| taps[tap].name.to_owned());
    }

    fn gaps(&self) -> impl Iterator<Item = Gap> {
        let unconfirmed = self.settled.unconfirmed.iter().filter_map(|id| {
            let (tap, form) = (&self.dump.taps[*self.sources.get(id)?], self.settled.forms.get(id)?);
            let reason = format!(
                "it {}, which is right only if the ops that read it undo that, and no tap shows that they all do; record \
                 their outputs",
                form.text(self.dump.graph(), *id, tap.width)
            );
            Some(Gap::at(tap.own_name, reason))
        });
        self.withdrawn.iter().cloned().chain(unconfirmed).chain(self.rest.gaps.iter().cloned())
    }

    /// One for each form, with the kinds of tensor that have it.
    fn forms(&self) -> Vec<FoundForm> {
        let (graph, taps) = (self.dump.graph(), &self.dump.taps);
        let mut groups = Vec::<(String, Vec<(NodeId, &str)>)>::new();
        let mut add = |text: String, id: NodeId, tap| match groups.iter_mut().find(|group| group.0 == text) {
            Some(group) => group.1.push((id, tap)),
            None => groups.push((text, vec![(id, tap)])),
        };
        for (&id, form) in self.settled.forms.iter().filter(|(id, _)| self.sources.contains_key(id)) {
            let tap = &taps[self.sources[&id]];
            add(form.text(graph, id, tap.width), id, tap.own_name);
        }
        for (&tap, &id) in &self.misnamed {
            add(format!("was recorded as {}", taps[tap].own_name), id, taps[tap].own_name);
        }
        let form = |(text, members): (String, Vec<(NodeId, &str)>)| {
            let layers = BTreeSet::from_iter(members.iter().filter_map(|&(id, _)| self.dump.layer(id)));
            let (mut kinds, mut seen) = (Vec::new(), BTreeSet::new());
            for &(id, _) in members.iter().filter(|(id, _)| seen.insert(self.dump.kind(*id))) {
                kinds.push(match self.dump.kind(id) {
                    _ if layers.len() < 2 || self.dump.layer(id).is_none() => {
                        graph.nodes[id].name().to_owned()
                    }
                    (before, after) => format!("{before}N{after}"),
                });
            }
            let place =
                if layers.len() < 2 { String::new() } else { format!("in {}, ", numbered("layer", layers)) };
            let each = if kinds.len() > 1 { "each of " } else { "" };
            let taps = members.iter().map(|(_, tap)| (*tap).to_owned()).collect();
            FoundForm { taps, text: format!("{place}{each}{} {text}", list(&kinds)) }
        };
        groups.into_iter().map(form).collect()
    }
}
