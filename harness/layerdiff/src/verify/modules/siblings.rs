//! Lets the modules of one name settle their form, and decides which of them may be blamed.

use std::cmp::Reverse;

use layerdiff_cpu::parallel;
use layerdiff_judge::{Intent, Settings};
use layerdiff_report::Cause;

use super::form::{ConfigHints, Form};
use super::paths;
use super::recorded::{ModuleKind, RecordedModule};
use super::restated::{FormResult, Restated};
use crate::Error;

/// The relative error within which a form is near. It is ten times bf16's rounding, and another function of
/// the same tensors, such as a gated norm, lies ten times further off. It never lets a module pass.
const NEAR: f64 = 0.05;

pub(super) enum ModuleOutcome {
    Judged(Box<FormResult>),
    /// It is wrong, or has a form that is not known.
    NoFormFits,
    /// Its input is NaN or missing wherever it has an output.
    NoInput,
}

impl ModuleOutcome {
    fn of(result: Option<FormResult>) -> Self {
        result.map_or(Self::NoFormFits, |result| Self::Judged(Box::new(result)))
    }
}

/// A module under each form that is near.
struct Sibling<'a> {
    module: &'a RecordedModule<'a>,
    /// Nearest first.
    distances: Vec<(f64, Form)>,
    results: Vec<FormResult>,
    has_no_input: bool,
}

/// One outcome for each of `group`.
pub(super) fn judge(
    group: &[&RecordedModule],
    hints: &ConfigHints,
    settings: Settings,
    notes: &mut Vec<String>,
) -> Result<Vec<ModuleOutcome>, Error> {
    let siblings: Vec<Sibling> = parallel::map(group, |module| Sibling::new(module, hints, settings))
        .into_iter()
        .collect::<Result<_, _>>()?;
    let votes = |form: Form| siblings.iter().filter(|sibling| sibling.passes(form)).count();
    let rank = |form: Form| (votes(form), hints.unstated_eps(form).is_none());
    let mut forms =
        Vec::from_iter(siblings.iter().flat_map(|sibling| &sibling.results).map(|result| result.form));
    forms.retain(|&form| votes(form) > 0);
    // Of equals, this takes the first, which is the more usual.
    let Some(settled) = forms.iter().copied().min_by_key(|&form| Reverse(rank(form))) else {
        return parallel::map(siblings, |sibling| sibling.alone(hints, settings)).into_iter().collect();
    };
    if let Some(eps) = hints.unstated_eps(settled) {
        let name = paths::sibling_name(group[0].name);
        notes.push(format!(
            "{name} fits an eps of {eps:e} and not the config's; check that the model's code says so"
        ));
    }
    // Where two forms have equal support, nothing says which half of the layers is the wrong one.
    forms.retain(|&form| rank(form) == rank(settled));
    let is_disputed =
        |sibling: &Sibling| forms.iter().any(|&form| sibling.passes(form) != sibling.passes(settled));
    let usable = siblings.iter().filter(|sibling| !sibling.has_no_input).count();
    // Norms have more forms than are listed, and one of those may agree with a listed one in the first layer.
    let is_norm = matches!(group[0].kind, ModuleKind::Norm { .. });
    let has_majority = 2 * votes(settled) >= usable + usize::from(is_norm);

    let outcome = |mut sibling: Sibling| {
        let passes = sibling.passes(settled);
        if passes && hints.unstated_eps(settled).is_some() || !passes && is_disputed(&sibling) {
            return Ok(ModuleOutcome::NoFormFits);
        }
        let is_trusted = passes || has_majority;
        if sibling.has_no_input || !is_trusted && !sibling.is_near(settled) {
            return sibling.alone(hints, settings);
        }
        // Without a majority, a norm is blamed only for a known mistake.
        let is_explained =
            |result: &FormResult| result.judgement.fault.iter().all(|fault| !fault.causes.is_empty());
        let result = sibling.under(settled, settings)?;
        Ok(ModuleOutcome::of(result.filter(|result| is_trusted || !is_norm || is_explained(result))))
    };
    parallel::map(siblings, outcome).into_iter().collect()
}

impl<'a> Sibling<'a> {
    fn new(module: &'a RecordedModule, hints: &ConfigHints, settings: Settings) -> Result<Self, Error> {
        let values = module.read()?;
        let has_no_input = values.usable_rows().is_empty();
        let mut sibling = Self { module, distances: Vec::new(), results: Vec::new(), has_no_input };
        for form in Form::all(module, hints) {
            // Transposing copies the matrix, and cannot fit where the matrix as it is comes near.
            if has_no_input || form == Form::Transposed && sibling.is_near(Form::Linear) {
                continue;
            }
            let Some(restated) = Restated::new(module, &values, form) else { continue };
            sibling.distances.push((restated.distance(), form));
            if sibling.is_near(form) {
                sibling.results.push(restated.judge(settings)?);
            }
        }
        sibling.distances.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(sibling)
    }

    fn is_near(&self, form: Form) -> bool {
        self.distances.iter().any(|&(distance, each)| each == form && distance <= NEAR)
    }

    fn passes(&self, form: Form) -> bool {
        self.results.iter().any(|result| result.form == form && result.passes())
    }

    /// What the judge makes of the module under `form`, if it can take that form.
    fn under(&mut self, form: Form, settings: Settings) -> Result<Option<FormResult>, Error> {
        if let Some(index) = self.results.iter().position(|result| result.form == form) {
            return Ok(Some(self.results.swap_remove(index)));
        }
        let values = self.module.read()?;
        Restated::new(self.module, &values, form).map(|restated| restated.judge(settings)).transpose()
    }

    /// With no siblings to show the form, a module is blamed only for what no model does on purpose.
    fn alone(mut self, hints: &ConfigHints, settings: Settings) -> Result<ModuleOutcome, Error> {
        if self.has_no_input {
            return Ok(ModuleOutcome::NoInput);
        }
        let module = self.module;
        let has_own_weight = !matches!(
            module.kind,
            ModuleKind::Linear { is_tied: true, .. } | ModuleKind::Norm { weight: None, .. }
        );
        // A form that is not known would show in every layer. The head has no siblings.
        let is_single = has_own_weight && !paths::is_in_layer(module.path) && !paths::is_nested(module.path);
        let mut unexplained = None;
        for (distance, form) in self.distances.clone() {
            let proves_a_fault = |cause: &Cause| match Intent::of(cause) {
                Intent::Never => true,
                Intent::IfNoEpsIsStated => hints.fixes_eps(module),
                Intent::Possible => distance <= NEAR,
            };
            let Some(result) = self.under(form, settings)? else { continue };
            let Some(fault) = &result.judgement.fault else { return Ok(ModuleOutcome::NoFormFits) };
            if fault.causes.iter().any(proves_a_fault)
                || fault.worst.as_ref().is_some_and(|worst| worst.got.is_nan()) && has_own_weight
            {
                return Ok(ModuleOutcome::of(Some(result)));
            }
            if is_single && distance <= NEAR && fault.causes.is_empty() {
                unexplained.get_or_insert(result);
            }
        }
        Ok(ModuleOutcome::of(unexplained))
    }
}
