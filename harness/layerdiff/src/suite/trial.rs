//! A trial: the cases of one op in one weight format.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::discriminant;

use layerdiff_core::{Allow, Field, Op, Precision, Rounding, Schedule};
use layerdiff_model::Graph;
use ndarray::ArcArray2;

use super::fill::{Fill, InputElement, ORDINARY};
use super::sequences;
use super::spec::{CaseShape, CaseSpec, Computation, Draw, Origin, case};
use super::weights::WeightRange;
use crate::Case;
use crate::weight_format::trial_name;

/// One op in one weight format. It passes if all of its cases do.
#[derive(Clone, Debug)]
pub(super) struct Trial {
    /// Such as `rms_norm` or `matmul::q4_k`.
    pub name: String,
    /// The fills that suit the op, starting with [`ORDINARY`].
    pub fills: Vec<&'static Fill>,
    /// The cases that every run has, in every precision: those at which public kernels have broken.
    pub listed: Vec<CaseSpec>,
    /// The op of its smallest case, unless it tests a fused kernel.
    pub op: Option<Op>,
    /// Replaces in a drawn case what no fill can give, such as tokens or the indices of experts. It also serves a
    /// model's own ops.
    pub adjust: fn(&mut Case, &CaseSpec),
    /// Gives a case the steps on which to test a model's own op of this kind.
    pub model_steps: fn(&Op, CaseSpec) -> CaseSpec,
    /// Whether its steps have several sequences, which only a backend that takes segments is given.
    pub has_sequences: bool,
}

