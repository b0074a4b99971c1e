//! Learns how a dump numbers its layers, so that a wrong tensor is known by the names of its like in other layers.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::NodeId;

use super::dump::{Dump, Kind, Sources};
use super::names::Matches;
use super::tap::TapId;

/// A name as its text with the digits taken out, and its numbers.
type Parsed = (Vec<String>, Vec<i64>);

/// Names that differ in one number, which grows by a fixed step from layer to layer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    /// The name in layer 0.
    first: Parsed,
    /// The index of that number among the name's.
    slot: usize,
    step: i64,
}

/// A rule for one kind of node, with the tap that it gives to each.
struct Applied {
    taps: Sources,
    /// The nodes whose taps were matched to them by their values too.
    agreed: usize,
    /// Whether the number is the layer's, counted from 0 or 1. A running count of nodes fits a few layers by chance.
    counts_layers: bool,
}

impl Dump<'_> {
    /// The taps of `matches`, completed and put right by the rule that each kind of node follows.
    pub fn with_numbering(&self, matches: &Matches) -> Sources {
        let by_name = BTreeMap::from_iter(self.unnamed.iter().map(|&tap| (parse(self.taps[tap].name), tap)));
        let mut by_kind = BTreeMap::<Kind, Vec<(NodeId, i64)>>::new();
        for (id, layer) in (0..self.sample.end).filter_map(|id| Some((id, self.layer(id)?))) {
            by_kind.entry(self.kind(id)).or_default().push((id, layer as i64));
        }
        let owners = BTreeMap::from_iter(
            matches.iter().flat_map(|(&id, taps)| taps.iter().map(move |&tap| (tap, id))),
        );
        let best = |nodes: &Vec<(NodeId, i64)>| self.best_rule(nodes, matches, &owners, &by_name);
        let mut rules = Vec::from_iter(by_kind.values().filter_map(best));
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.agreed));

        // The embedding and the head have no like in other layers, so no rule takes a tap from them.
        let outside = matches.iter().filter(|(id, _)| self.layer(**id).is_none());
        let mut sources = Sources::from_iter(outside.map(|(&id, taps)| (id, taps[0])));
        let mut taken = BTreeSet::from_iter(sources.values().copied());
        let mut assign = |id: NodeId, tap: TapId| {
            let is_shared = self.taps[tap].width > self.graph().nodes[id].width;
            if !sources.contains_key(&id) && (taken.insert(tap) || is_shared) {
                sources.insert(id, tap);
            }
        };
        for Applied { taps, counts_layers, .. } in rules {
            for (id, tap) in taps {
                let is_matched = matches.get(&id).is_some_and(|own| own.contains(&tap));
                let is_open = !matches.contains_key(&id) && !owners.contains_key(&tap);
                let is_outside = owners.get(&tap).is_some_and(|&owner| self.layer(owner).is_none());
                if is_matched || is_open || counts_layers && !is_outside {
                    assign(id, tap);
                }
            }
        }
        matches.iter().for_each(|(&id, taps)| taps.iter().for_each(|&tap| assign(id, tap)));
        sources
    }

    /// The rule that agrees with most of the `nodes` of one kind, each of which comes with its layer. There is none if two
    /// numbers in a name could be the layer's, or if it gives more taps that are other tensors than taps that it agrees with.
    fn best_rule(
        &self,
        nodes: &[(NodeId, i64)],
        matches: &Matches,
        owners: &BTreeMap<TapId, NodeId>,
        by_name: &BTreeMap<Parsed, TapId>,
    ) -> Option<Applied> {
        const LAYERS: usize = 3;
        let matched = nodes.iter().filter_map(|(id, layer)| Some((matches.get(id)?, *layer))).take(LAYERS);
        let seen =
            Vec::from_iter(matched.flat_map(|(taps, layer)| taps.iter().map(move |&tap| (tap, layer))));
        let mut rules = BTreeMap::new();
        for &(tap, layer) in &seen {
            let (text, numbers) = parse(self.taps[tap].name);
            for slot in 0..numbers.len() {
                let steps = seen.iter().filter_map(|&(other, at)| {
                    let (other_text, others) = parse(self.taps[other].name);
                    (other_text == text && at > layer).then(|| (others[slot] - numbers[slot]) / (at - layer))
                });
                for step in steps.chain([1]).filter(|&step| step > 0) {
                    let mut first = (text.clone(), numbers.clone());
                    first.1[slot] -= step * layer;
                    rules.insert(Rule { first, slot, step }, self.taps[tap].width);
                }
            }
        }
        let mut applied = Vec::from_iter(rules.iter().filter_map(|(rule, &width)| {
            let tap_of = |&(id, layer): &(NodeId, i64)| {
                let mut name = rule.first.clone();
                name.1[rule.slot] += rule.step * layer;
                let fits =
                    |tap: &TapId| [width, self.graph().nodes[id].width].contains(&self.taps[*tap].width);
                Some((id, by_name.get(&name).copied().filter(fits)?))
            };
            let taps = Sources::from_iter(nodes.iter().filter_map(tap_of));
            let is_agreed =
                |(id, tap): &(&NodeId, &TapId)| matches.get(id).is_some_and(|own| own.contains(tap));
            let (agreed, others): (Vec<_>, Vec<_>) = taps.iter().partition(is_agreed);
            let is_other_tensor = |(id, tap): &&(&NodeId, &TapId)| {
                self.taps[**tap].width == self.graph().nodes[**id].width
                    && owners.get(tap).is_some_and(|&owner| self.layer(owner).is_some())
            };
            let (agreed, conflicts) = (agreed.len(), others.iter().filter(is_other_tensor).count());
            let counts_layers = rule.step == 1 && (0..=1).contains(&rule.first.1[rule.slot]);
            let holds = if counts_layers { agreed >= conflicts.max(1) } else { agreed > 1 && conflicts == 0 };
            // The node that computes a tensor goes before its copies, also in one layer where the two differ.
            let is_origin = taps.values().all(|&tap| !self.taps[tap].is_move)
                && agreed + usize::from(counts_layers && conflicts == 0 && agreed > 1) >= nodes.len();
            let score =
                (if is_origin { nodes.len() } else { agreed }, is_origin, agreed, taps.len() - conflicts);
            holds.then_some((score, &rule.first.0, Applied { taps, agreed, counts_layers }))
        }));
        applied.sort_by_key(|(score, ..)| std::cmp::Reverse(*score));
        let is_ambiguous = matches!(&applied[..], [a, b, ..] if a.0 == b.0 && a.0.0 == 1 && a.1 == b.1 && a.2.taps != b.2.taps);
        applied.into_iter().next().filter(|_| !is_ambiguous).map(|(.., applied)| applied)
    }
}

