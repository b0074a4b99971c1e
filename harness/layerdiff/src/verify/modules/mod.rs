//! Judges the linear, norm and embedding modules of a family that has no graph.
//!
//! Nothing says what such a module computes. So each is tried under the forms that models use, the modules
//! of the same name in other layers settle which is meant, and one that nothing explains is left unjudged.

mod form;
mod noise;
mod paths;
mod recorded;
mod restated;
mod siblings;

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_model::{Module, Modules, graph_order};
use layerdiff_report::{Evidence, Gap, ModelInput, ModelRun};
use layerdiff_trace::Trace;
use layerdiff_trace::precision::precision_of;

use self::form::ConfigHints;
use self::recorded::{ModuleKind, RecordedModule};
use self::siblings::ModuleOutcome;
use super::{doubt_if_unmodelled, evidence_of, leftovers};
use crate::{Error, Report, Verify};

const NO_GRAPH: &str = "this model's family has no graph, so only its linear, norm and embedding modules can be \
                        judged; compare the rest with a trusted run through `diff`";
const NO_FORM_FITS: &str =
    "it fits no known form of its module, so it is wrong or has a form of its own; check its kernel";
const UNREADABLE: &str = "its weights cannot be read; use dense, MLX or block-scaled FP8 weights";

impl Verify<'_, Modules> {
    /// Judges each linear, norm and embedding module whose input and output `trace` holds. Every other tensor
    /// is a [gap](crate::Run::gaps), so that the run does not pass unless those are [ignored](Verify::ignore).
    pub fn run(&self, trace: &Trace) -> Result<Report, Error> {
        trace.check_replayable()?;
        let modules: Vec<RecordedModule> = trace
            .taps()
            .filter_map(|(path, name)| RecordedModule::find(self.model, trace, path, name))
            .collect();
        let computed = modules.iter().filter(|module| !matches!(module.kind, ModuleKind::Table(_)));
        let shown = precision_of(trace, computed.map(|module| module.path));
        let mut settings = self.settings(trace, shown)?;
        settings.precision = settings.precision.max(shown);
        let hints = ConfigHints::read(self.model);

        let mut groups = BTreeMap::<_, Vec<&RecordedModule>>::new();
        for module in &modules {
            groups.entry(module.group()).or_default().push(module);
        }
        let (mut outcomes, mut notes) = (Vec::new(), Vec::new());
        for (index, group) in groups.values().enumerate() {
            outcomes.extend(group.iter().copied().zip(siblings::judge(group, &hints, settings, &mut notes)?));
            (self.progress)(index + 1, groups.len());
        }
        outcomes.sort_by_cached_key(|(module, _)| graph_order(module.path));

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
        outcomes: Vec<(&RecordedModule, ModuleOutcome)>,
        run: &mut Evidence,
    ) -> Result<(), Error> {
        let (mut whole, mut unfit, mut forms) = (Vec::new(), Vec::new(), BTreeSet::new());
        let (tried, mut has_arithmetic) = (outcomes.len(), false);
        run.coverage.all_steps = Some(trace.schedule().steps.len());
        for (module, outcome) in outcomes {
            match outcome {
                ModuleOutcome::Judged(result) => {
                    run.judged += result.judgement.steps;
                    has_arithmetic |= result.judgement.steps > 0 && module.has_arithmetic();
                    run.coverage.add_tap(module.path);
                    run.coverage.steps.extend(trace.stored(module.path).map(|(step, _)| step));
                    run.faults.extend(result.judgement.fault);
                    whole.extend(result.is_whole.then_some(module.path));
                    forms.extend(result.form.description());
                }
                ModuleOutcome::NoFormFits => unfit.push(module),
                ModuleOutcome::NoInput => {}
            }
        }
        let unfit_names = BTreeSet::from_iter(unfit.iter().map(|module| paths::sibling_name(module.name)));
        // A few modules of a healthy model may have forms of their own. All of them do not.
        if run.judged == 0 && unfit_names.len() >= 4 {
            let (trace, model) = (trace.path().to_owned(), self.model.name().to_owned());
            return Err(Error::OtherModel {
                trace,
                model,
                evidence: "no module fits its weights".to_owned(),
            });
        }
        run.gaps.extend(unfit.iter().map(|module| Gap::at(module.name, NO_FORM_FITS)));
        if !forms.is_empty() {
            let forms = Vec::from_iter(forms).join("; ");
            run.warnings.push(format!("read off the trace, so check that the model means it: {forms}"));
        }

        let is_unreadable = |path: &str| matches!(self.model.get(path), Some(Module::Unreadable));
        let reason = |path: &str| Some(if is_unreadable(path) { UNREADABLE } else { NO_GRAPH });
        leftovers::account_for(trace, &whole, reason, run);
        // A healthy model has a few modules of its own. So many are no gap to ignore.
        let unreadable = trace.taps().filter(|(path, _)| is_unreadable(path)).count();
        if 3 * unfit.len().max(unreadable) > tried {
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
