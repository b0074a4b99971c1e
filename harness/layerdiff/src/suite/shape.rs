//! Sizes that a user gives by name, and the cases that have them.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use layerdiff_report::wording::grouped;

use super::spec::{CaseSpec, Origin};
use super::trial::Trial;
use crate::Error;

/// The width of each step.
const TOKENS: &str = "tokens";
/// The keys that the last token of the only step sees, if there is no window.
const KEYS: &str = "keys";
/// No size may be larger. It is the last whole number that f32 holds along with all before it, as ids need.
const MAX_SIZE: usize = 1 << 24;

/// Some sizes of a case, such as `inputs=5120,tokens=7`.
#[derive(Debug)]
pub(super) struct Shape(Vec<(String, usize)>);

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|(name, size)| format!("{name}={size}"))).join(","))
    }
}

impl Shape {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let refuse = |problem: String| Error::UnfitShape { shape: text.to_owned(), problem };
        let mut shape = Self(Vec::new());
        for part in text.split(',') {
            let (name, size) =
                part.split_once('=').map(|(name, size)| (name.trim(), size.trim())).ok_or_else(|| {
                    refuse("write NAME=NUMBER with commas between, as in inputs=5120,tokens=7".to_owned())
                })?;
            let size = size.parse().ok().filter(|&size| size <= MAX_SIZE).ok_or_else(|| {
                refuse(format!("{name:?} must be a whole number of at most {}", grouped(MAX_SIZE)))
            })?;
            if shape.get(name).is_some() {
                return Err(refuse(format!("it has {name:?} twice; give each value in a shape of its own")));
            }
            shape.0.push((name.to_owned(), size));
        }
        Ok(shape)
    }

    /// Whether `spec` has all of these sizes.
    pub fn holds_in(&self, spec: &CaseSpec) -> bool {
        self.first_difference(spec).is_none()
    }

    /// The first of these sizes that `spec` does not have, with the value that it has in its place.
    fn first_difference(&self, spec: &CaseSpec) -> Option<(&str, usize)> {
        let mut sizes = spec.sizes();
        sizes.extend(spec.steps.iter().map(|&(_, width)| (TOKENS, width)).chain([(KEYS, spec.rows())]));
        sizes.into_iter().find(|&(name, size)| self.get(name).is_some_and(|given| given != size))
    }

    fn get(&self, name: &str) -> Option<usize> {
        self.0.iter().find(|(own, _)| own == name).map(|&(_, size)| size)
    }

    fn is_for(&self, trial: &Trial) -> bool {
        let names = names_in(trial);
        self.0.iter().all(|(name, _)| names.contains(&name.as_str()))
    }

    fn refusal(&self, problem: String) -> Error {
        Error::UnfitShape { shape: self.to_string(), problem }
    }

    /// The valid case that is nearest to `spec` with these sizes.
    fn apply(self: &Arc<Self>, trial: &Trial, mut spec: CaseSpec) -> CaseSpec {
        for (name, size, _) in spec.shape.sizes() {
            *size = self.get(name).unwrap_or(*size);
        }
        let reads_position = trial.op.as_ref().is_some_and(|op| op.reads_position());
        let spec = match (self.get(TOKENS), self.get(KEYS)) {
            (None, None) => spec,
            (tokens, Some(keys)) => {
                let tokens = tokens.unwrap_or(1).max(1);
                spec.cached(keys.saturating_sub(tokens)).widths(&[tokens])
            }
            // One step from position 0 would hide every fault of a history or of a position.
            (Some(tokens), None) if trial.has_history() => spec.widths(&[tokens, tokens]),
            (Some(tokens), None) if reads_position => {
                let steps = Vec::from_iter(spec.steps.iter().map(|&(start, _)| (start, tokens)));
                spec.steps(&steps)
            }
            (Some(tokens), None) => spec.widths(&[tokens]),
        };
        trial.fit(CaseSpec { origin: Origin::Given(self.clone()), ..spec })
    }

    /// The trial's first case with these sizes, in each variant that can have them, and with each fill.
    fn cases(self: &Arc<Self>, trial: &Trial) -> Result<Vec<CaseSpec>, Error> {
        let (first, name) = (&trial.listed[0], &trial.name);
        let variants = first.clone().each_variant(trial.fit(first.clone()).variants());
        let (fitting, others): (Vec<_>, Vec<_>) =
            variants.map(|spec| self.apply(trial, spec)).partition(|spec| self.holds_in(spec));
        if fitting.is_empty() {
            let differences = others.iter().filter_map(|spec| self.first_difference(spec));
            let (size, nearest) = differences.min_by_key(|&(_, value)| value).expect("there is a variant");
            return Err(self.refusal(format!("{name} cannot have that; the nearest is {size}={nearest}")));
        } else if fitting.iter().any(CaseSpec::is_too_large) {
            return Err(self.refusal(format!("a case of {name} would be too large to judge; lower a size")));
        }
        let count = fitting.len().max(trial.fills.len());
        let pairs = fitting.iter().cycle().zip(trial.fills.iter().cycle()).take(count);
        Ok(pairs.map(|(spec, fill)| spec.clone().fill(fill)).collect())
    }
}

