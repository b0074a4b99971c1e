//! Judges the linear, norm and embedding modules of a family that has no graph.
//!
//! Nothing says what such a module computes. So each is tried under the forms that models use, the modules
//! of the same name in other layers settle which is meant, and one that nothing explains is left unjudged.

mod form;
mod noise;
mod paths;
mod siblings;
mod specimen;
mod trial;

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_judge::precision_of;
use layerdiff_model::{Module, Modules};
use layerdiff_trace::{Trace, graph_order};

use self::form::Hints;
use self::siblings::Outcome;
use self::specimen::{Kind, Specimen};
use crate::verify::{engine_of, holds_nan};
use crate::{Error, Report, Run, Verdict, Verify};

const LIMITS: &str = "this model's family has no graph; only linear, norm and embedding modules were judged, each from \
                      its recorded input, and not RoPE, attention, activations or the wiring between modules";

impl Verify<'_, Modules> {
    /// Judges each linear, norm and embedding module whose input and output `trace` holds. Every other tensor
    /// is listed in [`Run::unjudged`].
    pub fn run(&self, trace: &Trace) -> Result<Report, Error> {
        trace.check_replayable()?;
        let specimens: Vec<Specimen> =
            trace.taps().filter_map(|(path, name)| Specimen::find(self.model, trace, path, name)).collect();
        let computed = specimens.iter().filter(|specimen| !matches!(specimen.kind, Kind::Table(_)));
        let settings = self.settings(trace, precision_of(trace, computed.map(|specimen| specimen.path)))?;
        let hints = Hints::read(self.model);

        let mut groups = BTreeMap::<_, Vec<&Specimen>>::new();
        for specimen in &specimens {
            groups.entry(specimen.group()).or_default().push(specimen);
        }
        let (mut outcomes, mut notes) = (Vec::new(), Vec::new());
        for (index, group) in groups.values().enumerate() {
            outcomes.extend(group.iter().copied().zip(siblings::judge(group, &hints, settings, &mut notes)?));
            (self.progress)(index + 1, groups.len());
        }
        outcomes.sort_by_cached_key(|(specimen, _)| graph_order(specimen.path));

        let mut run = self.conclude(trace, outcomes)?;
        run.warnings.extend(notes);
        run.precision = Some(settings.precision);
        run.allow = settings.allow.names();
        Ok(Report::named(self.model.name(), trace.schedule(), vec![run], vec![LIMITS.to_owned()]))
    }

    fn conclude(&self, trace: &Trace, outcomes: Vec<(&Specimen, Outcome)>) -> Result<Run, Error> {
        let mut run = Run::new(engine_of(trace), Verdict::Pass);
        let (mut whole, mut misfits, mut forms) = (Vec::new(), Vec::new(), BTreeSet::new());
        let (tried, mut has_arithmetic) = (outcomes.len(), false);
        for (specimen, outcome) in outcomes {
            match outcome {
                Outcome::Judged(trial) => {
                    run.judged += trial.judgement.steps;
                    has_arithmetic |= trial.judgement.steps > 0 && specimen.has_arithmetic();
                    run.faults.extend(trial.judgement.fault);
                    whole.extend(trial.is_whole.then_some(specimen.path));
                    forms.extend(trial.form.description());
                }
                Outcome::Misfit => misfits.push(specimen),
                Outcome::Spoiled => {}
            }
        }
        let misfit_names =
            BTreeSet::from_iter(misfits.iter().map(|specimen| paths::sibling_name(specimen.name)));
        // A few modules of a healthy model may have forms of their own. All of them do not.
        if run.judged == 0 && misfit_names.len() >= 4 {
            let (trace, model) = (trace.path().to_owned(), self.model.name().to_owned());
            return Err(Error::OtherModel {
                trace,
                model,
                evidence: "no module fits its weights".to_owned(),
            });
        }
        if !misfits.is_empty() {
            let names = Vec::from_iter(misfit_names).join(", ");
            run.warnings
                .push(format!("not judged, as they may be wrong or may have a form of their own: {names}"));
        }
        if !forms.is_empty() {
            let forms = Vec::from_iter(forms).join("; ");
            run.warnings.push(format!("read off the trace, so check that the model means it: {forms}"));
        }

        let is_judged = |path: &str| {
            whole.iter().any(|judged| trace.are_identical(judged, path, &(0..trace.schedule().rows())))
        };
        let mut unjudged: Vec<(&str, &str)> = trace.taps().filter(|(path, _)| !is_judged(path)).collect();
        unjudged.sort_by_cached_key(|(path, _)| graph_order(path));
        let is_unreadable = |path: &str| matches!(self.model.get(path), Some(Module::Unreadable));
        let unreadable = unjudged.iter().filter(|(path, _)| is_unreadable(path)).count();
        run.reason = if let Some((_, name)) = unjudged.iter().find(|(path, _)| holds_nan(trace, path)) {
            Some(format!("{name} holds NaN that no judged module made; check the op that gives it"))
        } else if unreadable * 3 > tried {
            Some(format!(
                "the weights of {unreadable} modules cannot be read; use dense, MLX or block-scaled FP8 weights"
            ))
        } else if misfits.len() * 3 > tried {
            Some(format!(
                "{} of {tried} modules fit no known form; check the kernel that they share, and that the engine \
                 ran this very checkpoint",
                misfits.len()
            ))
        } else {
            let remedy =
                "no linear or norm module could be judged; record their outputs, and their inputs as NAME:in";
            (!has_arithmetic).then(|| remedy.to_owned())
        };
        if !run.faults.is_empty() {
            (run.verdict, run.reason) = (Verdict::Fail, None);
        } else if run.reason.is_some() {
            run.verdict = Verdict::Inconclusive;
        }
        run.unjudged =
            unjudged.iter().map(|(_, name)| name.to_string()).chain(trace.strays().to_vec()).collect();
        Ok(run)
    }
}
