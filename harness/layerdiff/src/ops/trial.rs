//! The trials that a suite has, and their cases.

use std::collections::BTreeSet;
use std::sync::Arc;

use layerdiff_core::{Activation, Backend, Op};
use layerdiff_model::Graph;

use super::noise::Noise;
use super::recipe::{Kind, Recipe};
use super::{OpsError, Suite};
use crate::Case;
use crate::WeightFormat;
use crate::weight_format::trial_name;

/// One op in one weight format.
#[derive(Clone, Debug)]
pub(super) struct Trial {
    pub name: String,
    pub kind: Kind,
}

impl Trial {
    pub fn all() -> Vec<Self> {
        let decoding = [
            ("embed", Kind::Embed as fn(_) -> _),
            ("matmul", Kind::Matmul),
            ("expert_matmul", Kind::ExpertMatmul),
        ];
        let decoding = decoding.into_iter().flat_map(|(op, kind)| {
            WeightFormat::all().map(move |format| (format!("{op}::{format}"), kind(format)))
        });
        let activations = [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Sigmoid];
        let activations =
            activations.map(|function| (Op::Activation(function).name(), Kind::Activation(function)));
        let others = [
            ("mul", Kind::Mul),
            ("add", Kind::Add),
            ("scale", Kind::Scale),
            ("rescale", Kind::Rescale),
            ("soft_cap", Kind::SoftCap),
            ("select", Kind::Select),
            ("rms_norm", Kind::RmsNorm),
            ("rope", Kind::Rope),
            ("attention", Kind::Attention),
            ("top_k", Kind::TopK),
            ("softmax", Kind::Softmax),
            ("router_weights", Kind::RouterWeights),
            ("weighted_sum", Kind::WeightedSum),
            ("conv", Kind::Conv),
            ("gated_delta", Kind::GatedDelta),
            ("fused::norm_matmul", Kind::NormMatmul),
            ("fused::gate", Kind::Gate),
            ("fused::gated_matmul", Kind::GatedMatmul),
        ];
        let plain = activations.into_iter().chain(others).map(|(name, kind)| (name.to_owned(), kind));
        plain.chain(decoding).map(|(name, kind)| Self { name, kind }).collect()
    }

    /// One for the first op of each shape, format and setting in a model.
    pub fn of_model(graph: &Graph) -> Vec<Self> {
        let mut seen = BTreeSet::new();
        let trials = graph.nodes.iter().filter_map(|node| {
            let widths = Vec::from_iter(node.inputs.iter().map(|&input| graph.nodes[input].width));
            let settings = match &node.op {
                Op::Matmul(op) => op.bias.is_some().to_string(),
                Op::RmsNorm(op) => op.weight.len().to_string(),
                Op::Embed(_) | Op::ExpertMatmul(_) | Op::Conv(_) | Op::GatedDelta(_) | Op::Rescale(_) => {
                    String::new()
                }
                other => format!("{other:?}"),
            };
            let encoding = node.op.matrices().first().map(|weight| format!("{:?}", weight.format()));
            seen.insert((node.op.name(), widths.clone(), node.width, encoding, settings)).then(|| Self {
                name: format!("{}::{}", trial_name(&node.op), node.name()),
                kind: Kind::Given(Arc::new((node.op.clone(), widths))),
            })
        });
        trials.collect()
    }

    /// Whether some of the parts of its name, in a row, are `filter`.
    pub fn matches(&self, filter: &str) -> bool {
        format!("::{}::", self.name).contains(&format!("::{}::", filter.trim()))
    }

    /// The op of its first case. Those of a fused kernel never run a replaced file.
    fn op(&self) -> Option<Op> {
        let smallest = self.kind.settle(Recipe { sizes: [1; 4], ..self.kind.listed().swap_remove(0) });
        let [stage] = self.kind.stages(&smallest, None).0.try_into().ok()?;
        Some(stage.op)
    }
}

impl Suite {
    /// Those that the filters name and, if kernels were replaced, that run one of them.
    pub(super) fn chosen(&self) -> Result<Vec<Trial>, OpsError> {
        let mut trials = self.model.as_deref().map_or_else(Trial::all, <[_]>::to_vec);
        if let Some(filter) =
            self.filters.iter().find(|filter| !trials.iter().any(|trial| trial.matches(filter)))
        {
            return Err(OpsError::NoTrial(filter.clone()));
        }
        trials.retain(|trial| {
            self.filters.is_empty() || self.filters.iter().any(|filter| trial.matches(filter))
        });
        if !self.kernels.is_empty() {
            crate::kernels::check_used(&self.kernels, &Vec::from_iter(trials.iter().filter_map(Trial::op)))?;
            trials.retain(|trial| {
                trial.op().is_some_and(|op| self.kernels.iter().any(|file| file.is_used_by(&op)))
            });
        }
        Ok(trials)
    }

    /// The listed ones in each precision, and then the random ones.
    pub(super) fn recipes<'a>(&'a self, trial: &'a Trial) -> impl Iterator<Item = Recipe> + 'a {
        let noise = trial.name.bytes().fold(Noise(self.seed), |noise, byte| noise.at(byte.into()));
        let listed = self.precisions.iter().flat_map(move |&precision| {
            let listed = trial.kind.listed().into_iter().enumerate();
            listed.map(move |(index, recipe)| {
                trial.kind.settle(Recipe { precision, seed: noise.at(index).0, ..recipe })
            })
        });
        // A model's matrices are large, and only the steps could vary.
        let count = self.random_cases.unwrap_or(if self.model.is_some() { 0 } else { 8 });
        listed.chain(trial.kind.random(&self.precisions, noise.0).take(count))
    }

    /// Whether `backend` has a kernel for any case of `trial`.
    pub(super) fn is_supported(&self, trial: &Trial, backend: &mut impl Backend) -> bool {
        self.recipes(trial)
            .any(|recipe| Case::is_supported(backend, &trial.kind.stages(&recipe, None).0, recipe.precision))
    }

    /// The filters for which `backend` has no kernel in any of `trials`.
    #[cfg(feature = "trials")]
    pub(super) fn idle_filters(&self, trials: &[Trial], backend: &mut impl Backend) -> Vec<&str> {
        let mut runs = |filter: &str| {
            trials.iter().any(|trial| trial.matches(filter) && self.is_supported(trial, backend))
        };
        self.filters.iter().map(String::as_str).filter(|filter| !runs(filter)).collect()
    }

    pub(super) fn case(&self, trial: &Trial, recipe: &Recipe) -> Case {
        trial.kind.case(&trial.name, recipe, self.allow)
    }
}
