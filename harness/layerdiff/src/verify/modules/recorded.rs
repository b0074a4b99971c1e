//! A module of the checkpoint whose input and output a trace holds.

use std::sync::Arc;

use layerdiff_core::{Encoding, Weight};
use layerdiff_model::{Module, Modules};
use layerdiff_trace::{Recorded, Trace, TraceError};

use super::paths;

type Vector = Arc<[f32]>;

/// What the module's tensors and the widths of its taps say that it may be.
pub(super) enum ModuleKind {
    Table(Weight),
    /// `is_tied` if the weight is an embedding's, which the head is only presumed to share.
    Linear {
        weight: Weight,
        bias: Option<Vector>,
        is_tied: bool,
    },
    Norm {
        weight: Option<Vector>,
        bias: Option<Vector>,
    },
}

pub(super) struct RecordedModule<'a> {
    pub trace: &'a Trace,
    /// Canonical.
    pub path: &'a str,
    /// As the trace spells it.
    pub name: &'a str,
    pub kind: ModuleKind,
    /// Values in a row of the input, which a table does not have.
    pub inputs: Option<usize>,
    pub outputs: usize,
}

/// A module's taps over the whole run.
pub(super) struct ModuleTaps {
    pub input: Option<Recorded>,
    pub output: Recorded,
}

impl ModuleTaps {
    /// The rows that have an output and a finite input.
    pub fn usable_rows(&self) -> Vec<usize> {
        let has_input =
            |row| self.input.iter().all(|input| input.values.row(row).iter().all(|x| x.is_finite()));
        (0..self.output.present.len()).filter(|&row| self.output.present[row] && has_input(row)).collect()
    }
}

impl<'a> RecordedModule<'a> {
    /// The module whose output is the tap `path`, if it can be judged.
    pub fn find(modules: &Modules, trace: &'a Trace, path: &'a str, name: &'a str) -> Option<Self> {
        let (inputs, outputs) = (width(trace, &format!("{path}:in")), width(trace, path)?);
        let is_norm = |length: usize| inputs == Some(outputs) && outputs.is_multiple_of(length);
        let kind = match (modules.get(path), inputs) {
            // A table may be handed a mask, so an input rules it out only if that fits a projection.
            (Some(Module::Matrix(table, None)), _)
                if paths::is_embedding(path)
                    && inputs.is_none_or(|inputs| ![table.rows(), table.columns()].contains(&inputs)) =>
            {
                (table.columns() == outputs).then(|| ModuleKind::Table(table.clone()))?
            }
            (Some(Module::Matrix(weight, bias)), Some(inputs)) => {
                let shape = [weight.rows(), weight.columns()];
                let fits = shape == [outputs, inputs] || shape == [inputs, outputs] && is_dense(weight);
                let fits = fits && bias.iter().all(|bias| bias.len() == outputs);
                fits.then(|| ModuleKind::Linear {
                    weight: weight.clone(),
                    bias: bias.clone(),
                    is_tied: false,
                })?
            }
            (Some(Module::Vector(weight, bias)), _) => {
                let fits = is_norm(weight.len()) && bias.iter().all(|bias| bias.len() == weight.len());
                fits.then(|| ModuleKind::Norm { weight: Some(weight.clone()), bias: bias.clone() })?
            }
            (None, Some(inputs)) if path.ends_with("lm_head") => {
                let mut tables = modules.iter().filter_map(|(path, module)| match module {
                    Module::Matrix(table, None) if paths::is_embedding(path) => Some(table),
                    _ => None,
                });
                let fits = |table: &&Weight| [table.rows(), table.columns()] == [outputs, inputs];
                let weight = tables.find(fits).filter(|_| !tables.any(|other| fits(&other)))?.clone();
                ModuleKind::Linear { weight, bias: None, is_tied: true }
            }
            (None, _) if path.ends_with("norm") && is_norm(1) => {
                ModuleKind::Norm { weight: None, bias: None }
            }
            _ => return None,
        };
        let inputs = inputs.filter(|_| !matches!(kind, ModuleKind::Table(_)));
        Some(Self { trace, path, name, kind, inputs, outputs })
    }

    /// Equal for siblings: the same name in other layers, with the same kinds of tensor.
    pub fn group(&self) -> impl Ord + use<> {
        let kind = match &self.kind {
            ModuleKind::Table(_) => "table",
            ModuleKind::Linear { .. } => "linear",
            ModuleKind::Norm { weight: Some(_), .. } => "norm",
            ModuleKind::Norm { weight: None, .. } => "norm without weight",
        };
        (paths::sibling_name(self.path), kind)
    }

    /// A lookup in a dense table proves nothing about an engine.
    pub fn has_arithmetic(&self) -> bool {
        !matches!(&self.kind, ModuleKind::Table(table) if is_dense(table))
    }

    pub fn read(&self) -> Result<ModuleTaps, TraceError> {
        let input = self.inputs.map(|width| self.trace.read(&format!("{}:in", self.path), width));
        let output = self.trace.read(self.path, self.outputs)?.expect("the tap was found in this trace");
        Ok(ModuleTaps { input: input.transpose()?.flatten(), output })
    }
}

pub(super) fn is_dense(weight: &Weight) -> bool {
    matches!(weight.encoding(), Encoding::Dense(..))
}

/// The values in a row of a tap, if it holds activations with a row a token, or the last token's.
fn width(trace: &Trace, path: &str) -> Option<usize> {
    let (step, tensor) = trace.stored(path).next()?;
    let count = tensor.bytes.len() / tensor.precision()?.size();
    let tokens = trace.schedule().steps[step].tokens.len();
    let has_rows = tensor.shape.iter().rev().skip(1).rfind(|&&length| length != 1) == Some(&tokens);
    let width = if has_rows { count / tokens } else { count };
    (width > 0 && trace.present(path, width).is_ok()).then_some(width)
}