impl Trial {
    /// The trial is named after its op and weight format.
    ///
    /// The first of `listed` must be of ordinary size, because a report explains the first failure.
    pub fn new(fills: &[&'static Fill], listed: impl IntoIterator<Item = CaseSpec>) -> Self {
        let listed = Vec::from_iter(listed);
        let mut smallest = listed[0].clone();
        smallest.shape.sizes().into_iter().for_each(|(_, size, range)| *size = *range.start());
        let stages = smallest.blank_stages();
        let (name, op) = (trial_name(&stages[0].op), (stages.len() == 1).then(|| stages[0].op.clone()));
        let model_steps = |_: &Op, spec: CaseSpec| spec.widths(&[33, 1]);
        Self { name, fills: fills.to_vec(), listed, op, adjust: |_, _| (), model_steps, has_sequences: false }
    }

    /// One for the first op of each shape, format and setting in a model. The `usual` trials give its steps.
    pub fn of_model(graph: &Graph, usual: &[Self]) -> Vec<Self> {
        let mut seen = BTreeSet::new();
        let trials = graph.nodes.iter().filter_map(|node| {
            let widths = Vec::from_iter(node.inputs.iter().map(|&input| graph.nodes[input].width));
            let fields = node.op.fields().into_iter().map(|(key, field)| (key, without_weights(&field)));
            seen.insert((node.op.name(), widths.clone(), node.width, Vec::from_iter(fields))).then_some(())?;
            // A graph's input is the one op that has no trial.
            let is_alike =
                |trial: &&Self| trial.op.as_ref().map(discriminant) == Some(discriminant(&node.op));
            let &Self { adjust, model_steps, .. } = usual.iter().find(is_alike)?;
            let spec = model_steps(&node.op, case(Computation::of(node.op.clone(), &widths)));
            let name = format!("{}::{}", trial_name(&node.op), node.name());
            Some(Self { name, adjust, ..Self::new(&[&ORDINARY], [spec]) })
        });
        trials.collect()
    }

    /// This trial under another name.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// The shape of one of its cases, whose sizes are free to change.
    pub fn shape(&self) -> Box<dyn CaseShape> {
        self.listed[0].shape.clone()
    }

    /// Whether `filter` is one of the parts of its name, or several in a row.
    pub fn matches(&self, filter: &str) -> bool {
        format!("::{}::", self.name).contains(&format!("::{}::", filter.trim()))
    }

    /// Whether its op reads what earlier steps left in a cache or a state.
    pub fn has_history(&self) -> bool {
        self.op.as_ref().is_some_and(Op::has_history)
    }

    /// Whether its op has a cache, into which rows can be put beforehand.
    pub fn has_cache(&self) -> bool {
        self.op.as_ref().is_some_and(|op| op.has_history() && !op.is_recurrent())
    }

    /// The kind of case that `spec` is, in words, if the trial must not pass without one of that kind.
    ///
    /// Those are each shape that the user gave, or else the listed cases that are no smaller than the first.
    pub fn requirement(&self, spec: &CaseSpec) -> Option<String> {
        let size = |spec: &CaseSpec| spec.volume().saturating_mul(spec.rows());
        match &spec.origin {
            Origin::Given(shape) => Some(format!("case of the shape {shape}")),
            Origin::Listed if size(spec) >= size(&self.fit(self.listed[0].clone())) => {
                Some("listed case of ordinary size or larger".to_owned())
            }
            _ => None,
        }
    }

    /// Whether `spec` meets the requirement of `wanted`, in whose place it ran. A replacement may be smaller, but not so
    /// small that the op is trivial, as with a row of one value, or a lone token at position 0.
    pub fn can_stand_for(spec: &CaseSpec, wanted: &CaseSpec) -> bool {
        /// The shortest row or head that models have.
        const MIN_USUAL_LENGTH: usize = 32;
        let length = |spec: &CaseSpec| spec.sizes().first().map(|&(_, size)| size.min(MIN_USUAL_LENGTH));
        let passes_0 =
            |spec: &CaseSpec| spec.steps.iter().any(|(start, width)| spec.cached + start + width > 1);
        length(spec) >= length(wanted) && passes_0(spec) >= passes_0(wanted)
    }

    /// The valid case that is nearest to `spec`.
    pub fn fit(&self, mut spec: CaseSpec) -> CaseSpec {
        spec.shape.sizes().into_iter().for_each(|(_, size, range)| *size = (*size).max(*range.start()));
        spec.shape.fit(spec.variant);
        spec.steps.iter_mut().for_each(|(_, width)| *width = (*width).max(1));
        if self.has_sequences {
            return spec.cached(0);
        }
        let mut end = 0;
        for (start, width) in &mut spec.steps {
            // A recurrent state goes on or starts afresh. A cache can also be rolled back, but has no holes.
            match &self.op {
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
        self.drawn(spec, allow, false)
    }

    /// The case of `spec` with zeros for its matrices and values, which is enough to ask whether a backend runs it.
    pub fn blank_case(&self, spec: &CaseSpec) -> Case {
        self.drawn(spec, Allow::default(), true)
    }

    fn drawn(&self, spec: &CaseSpec, allow: Allow, is_blank: bool) -> Case {
        let &CaseSpec { ref shape, cached, fill, precision, .. } = spec;
        let must_fit_f16 = precision == Precision::F16 || !allow.iter().all(keeps_range);
        let draw = Draw { spec, must_fit_f16, is_blank, range: WeightRange::Moderate, period: &Cell::new(1) };
        let Computation { stages, widths } = shape.build(&draw);

        let steps = spec.steps.iter().map(|&(start, width)| (cached + start, width));
        let steps = (cached > 0).then_some((0, cached)).into_iter().chain(steps);
        let mut tokens = 0..;
        let step = |(start, width)| (start, Vec::from_iter(tokens.by_ref().take(width)));
        let schedule = match &self.op {
            Some(op) if self.has_sequences => sequences::schedule(op, spec),
            _ => Schedule::starting_at(steps.map(step)),
        };

        let head_dim = shape.head_dim();
        let input = |(input, &width): (usize, &usize)| {
            if is_blank {
                return ArcArray2::zeros((schedule.rows(), width));
            }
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
        (self.adjust)(&mut case, spec);
        case
    }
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
