//! A trial: the cases of one op in one weight format.

use std::collections::BTreeSet;
use std::mem::discriminant;

use layerdiff_core::{Allow, Field, Op, Precision, Rounding, Schedule, Stage, Step};
use layerdiff_model::Graph;
use ndarray::ArcArray2;

use super::fill::{Fill, InputElement, ORDINARY};
use super::ops;
use super::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::Case;
use crate::weight_format::trial_name;

/// One op in one weight format. It passes if all of its cases do.
#[derive(Clone, Debug)]
pub(super) struct Trial {
    pub name: String,
    /// Makes its cases.
    pub shape: Box<dyn CaseShape>,
    /// The ops of its smallest case, which tell what kind of op it tests.
    pub stages: Vec<Stage>,
}

impl Trial {
    /// The usual trials.
    pub fn all() -> Vec<Self> {
        let trial = |mut shape: Box<dyn CaseShape>| {
            fit_sizes(&mut *shape, 0);
            let first = shape.listed().swap_remove(0);
            let stages = blank_stages(&CaseSpec { shape: shape.clone(), ..first });
            let name = shape.trial_name().map_or_else(|| trial_name(&stages[0].op), str::to_owned);
            Self { name, shape, stages }
        };
        ops::all().into_iter().map(trial).collect()
    }

    /// One for the first op of each shape, format and setting in a model.
    pub fn of_model(graph: &Graph) -> Vec<Self> {
        let (usual, mut seen) = (Self::all(), BTreeSet::new());
        let trials = graph.nodes.iter().filter_map(|node| {
            let widths = Vec::from_iter(node.inputs.iter().map(|&input| graph.nodes[input].width));
            let fields = node.op.fields().into_iter().map(|(key, field)| (key, without_weights(&field)));
            seen.insert((node.op.name(), widths.clone(), node.width, Vec::from_iter(fields))).then_some(())?;
            // A graph's input is the one op that has no trial.
            let is_alike = |trial: &&Self| trial.op().map(discriminant) == Some(discriminant(&node.op));
            let usual = usual.iter().find(is_alike)?.shape.clone();
            let computation = Computation::of(node.op.clone(), &widths);
            let (name, stages) =
                (format!("{}::{}", trial_name(&node.op), node.name()), computation.stages.clone());
            Some(Self { name, stages, shape: Box::new(ModelShape { computation, usual }) })
        });
        trials.collect()
    }

    /// Whether `filter` is one of the parts of its name, or several in a row.
    pub fn matches(&self, filter: &str) -> bool {
        format!("::{}::", self.name).contains(&format!("::{}::", filter.trim()))
    }

    /// The op of its smallest case, unless it tests a fused kernel.
    pub fn op(&self) -> Option<&Op> {
        if let [only] = &self.stages[..] { Some(&only.op) } else { None }
    }

    /// The valid case that is nearest to `spec`.
    pub fn fit(&self, mut spec: CaseSpec) -> CaseSpec {
        fit_sizes(&mut *spec.shape, spec.variant);
        let mut end = 0;
        for (start, width) in &mut spec.steps {
            *width = (*width).max(1);
            // A recurrent state goes on or starts afresh. A cache can also be rolled back, but has no holes.
            match self.op() {
                Some(op) if op.is_recurrent() && *start > 0 => *start = end,
                Some(op) if op.has_history() => *start = end.min(*start),
                _ => {}
            }
            end = *start + *width;
        }
        spec
    }

    /// Draws the weights and inputs of `spec`, which must [fit](Self::fit).
    pub fn case(&self, spec: &CaseSpec, allow: Allow) -> Case {
        let &CaseSpec { ref shape, cached, fill, precision, .. } = spec;
        let must_fit_f16 = precision == Precision::F16 || !allow.iter().all(keeps_range);
        let Computation { stages, widths } = shape.build(&Draw { spec, must_fit_f16, is_blank: false });

        let steps = spec.steps.iter().map(|&(start, width)| (cached + start, width));
        let steps = (cached > 0).then_some((0, cached)).into_iter().chain(steps);
        let mut tokens = 0..;
        let step = |(start, width)| Step { start, tokens: tokens.by_ref().take(width).collect() };
        let schedule = Schedule { steps: steps.map(step).collect() };

        let head_dim = shape.head_dim();
        let input = |(input, &width): (usize, &usize)| {
            ArcArray2::from_shape_fn((schedule.rows(), width), |(row, column)| {
                let (head, seed) = (column / head_dim, spec.input_seed(input).at(row).at(column));
                let element = InputElement { input, row, column, head, width, must_fit_f16, seed };
                // Nothing reads the queries of cached rows.
                if input == 0 && row < cached { 0.0 } else { precision.round(fill.0(&element)) }
            })
        };
        let inputs = widths.iter().enumerate().map(input).collect();
        let (name, judged) = (self.name.clone(), (0..schedule.rows()).map(|row| row >= cached).collect());
        let mut case = Case { name, stages, schedule, inputs, precision, allow, cached, judged, fault: None };
        shape.adjust(&mut case, spec);
        case
    }
}

/// The ops of `spec` with matrices of zeros, which is enough to ask a backend whether it has a kernel for them.
pub(super) fn blank_stages(spec: &CaseSpec) -> Vec<Stage> {
    spec.shape.build(&Draw { spec, must_fit_f16: false, is_blank: true }).stages
}

fn fit_sizes(shape: &mut dyn CaseShape, variant: usize) {
    shape.sizes().into_iter().for_each(|(size, range)| *size = (*size).max(*range.start()));
    shape.fit(variant);
}

/// Whether a rounding keeps the range of f32. Under any other, large values would overflow through no fault.
fn keeps_range(rounding: Rounding) -> bool {
    use Rounding::*;
    let is_bf16 = matches!(rounding, Bf16Weights | Bf16Cache | Bf16Activations | Bf16Accumulation);
    is_bf16 || matches!(rounding, ApproximateSinCos | RoundedPartialSums | Tf32)
}

/// A field as text that is equal for two layers which differ only in the values of their weights.
fn without_weights(field: &Field) -> String {
    match field {
        Field::Floats { shape, .. } => format!("{shape:?}"),
        Field::Matrix(weight) => format!("{:?}", weight.format()),
        Field::Matrices(all) => format!("{:?}", all.first().map(|weight| weight.format())),
        setting => format!("{setting:?}"),
    }
}

/// An op of a model, with its own weights. Only its steps and inputs vary.
#[derive(Clone, Debug)]
struct ModelShape {
    computation: Computation,
    /// The shape of the usual trial of this kind of op.
    usual: Box<dyn CaseShape>,
}

impl CaseShape for ModelShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        Vec::new()
    }

    fn fills(&self) -> Vec<&'static Fill> {
        vec![&ORDINARY]
    }

    fn listed(&self) -> Vec<CaseSpec> {
        vec![self.usual.model_steps(&self.computation.stages[0].op, case(self.clone()))]
    }

    fn build(&self, _: &Draw) -> Computation {
        self.computation.clone()
    }

    fn adjust(&self, case: &mut Case, spec: &CaseSpec) {
        self.usual.adjust(case, spec);
    }
}
