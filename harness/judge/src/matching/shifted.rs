//! Decides which [`Shift`]s are ways of writing the engine.
//!
//! A slightly wrong scale and a missing bias are common faults. So a shift counts only for a kind of tensor that has one
//! in most layers, and whose readers are seen to undo it. Any other trace is left as it was.

use std::collections::BTreeSet;

use layerdiff_model::NodeId;
use ndarray::ArcArray2;

use super::distance::{SAME, distance};
use super::dump::{Dump, Forms, Kind, Sources};
use super::form::FittedForm;
use super::readers::Reader;
use super::sample::{Changes, Pass};
use super::settle::Settled;
use super::shift::Shift;
use crate::ops;

impl<'a> Dump<'a> {
    /// What takes the place of a walk's `pass` and `forms`, if the engine has shifts.
    pub fn with_shifts(&self, sources: &Sources, pass: &Pass, forms: &Forms) -> Option<(Pass, Settled)> {
        let shifted = |id: NodeId, form: Option<&FittedForm>, replay: &ArcArray2<f32>| {
            let mut form = form.cloned().unwrap_or_default();
            let undone = self.undone(id, sources[&id], &form);
            let is_value = id < self.graph().output() && !ops::rules(&self.graph().nodes[id].op).is_choice();
            (is_value && distance(&undone, replay) > SAME).then_some(())?;
            form.shift = Some(Shift::find(self.graph(), id, &undone, replay)?);
            Some(form)
        };
        let fitting =
            sources.keys().filter_map(|&id| Some((id, shifted(id, forms.get(&id), &pass.replays[id])?)));
        let mut first = forms.clone();
        first.extend(fitting);
        (!self.mostly_shifted(sources, &first).is_empty()).then_some(())?;

        // An op may pass a shift on, which shows only in a walk that undoes it.
        let (pass, forms) = self.walk_refined(sources, shifted);
        let kinds = self.mostly_shifted(sources, &forms);
        let (_, strict) = self.keep_shifts(sources, (pass.clone(), forms.clone()), &kinds, false);
        let kept = strict.forms.iter().filter(|(_, form)| form.shift.is_some());
        let kinds = BTreeSet::from_iter(kept.map(|(&id, _)| self.kind(id)));
        (!kinds.is_empty()).then(|| self.keep_shifts(sources, (pass, forms), &kinds, true))
    }

    /// The kinds with a shift, of which most layers have a shift or a factor that was merely fitted.
    fn mostly_shifted(&self, sources: &Sources, forms: &Forms) -> BTreeSet<Kind<'a>> {
        let is_mostly_shifted = |like: &[NodeId]| {
            let all = Vec::from_iter(like.iter().filter_map(|id| forms.get(id)));
            let fitted = all.iter().filter(|form| form.shift.is_some() || !form.is_usual()).count();
            fitted > 1 && 2 * fitted > like.len() && all.iter().any(|form| form.shift.is_some())
        };
        let all = self.by_kind(sources.keys().copied()).into_iter();
        all.filter(|(_, like)| is_mostly_shifted(like)).map(|(kind, _)| kind).collect()
    }

    /// Keeps the shifts of these `kinds` that their readers undo, from the last node to the first. With `keeps_open`,
    /// those whose readers take neither side stay too, as unconfirmed.
    fn keep_shifts(
        &self,
        sources: &Sources,
        (mut pass, mut forms): (Pass, Forms),
        kinds: &BTreeSet<Kind>,
        keeps_open: bool,
    ) -> (Pass, Settled) {
        let (by_kind, mut unconfirmed) = (self.by_kind(sources.keys().copied()), BTreeSet::new());
        // A reader's own form may be refuted later, so it is settled first, in a copy.
        let (mut settled_pass, mut settled) = (pass.clone(), forms.clone());
        for (&id, form) in forms.iter_mut().rev() {
            if let Some(shift) = form.shift.take() {
                let without = self.undone(id, sources[&id], form);
                let reader = match kinds.contains(&self.kind(id)) {
                    true => self.shift_reader(id, &shift, &settled_pass, &without),
                    false => Some(Reader::TookRecorded),
                };
                let is_open = keeps_open && reader < Some(Reader::TookExpected);
                if is_open || reader == Some(Reader::TookExpected) {
                    form.shift = Some(shift);
                    unconfirmed.extend(is_open.then_some(id));
                } else {
                    pass.record(id, without.clone());
                    settled_pass.record(id, without);
                    settled.insert(id, form.clone());
                }
            }
            self.settle_one(id, sources, &mut settled_pass, &mut settled, &by_kind[&self.kind(id)]);
        }
        forms.retain(|_, form| !form.is_empty());
        (pass, Settled { forms, unconfirmed })
    }

    /// Whether the ops after node `id` read its tap with `shift` undone, or `without` that.
    fn shift_reader(
        &self,
        id: NodeId,
        shift: &Shift,
        pass: &Pass,
        without: &ArcArray2<f32>,
    ) -> Option<Reader> {
        let (undone, without) = (&pass.recorded[&id], Changes::from([(id, without.clone())]));
        let is_bias = matches!(shift, Shift::Offsets(_)) && self.graph().nodes[id].op.is_matmul();
        if is_bias {
            return self.sample.reader_of_bias(pass, id, undone, &without);
        }
        self.sample.readers(pass, id, undone, &without).into_iter().max()
    }
}