fn parse(name: &str) -> Parsed {
    let (mut text, mut numbers) = (vec![String::new()], Vec::new());
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        let run = String::from_utf8_lossy(run);
        match run.parse::<u32>().ok().filter(|_| run.starts_with(|first: char| first.is_ascii_digit())) {
            Some(number) => {
                numbers.push(number.into());
                text.push(String::new());
            }
            None => text.last_mut().into_iter().for_each(|last| *last += &run),
        }
    }
    (text, numbers)
}

/// The numbers in a name, in order.
pub(super) fn numbers_in(name: &str) -> Vec<i64> {
    parse(name).1
}

/// Arguments for `--map` that give these names, each a pair of the dump's and ours with its layer. The names of a
/// kind share one argument where they differ only in the layer's number.
pub(super) fn maps(pairs: &[(&str, &str, Option<usize>)]) -> Vec<String> {
    let general = |name: &str, layer: usize| {
        let number = layer.to_string();
        let is_whole = |&(at, _): &(usize, &str)| {
            let is_digit = |next: char| next.is_ascii_digit();
            !name[..at].ends_with(is_digit) && !name[at + number.len()..].starts_with(is_digit)
        };
        let places = name.match_indices(&number).filter(is_whole);
        Vec::from_iter(places.map(|(at, _)| format!("{}{{N}}{}", &name[..at], &name[at + number.len()..])))
    };
    let choices = Vec::from_iter(pairs.iter().map(|&(theirs, ours, layer)| {
        let ours = layer.and_then(|layer| general(ours, layer).into_iter().next());
        let theirs = layer.map(|layer| general(theirs, layer)).unwrap_or_default();
        Vec::from_iter(theirs.iter().filter_map(|theirs| Some(format!("{theirs}={}", ours.as_ref()?))))
    }));
    let mut counts = BTreeMap::<&String, usize>::new();
    choices.iter().flatten().for_each(|map| *counts.entry(map).or_default() += 1);
    let mut listed = BTreeSet::new();
    let all = pairs.iter().zip(&choices).map(|((theirs, ours, _), choices)| {
        let shared = choices.iter().max_by_key(|map| counts[map]).filter(|map| counts[map] > 1);
        shared.cloned().unwrap_or_else(|| format!("{theirs}={ours}"))
    });
    all.filter(|map| listed.insert(map.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::{maps, parse};

    #[test]
    fn names_that_differ_in_their_numbers_have_the_same_text() {
        assert_eq!(parse("blk.03/é+12").0, parse("blk.7/é+0").0);
        assert_eq!(parse("blk.03/é+12").1, [3, 12]);
    }

    #[test]
    fn layers_share_a_map_only_where_the_number_is_theirs() {
        let pairs = [
            ("b0_t1", "m.0.q", Some(0)),
            ("b1_t1", "m.1.q", Some(1)),
            ("h1", "m.0", Some(0)),
            ("h2", "m.1", Some(1)),
            ("t15", "logits", None),
        ];
        assert_eq!(maps(&pairs), ["b{N}_t1=m.{N}.q", "h1=m.0", "h2=m.1", "t15=logits"]);
    }
}
