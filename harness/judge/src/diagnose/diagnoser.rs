//! Turns an assessment into a fault, or lets the op pass.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use layerdiff_core::{Allow, Rounding};
use layerdiff_model::NodeId;
use layerdiff_report::{CauseKind, Fault};

use crate::diagnose::pattern::locate;
use crate::diagnose::picture::picture;
use crate::diagnose::reproducer::reproducer;
use crate::diagnose::search::{self, Diagnosis};
use crate::diagnose::{experts, span_search};
use crate::ops::{self, Mistake, MistakeKind, Neighbour};
use crate::replay::{Assessment, Status, UnrecordedSpan};

/// How often all mistakes are tried for each kind of op in one run. After that, only those already found are.
const FULL_SEARCHES: usize = 4;
/// A picture takes another replay, and a report spells out only this many faults.
const PICTURES: usize = 4;

/// Writes the faults of one run.
///
/// A broken kernel is wrong in every layer, and searching for causes is slow. So this remembers what it has found, to
/// shorten later searches and to keep only one reproducer of each kind. Kinds of op are keyed by their names.
#[derive(Default)]
pub(crate) struct Diagnoser {
    /// The searches so far, by kind of op and by whether it was proven wrong.
    searches: BTreeMap<(&'static str, bool), usize>,
    /// The causes that were found so far.
    found: BTreeSet<CauseKind>,
    /// The ops that were judged, by kind.
    judged: BTreeMap<&'static str, usize>,
    /// The taps whose causes match only the size of their errors.
    by_size: BTreeSet<String>,
    /// The kinds of op and the causes that have a reproducer, which keeps its tensors in memory.
    with_reproducer: BTreeSet<(&'static str, Option<CauseKind>)>,
    pictures: usize,
    /// The nodes before which a long span has been searched.
    long_spans: BTreeSet<NodeId>,
}

impl Diagnoser {
    /// The fault, if the op is wrong, or suspect in a way that a known mistake explains.
    pub fn fault(&mut self, tap: &str, assessment: &Assessment, neighbours: &[Neighbour]) -> Option<Fault> {
        let (observed, span) = (&assessment.observed, assessment.observed.span.as_ref());
        *self.judged.entry(observed.operands.op.name()).or_default() += 1;
        if assessment.status == Status::Right {
            return None;
        }
        let (op, is_wrong) = (observed.operands.op, assessment.status == Status::Wrong);
        let searches = self.searches.entry((op.name(), is_wrong)).or_default();
        *searches += 1;
        let is_full = *searches <= FULL_SEARCHES || ops::rules(op).is_always_searched && span.is_none();
        let is_tried = |kind: CauseKind| is_full || self.found.contains(&kind);
        let mistakes: Vec<&Mistake> = Mistake::all()
            .filter(|mistake| mistake.kind == MistakeKind::Factor || is_tried(mistake.cause_kind()))
            .filter(|mistake| is_wrong || !mistake.is_local())
            .collect();
        let undeclared =
            Rounding::ALL.into_iter().filter(|&rounding| is_wrong && !observed.operands.allow.has(rounding));
        let roundings: Allow =
            undeclared.filter(|&rounding| is_tried(CauseKind::Rounding(rounding))).collect();

        let mut search = None;
        let Diagnosis { mut causes, is_by_size } = match span {
            Some(span) => {
                let found =
                    span_search::causes(span, assessment, neighbours, &mistakes, &mut self.long_spans);
                search = found.remark;
                Diagnosis::exact(found.causes)
            }
            None => search::causes(assessment, neighbours, &mistakes, roundings).unwrap_or_default(),
        };
        self.by_size.extend(is_by_size.then(|| tap.to_owned()));
        self.found.extend(causes.iter().map(|cause| cause.kind));
        if causes.is_empty() && is_wrong {
            causes.extend(experts::cause(assessment));
        }
        if causes.is_empty() && !is_wrong {
            // No mistake explains it, so it passes, unless it is suspect with its roundings taken as noise too.
            return self.fault(tap, assessment.lenient.as_deref()?, neighbours);
        }
        let fault = locate(tap, &assessment.tally, ops::rules(op).head_width)?;
        let is_new = self.with_reproducer.insert((op.name(), causes.first().map(|cause| cause.kind)));
        self.pictures += 1;
        Some(Fault {
            op: op.name().to_owned(),
            precision: observed.operands.precision_in(fault.step),
            // Ids have no size.
            error: fault.error.filter(|_| !ops::rules(op).is_choice()),
            search: search.filter(|_| causes.is_empty()),
            causes,
            missing_taps: span.map_or_else(Vec::new, UnrecordedSpan::missing_taps),
            picture: (self.pictures <= PICTURES).then(|| Box::new(picture(assessment))),
            reproducer: is_new.then(|| reproducer(assessment)).flatten().map(Arc::new),
            ..fault
        })
    }

    /// Drops the roundings that match only the size of the errors, unless many ops of that kind show them. An engine
    /// that rounds does so in most ops of a kind.
    pub fn drop_chance_matches(&self, faults: &mut [Fault]) {
        let mut counts = BTreeMap::<(String, CauseKind), usize>::new();
        for fault in &*faults {
            for cause in &fault.causes {
                *counts.entry((fault.op.clone(), cause.kind)).or_default() += 1;
            }
        }
        for fault in faults.iter_mut().filter(|fault| self.by_size.contains(&fault.tap)) {
            let (op, judged) = (&fault.op, self.judged.get(&*fault.op).copied().unwrap_or_default());
            fault.causes.retain(|cause| 3 * counts[&(op.clone(), cause.kind)] > judged);
        }
    }
}