/// The sizes that a shape can give for `trial`.
pub(super) fn names_in(trial: &Trial) -> Vec<&'static str> {
    let steps = [Some(TOKENS), trial.has_cache().then_some(KEYS)].into_iter().flatten();
    let sizes = trial.listed[0].sizes().into_iter().map(|(name, _)| name);
    sizes.chain(steps.filter(|_| !trial.has_sequences)).collect()
}

/// Those of `trials` that one of `shapes` is for, with the cases of those shapes in place of their listed ones.
pub(super) fn trials_of(
    shapes: &[Arc<Shape>],
    trials: &[Trial],
    filters: &[String],
) -> Result<Vec<Trial>, Error> {
    if let Some(idle) = shapes.iter().find(|shape| !trials.iter().any(|trial| shape.is_for(trial))) {
        return Err(idle.refusal(format!("no chosen trial has all of these sizes; {}", known(trials.iter()))));
    }
    let mut shaped = Vec::new();
    for trial in trials {
        let own = shapes.iter().filter(|shape| shape.is_for(trial)).map(|shape| shape.cases(trial));
        let listed = own.collect::<Result<Vec<_>, _>>()?.concat();
        shaped.extend((!listed.is_empty()).then(|| Trial { listed, ..trial.clone() }));
    }
    if let Some(idle) = filters.iter().find(|filter| !shaped.iter().any(|trial| trial.matches(filter))) {
        let known = known(trials.iter().filter(|trial| trial.matches(idle)));
        return Err(
            shapes[0].refusal(format!("no shape is for {idle}, so add one or leave that out; {known}"))
        );
    }
    Ok(shaped)
}

/// Says which sizes the ops of `trials` have, as in `matmul has inputs, outputs, tokens`.
fn known<'a>(trials: impl Iterator<Item = &'a Trial>) -> String {
    const MAX_OPS: usize = 6;
    let mut seen = BTreeSet::new();
    let ops = Vec::from_iter(trials.filter_map(|trial| {
        let op = trial.name.split("::").next()?;
        seen.insert(op).then(|| format!("{op} has {}", names_in(trial).join(", ")))
    }));
    if ops.len() > MAX_OPS { "name an op, or see `layerdiff ops --list`".to_owned() } else { ops.join("; ") }
}

/// The random case `spec`, with the sizes of one of the trial's shapes if it has any.
pub(super) fn random_case(trial: &Trial, index: usize, spec: CaseSpec) -> CaseSpec {
    let listed = &trial.listed[index % trial.listed.len()];
    let Origin::Given(shape) = &listed.origin else { return spec };
    let (fill, precision, seed) = (spec.fill, spec.precision, spec.seed);
    let shaped = Some(shape.apply(trial, spec)).filter(|spec| shape.holds_in(spec) && !spec.is_too_large());
    // Where the drawn variant or sizes do not go with the shape, only the values are random.
    shaped.unwrap_or_else(|| CaseSpec { fill, precision, seed, ..listed.clone() })
}
