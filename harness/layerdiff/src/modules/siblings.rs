//! Lets the modules of one name settle their form, and decides which of them may be blamed.

use std::cmp::Reverse;

use layerdiff_judge::Settings;
use layerdiff_report::Cause;
use rayon::prelude::*;

use super::form::{Form, Hints};
use super::paths;
use super::specimen::{Kind, Specimen};
use super::trial::{Restated, Trial};
use crate::Error;

/// The relative error within which a form is near. It is ten times bf16's rounding, and another function of
/// the same tensors, such as a gated norm, lies ten times further off. It never lets a module pass.
const NEAR: f64 = 0.05;

pub(super) enum Outcome {
    Judged(Box<Trial>),
    /// It is wrong, or has a form that is not known.
    Misfit,
    /// Its input is NaN or missing wherever it has an output.
    Spoiled,
}

/// A module under each form that is near.
struct Member<'a> {
    specimen: &'a Specimen<'a>,
    /// Nearest first.
    distances: Vec<(f64, Form)>,
    trials: Vec<Trial>,
    is_spoiled: bool,
}

/// One outcome for each of `group`.
pub(super) fn judge(
    group: &[&Specimen],
    hints: &Hints,
    settings: Settings,
    notes: &mut Vec<String>,
) -> Result<Vec<Outcome>, Error> {
    let members: Vec<Member> =
        group.par_iter().map(|specimen| Member::new(specimen, hints, settings)).collect::<Result<_, _>>()?;
    let votes = |form: Form| members.iter().filter(|member| member.is_sound(form)).count();
    let rank = |form: Form| (votes(form), form.unstated_eps().is_none());
    let mut forms = Vec::from_iter(members.iter().flat_map(|member| &member.trials).map(|trial| trial.form));
    forms.retain(|&form| votes(form) > 0);
    // Of equals, this takes the first, which is the more usual.
    let Some(settled) = forms.iter().copied().min_by_key(|&form| Reverse(rank(form))) else {
        return members.into_par_iter().map(|member| member.alone(hints, settings)).collect();
    };
    if let Some(eps) = settled.unstated_eps() {
        let name = paths::sibling_name(group[0].name);
        notes.push(format!(
            "{name} fits an eps of {eps:e} and not the config's; check that the model's code says so"
        ));
    }
    // Where two forms have equal support, nothing says which half of the layers is the wrong one.
    forms.retain(|&form| rank(form) == rank(settled));
    let is_disputed =
        |member: &Member| forms.iter().any(|&form| member.is_sound(form) != member.is_sound(settled));
    let usable = members.iter().filter(|member| !member.is_spoiled).count();
    // Norms have more forms than are listed, and one of those may agree with a listed one in the first layer.
    let is_norm = matches!(group[0].kind, Kind::Norm { .. });
    let has_quorum = 2 * votes(settled) >= usable + usize::from(is_norm);

    let outcome = |mut member: Member| {
        if member.is_sound(settled) {
            return if settled.unstated_eps().is_some() {
                Ok(Outcome::Misfit)
            } else {
                member.under(settled, settings)
            };
        }
        if is_disputed(&member) {
            Ok(Outcome::Misfit)
        } else if has_quorum {
            member.under(settled, settings)
        } else if member.is_near(settled) {
            Ok(match member.under(settled, settings)? {
                Outcome::Judged(trial)
                    if is_norm && trial.judgement.fault.iter().any(|fault| fault.causes.is_empty()) =>
                {
                    Outcome::Misfit
                }
                outcome => outcome,
            })
        } else {
            member.alone(hints, settings)
        }
    };
    members.into_par_iter().map(outcome).collect()
}

impl<'a> Member<'a> {
    fn new(specimen: &'a Specimen, hints: &Hints, settings: Settings) -> Result<Self, Error> {
        let values = specimen.read()?;
        let is_spoiled = values.usable_rows().is_empty();
        let mut member = Self { specimen, distances: Vec::new(), trials: Vec::new(), is_spoiled };
        for form in Form::all(specimen, hints) {
            // Transposing copies the matrix, and cannot fit where the matrix as it is comes near.
            if is_spoiled || form == Form::Transposed && member.is_near(Form::Linear) {
                continue;
            }
            let Some(restated) = Restated::new(specimen, &values, form) else { continue };
            member.distances.push((restated.distance(), form));
            if member.is_near(form) {
                member.trials.push(restated.judge(settings)?);
            }
        }
        member.distances.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(member)
    }

    fn is_near(&self, form: Form) -> bool {
        self.distances.iter().any(|&(distance, each)| each == form && distance <= NEAR)
    }

    fn is_sound(&self, form: Form) -> bool {
        self.trials.iter().any(|trial| trial.form == form && trial.is_sound())
    }

    fn under(&mut self, form: Form, settings: Settings) -> Result<Outcome, Error> {
        if self.is_spoiled {
            return Ok(Outcome::Spoiled);
        }
        let trial = match self.trials.iter().position(|trial| trial.form == form) {
            Some(index) => Some(self.trials.swap_remove(index)),
            None => {
                let values = self.specimen.read()?;
                Restated::new(self.specimen, &values, form)
                    .map(|restated| restated.judge(settings))
                    .transpose()?
            }
        };
        Ok(trial.map_or(Outcome::Misfit, |trial| Outcome::Judged(Box::new(trial))))
    }

    /// With no siblings to show the form, a module is blamed only for what no model does on purpose.
    fn alone(mut self, hints: &Hints, settings: Settings) -> Result<Outcome, Error> {
        let specimen = self.specimen;
        let has_own_weight =
            !matches!(specimen.kind, Kind::Linear { is_tied: true, .. } | Kind::Norm { weight: None, .. });
        // A form that is not known would show in every layer. The head has no such company.
        let is_single =
            has_own_weight && !paths::is_in_layer(specimen.path) && !paths::is_nested(specimen.path);
        let mut unexplained = None;
        for (distance, form) in self.distances.clone() {
            let is_telling = |cause: &Cause| match cause.id.as_str() {
                "norm-eps" => hints.fixes_eps(specimen),
                "norm-f16-overflow" | "matmul-adjacent-swapped" | "matmul-tail-dropped" => true,
                id => distance <= NEAR || id.starts_with("dequant-"),
            };
            let Outcome::Judged(trial) = self.under(form, settings)? else { continue };
            let Some(fault) = &trial.judgement.fault else { return Ok(Outcome::Misfit) };
            if fault.causes.iter().any(is_telling)
                || fault.worst.as_ref().is_some_and(|worst| worst.got.is_nan()) && has_own_weight
            {
                return Ok(Outcome::Judged(trial));
            }
            if is_single && distance <= NEAR && fault.causes.is_empty() {
                unexplained.get_or_insert(Outcome::Judged(trial));
            }
        }
        Ok(unexplained.unwrap_or(if self.is_spoiled { Outcome::Spoiled } else { Outcome::Misfit }))
    }
}
