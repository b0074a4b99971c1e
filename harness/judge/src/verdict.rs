//! Turns an examination into a fault, or lets the op pass.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use layerdiff_core::{Allow, Op, Precision, Rounding};
use layerdiff_report::{Cause, Fault, WorstElement};

use crate::diagnose::{self, Diagnosis};
use crate::examine::{Examination, Standing, Subject};
use crate::mistakes::{Mistake, Neighbour};
use crate::pattern;
use crate::reproducer::reproducer;
use crate::stretch::Stretch;
use crate::tally::Tally;

/// Searches through all mistakes for each kind of op in one run. A broken kernel is wrong in every layer,
/// and after that many only the mistakes already found are tried.
const FULL_SEARCHES: usize = 4;
/// A picture takes another replay, and a report spells out only this many faults.
const PICTURES: usize = 4;

/// Remembers what was found in the ops judged so far.
#[derive(Default)]
pub(crate) struct Bench {
    /// By kind of op, and whether it was proven wrong.
    searches: BTreeMap<(&'static str, bool), usize>,
    found: BTreeSet<String>,
    /// Ops judged, by kind.
    judged: BTreeMap<&'static str, usize>,
    /// The taps whose causes match only the size of their errors.
    by_size: BTreeSet<String>,
    /// The kinds of op and the causes that have an reproducer, which keeps its tensors in memory.
    reproducered: BTreeSet<(&'static str, Option<String>)>,
    pictures: usize,
}

impl Bench {
    /// The fault, if the op is wrong, or suspect in a way that a known mistake explains.
    pub fn fault(
        &mut self,
        tap: &str,
        subject: &Subject,
        examination: &Examination,
        neighbours: &[Neighbour],
        stretch: Option<&Stretch>,
    ) -> Option<Fault> {
        *self.judged.entry(subject.operands.op.name()).or_default() += 1;
        if examination.standing == Standing::Sound {
            return None;
        }
        let (op, is_wrong) = (subject.operands.op, examination.standing == Standing::Wrong);
        let searches = self.searches.entry((op.name(), is_wrong)).or_default();
        *searches += 1;
        // Trying everything on a norm costs next to nothing.
        let is_full = *searches <= FULL_SEARCHES || matches!(op, Op::RmsNorm(_)) && stretch.is_none();
        let is_tried = |id: &str| is_full || id == "scaled" || self.found.contains(id);
        let mistakes: Vec<&Mistake> = Mistake::all()
            .filter(|mistake| is_tried(mistake.id) && (is_wrong || !mistake.is_local()))
            .collect();
        let undeclared =
            Rounding::ALL.into_iter().filter(|&rounding| is_wrong && !subject.operands.allow.has(rounding));
        let roundings: Allow =
            undeclared.filter(|&rounding| is_tried(&Cause::undeclared(rounding).id)).collect();

        let Diagnosis { causes, is_by_size } = match stretch {
            Some(stretch) => {
                Diagnosis { causes: stretch.causes(subject, examination, &mistakes), is_by_size: false }
            }
            None => diagnose::causes(subject, examination, neighbours, &mistakes, roundings),
        };
        self.by_size.extend(is_by_size.then(|| tap.to_owned()));
        self.found.extend(causes.iter().map(|cause| cause.id.clone()));
        if causes.is_empty() && !is_wrong {
            return self.fault(tap, subject, examination.lenient.as_deref()?, neighbours, stretch);
        }
        let fault = describe(tap, op, subject.operands.precision, &examination.tally, causes)?;
        let missing_taps = stretch.map_or_else(Vec::new, Stretch::missing_taps);
        let is_new =
            self.reproducered.insert((op.name(), fault.causes.first().map(|cause| cause.id.clone())));
        let reproducer = is_new.then(|| reproducer(subject, &examination.tally, stretch)).flatten();
        self.pictures += 1;
        let picture = (self.pictures <= PICTURES).then(|| Box::new(subject.picture(examination)));
        let precision = subject.operands.precision_in(fault.step);
        Some(Fault { missing_taps, precision, picture, reproducer: reproducer.map(Arc::new), ..fault })
    }

    /// An engine that rounds does so in most ops of a kind. In a few, errors of that size are chance.
    pub fn drop_chance_matches(&self, faults: &mut [Fault]) {
        let mut counts = BTreeMap::<(String, String), usize>::new();
        for fault in &*faults {
            fault
                .causes
                .iter()
                .for_each(|cause| *counts.entry((fault.op.clone(), cause.id.clone())).or_default() += 1);
        }
        for fault in faults.iter_mut().filter(|fault| self.by_size.contains(&fault.tap)) {
            let (op, judged) = (&fault.op, self.judged.get(&*fault.op).copied().unwrap_or_default());
            fault.causes.retain(|cause| 3 * counts[&(op.clone(), cause.id.clone())] > judged);
        }
    }
}

/// The fault that `tally` shows.
pub(crate) fn describe(
    tap: &str,
    op: &Op,
    precision: Precision,
    tally: &Tally,
    causes: Vec<Cause>,
) -> Option<Fault> {
    let (mut wrong, worst) = (tally.wrong_rows(), tally.worst()?);
    if wrong.is_empty() {
        wrong = tally.rows.iter().collect();
    }
    Some(Fault {
        op: op.name().to_owned(),
        step: wrong[0].row.step,
        position: wrong[0].row.position,
        steps: wrong.chunk_by(|a, b| a.row.step == b.row.step).count(),
        precision,
        worst: Some(WorstElement {
            step: worst.row.step,
            position: worst.row.position,
            column: worst.worst.column,
            got: worst.worst.got,
            expected: worst.worst.expected,
            ratio: worst.worst.z,
        }),
        pattern: pattern::describe(tally, op),
        causes,
        ..Fault::at(tap)
    })
}
