//! Decides which of the forms that fit are ways of writing the engine, and which are faults.
//!
//! A form is right if the ops that read the tensor undo it. They may pass it on first, as RoPE passes on a factor, so
//! the nodes are taken from the last to the first. Where a fault hides the answer, the other layers give it.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::NodeId;

use super::distance::{NEAR, distance};
use super::dump::{Dump, Forms, Sources};
use super::form::FittedForm;
use super::readers::Reader;
use super::sample::{Changes, Pass};

/// A factor that moves a tensor by less than this is far more likely a mistake than a way to avoid overflow.
const SLIGHT: f64 = 0.5;

/// The forms to undo before judging.
#[derive(Default)]
pub(super) struct Settled {
    pub forms: Forms,
    /// The nodes whose form nothing was seen to undo. A run that has one cannot pass.
    pub unconfirmed: BTreeSet<NodeId>,
}

/// What a form's readers make of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Confirmed,
    /// It is a usual form, and its readers are wrong, disagree or were not recorded.
    Open,
    /// The readers take the tensor as it is.
    Refuted,
    /// Nothing speaks for it.
    Unlikely,
}

impl Dump<'_> {
    /// Keeps those of the `fitted` forms that are borne out. `pass` is left with the others as they were recorded.
    pub fn settle(&self, sources: &Sources, pass: &mut Pass, fitted: &Forms) -> Settled {
        let by_kind = self.by_kind(sources.keys().copied());
        let (mut forms, mut outcomes) = (fitted.clone(), BTreeMap::new());
        for &id in fitted.keys().rev() {
            outcomes.insert(id, self.settle_one(id, sources, pass, &mut forms, &by_kind[&self.kind(id)]));
        }
        let has = |id: &NodeId, outcome| outcomes.get(id) == Some(&outcome);
        let mut unconfirmed = BTreeSet::from_iter(fitted.keys().copied().filter(|id| has(id, Outcome::Open)));
        for like in by_kind.values() {
            let is_plain = |id: &NodeId| {
                !fitted.contains_key(id) && distance(&self.values[sources[id]], &pass.replays[*id]) <= NEAR
            };
            let confirmed = Vec::from_iter(like.iter().filter(|id| has(id, Outcome::Confirmed)));
            let votes =
                |id: &NodeId| confirmed.iter().filter(|other| fitted[id].is_like(&fitted[other])).count();
            let against = like.iter().filter(|id| is_plain(id) || has(id, Outcome::Refuted)).count();
            // Where each layer has an order or a factor of its own, none can lend its form to another.
            let is_shared = |id: &NodeId| votes(id) > against && 2 * votes(id) > confirmed.len();
            let Some(&usual) = confirmed.iter().max_by_key(|id| votes(id)).filter(|id| is_shared(id)) else {
                continue;
            };
            let has_own = |id: &NodeId| {
                votes(usual) == 1 && has(id, Outcome::Open) && !fitted[id].is_like(&fitted[usual])
            };
            let shape = |id: &NodeId| (self.graph().nodes[*id].width, self.taps[sources[id]].width);
            for id in like.iter().filter(|id| !has(id, Outcome::Confirmed) && !is_plain(id)) {
                if shape(id) == shape(usual) && !has_own(id) {
                    let mut form = fitted[usual].clone();
                    form.shift = forms.get(id).and_then(|own| own.shift.clone());
                    forms.insert(*id, form);
                    unconfirmed.remove(id);
                    unconfirmed.extend(has(id, Outcome::Refuted).then_some(id));
                }
            }
        }
        forms.retain(|_, form| !form.is_empty());
        Settled { forms, unconfirmed }
    }

    /// Asks the readers of node `id`, and takes its form out of `forms` and `pass` if they speak against it.
    pub fn settle_one(
        &self,
        id: NodeId,
        sources: &Sources,
        pass: &mut Pass,
        forms: &mut Forms,
        like: &[NodeId],
    ) -> Outcome {
        let outcome = self.outcome(id, sources, pass, forms, like);
        if matches!(outcome, Outcome::Refuted | Outcome::Unlikely) {
            pass.record(id, self.as_recorded(id, sources[&id], &forms[&id]));
            forms.insert(id, forms[&id].as_recorded(self.taps[sources[&id]].width));
        }
        outcome
    }

    /// `like` has the recorded nodes of the same kind in all layers.
    fn outcome(&self, id: NodeId, sources: &Sources, pass: &Pass, forms: &Forms, like: &[NodeId]) -> Outcome {
        let form = &forms[&id];
        if form.is_only_cut() {
            // The column of a logit is its token's id, so only padding at the end changes nothing.
            let moves_ids = id >= self.graph().output() && form.moves_columns();
            return if moves_ids { Outcome::Open } else { Outcome::Confirmed };
        }
        let as_recorded =
            |(&id, form): (&NodeId, &FittedForm)| (id, self.as_recorded(id, sources[&id], form));
        let (own, undone) = (Changes::from([as_recorded((&id, form))]), &pass.recorded[&id]);
        let mut readers = self.sample.readers(pass, id, undone, &own);
        if readers.contains(&Reader::Wrong) {
            // The reader may have taken several inputs as they are, such as both the queries and the keys.
            let nearby = forms.iter().filter(|(other, _)| self.block(**other) == self.block(id));
            let all = self.sample.readers(pass, id, undone, &nearby.map(as_recorded).collect());
            readers.extend(all.into_iter().filter(|&reader| reader == Reader::TookRecorded));
        }
        let count = |is_counted: &dyn Fn(&FittedForm) -> bool| {
            like.iter().filter(|other| forms.get(other).is_some_and(is_counted)).count()
        };
        let is_alone = like.len() == 1 || 2 * count(&|other| !other.is_only_cut()) <= like.len();
        let is_shared = |one: &FittedForm| 2 * count(&|other| other.is_like(one)) > like.len();
        let has_own_order =
            || form.keeps_values() && !is_alone && !like.iter().filter_map(|id| forms.get(id)).any(is_shared);
        let is_slight = distance(&own[&id], undone) < SLIGHT;
        let is_everywhere = is_shared(form);
        let is_plausible = form.is_usual() || !is_alone || !is_slight;
        match readers.iter().max() {
            Some(Reader::TookRecorded) if is_plausible && readers.contains(&Reader::TookExpected) => {
                Outcome::Open
            }
            Some(Reader::TookRecorded) => Outcome::Refuted,
            Some(Reader::TookExpected) if is_plausible => Outcome::Confirmed,
            Some(Reader::Indifferent) if is_everywhere && !is_alone && !is_slight => Outcome::Confirmed,
            Some(Reader::Wrong | Reader::Unclear) | None
                if is_everywhere && form.is_usual() || has_own_order() =>
            {
                Outcome::Open
            }
            None if !is_alone => Outcome::Open,
            _ => Outcome::Unlikely,
        }
    }
}
