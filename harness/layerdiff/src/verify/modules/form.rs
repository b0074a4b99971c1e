//! The things that models legitimately compute from a module's tensors.

use layerdiff_core::Precision;
use layerdiff_model::Modules;

use super::paths;
use super::recorded::{ModuleKind, RecordedModule, is_dense};

/// What a model's code may give a norm without asking the config.
const USUAL_EPS: [f64; 4] = [1e-5, 1e-6, 1e-8, 1e-12];

/// The settings of a config that forms are made from.
pub(super) struct ConfigHints {
    eps: Vec<f64>,
    embedding_scales: Vec<f64>,
    soft_caps: Vec<f64>,
}

impl ConfigHints {
    pub fn read(modules: &Modules) -> Self {
        let roots = modules.settings(|key| key.starts_with("hidden_size")).into_iter().map(f64::sqrt);
        let factors =
            modules.settings(|key| key.contains("emb") && (key.contains("scale") || key.contains("mult")));
        Self {
            eps: modules.settings(|key| key.split('_').any(|word| ["eps", "epsilon"].contains(&word))),
            embedding_scales: roots.chain(factors).collect(),
            soft_caps: modules.settings(|key| key.contains("logit") && key.contains("cap")),
        }
    }

    /// The eps of a norm's `form`, if the config states only others.
    pub fn unstated_eps(&self, form: Form) -> Option<f64> {
        let Form::Norm { eps, .. } = form else { return None };
        (!self.eps.is_empty() && !self.eps.contains(&eps)).then_some(eps)
    }

    /// Whether the config says which eps this norm has. Those inside attention often keep their class's own.
    pub fn fixes_eps(&self, module: &RecordedModule) -> bool {
        let has_weight = matches!(module.kind, ModuleKind::Norm { weight: Some(_), .. });
        !self.eps.is_empty() && has_weight && !paths::is_nested(module.path)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    /// The row of each token, times a factor.
    Tokens { scale: f32 },
    /// The row of each position, past some unused ones.
    Positions { offset: u32 },
    /// `x · Wᵀ + b`.
    Linear,
    /// `x · W + b`, as in GPT-2's Conv1D.
    Transposed,
    /// `cap · tanh((x · Wᵀ + b) / cap)`.
    SoftCapped { cap: f64 },
    /// RMSNorm, or LayerNorm if `is_centred`.
    Norm { is_centred: bool, adds_one: bool, eps: f64 },
}

impl Form {
    /// The forms that fit a module's shapes, the more usual first.
    pub fn all(module: &RecordedModule, hints: &ConfigHints) -> Vec<Self> {
        let mut forms = Vec::new();
        let mut add = |form| forms.extend((!forms.contains(&form)).then_some(form));
        match &module.kind {
            ModuleKind::Table(_) if module.path.contains("pos") || module.path.ends_with("wpe") => {
                [0, 2].into_iter().for_each(|offset| add(Self::Positions { offset }));
            }
            ModuleKind::Table(table) => {
                for &scale in [1.0, (table.columns() as f64).sqrt()].iter().chain(&hints.embedding_scales) {
                    // Engines round the factor, and not always to the type that they compute in.
                    Precision::ALL
                        .into_iter()
                        .for_each(|to| add(Self::Tokens { scale: to.round(scale as f32) }));
                }
            }
            ModuleKind::Linear { weight, is_tied, .. } => {
                if weight.rows() == module.outputs {
                    add(Self::Linear);
                    let caps = hints.soft_caps.iter().filter(|_| !paths::is_in_layer(module.path));
                    caps.for_each(|&cap| add(Self::SoftCapped { cap }));
                }
                if weight.columns() == module.outputs && is_dense(weight) && !is_tied {
                    add(Self::Transposed);
                }
            }
            ModuleKind::Norm { weight, .. } => {
                for &eps in hints.eps.iter().chain(&USUAL_EPS) {
                    for (is_centred, adds_one) in [(false, false), (false, true), (true, false), (true, true)]
                    {
                        add(Self::Norm { is_centred, adds_one: adds_one && weight.is_some(), eps });
                    }
                }
            }
        }
        forms
    }

    /// The choice that was made, where an engine that chose wrongly everywhere would pass too.
    pub fn description(self) -> Option<String> {
        Some(match self {
            Self::Tokens { scale: 1.0 } => "embeddings not scaled".to_owned(),
            Self::Tokens { scale } => format!("embeddings times {scale}"),
            Self::Positions { offset } => format!("position rows from {offset}"),
            Self::Linear => return None,
            Self::Transposed => "weights stored as [inputs, outputs]".to_owned(),
            Self::SoftCapped { cap } => format!("logits capped at {cap}"),
            Self::Norm { is_centred, adds_one, eps } => format!(
                "{} with {} and eps {eps:e}",
                if is_centred { "LayerNorm" } else { "RMSNorm" },
                if adds_one { "1 + w" } else { "w" }
            ),
        })
    }
}
