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

use layerdiff_model::{Module, Modules, graph_order};
use layerdiff_report::{Evidence, Gap};
use layerdiff_trace::Trace;
use layerdiff_trace::precision::precision_of;

use self::form::Hints;
use self::siblings::Outcome;
use self::specimen::{Kind, Specimen};
use crate::verify::{doubt_if_unmodelled, evidence_of, leftovers};
use crate::{Error, ModelInput, ModelRun, Report, Verify};

const NO_GRAPH: &str = "this model's family has no graph, so only its linear, norm and embedding modules can be \
                        judged; compare the rest with a trusted run through `diff`";
const MISFIT: &str =
    "it fits no known form of its module, so it is wrong or has a form of its own; check its kernel";
const UNREADABLE: &str = "its weights cannot be read; use dense, MLX or block-scaled FP8 weights";

impl Verify<'_, Modules> {
    /// Judges each linear, norm and embedding module whose input and output `trace` holds. Every other tensor
    /// is a [gap](crate::Run::gaps), so that the run does not pass unless those are [ignored](Verify::ignore).
    pub fn run(&self, trace: &Trace) -> Result<Report, Error> {
        trace.check_replayable()?;
        let specimens: Vec<Specimen> =
            trace.taps().filter_map(|(path, name)| Specimen::find(self.model, trace, path, name)).collect();
        let computed = specimens.iter().filter(|specimen| !matches!(specimen.kind, Kind::Table(_)));
        let shown = precision_of(trace, computed.map(|specimen| specimen.path));
        let mut settings = self.settings(trace, shown)?;
        settings.precision = settings.precision.max(shown);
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

        let mut evidence = evidence_of(trace, settings);
        self.gather(trace, outcomes, &mut evidence)?;
        evidence.warnings.extend(notes);
        doubt_if_unmodelled(trace, &mut evidence);
        let run = evidence.conclude(&self.ignore, ModelRun::default());
        Ok(Report::new(ModelInput::new(self.model.name(), trace.schedule()), vec![run], Vec::new()))
    }

    fn gather(
        &self,
        trace: &Trace,
        outcomes: Vec<(&Specimen, Outcome)>,
        run: &mut Evidence,
    ) -> Result<(), Error> {
        let (mut whole, mut misfits, mut forms) = (Vec::new(), Vec::new(), BTreeSet::new());
        let (tried, mut has_arithmetic) = (outcomes.len(), false);
        run.coverage.all_steps = Some(trace.schedule().steps.len());
        for (specimen, outcome) in outcomes {
            match outcome {
                Outcome::Judged(trial) => {
                    run.judged += trial.judgement.steps;
                    has_arithmetic |= trial.judgement.steps > 0 && specimen.has_arithmetic();
                    run.coverage.add_tap(specimen.path);
                    run.coverage.steps.extend(trace.stored(specimen.path).map(|(step, _)| step));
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
        run.gaps.extend(misfits.iter().map(|specimen| Gap::at(specimen.name, MISFIT)));
        if !forms.is_empty() {
            let forms = Vec::from_iter(forms).join("; ");
            run.warnings.push(format!("read off the trace, so check that the model means it: {forms}"));
        }

        let is_unreadable = |path: &str| matches!(self.model.get(path), Some(Module::Unreadable));
        let reason = |path: &str| Some(if is_unreadable(path) { UNREADABLE } else { NO_GRAPH });
        leftovers::account_for(trace, &whole, reason, run);
        // A healthy model has a few modules of its own. So many are no gap to ignore.
        let unreadable = trace.taps().filter(|(path, _)| is_unreadable(path)).count();
        if 3 * misfits.len().max(unreadable) > tried {
            let reason = "many modules fit no known form or cannot be read; check the kernel that they share, and that \
                          the engine ran this very checkpoint";
            run.gaps.push(Gap::new(reason));
        }
        if !has_arithmetic {
            let reason =
                "no linear or norm module could be judged; record their outputs, and their inputs as NAME:in";
            run.gaps.push(Gap::new(reason));
        }
        Ok(())
    }
}
