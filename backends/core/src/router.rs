//! The settings of routers that do more than take the largest softmax probabilities.

use std::sync::Arc;

use strum::{EnumString, IntoStaticStr};

use crate::{Field, FieldSource};

/// What turns a router's logits into the scores of its experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ExpertScore {
    /// The softmax over all experts.
    Softmax,
    /// The sigmoid of each logit.
    Sigmoid,
    /// The logits themselves.
    Identity,
}

/// Chooses the `count` experts whose `score(logits) + bias` is largest, among those of the best groups.
///
/// The result holds their ids in any order, and is never rounded.
#[derive(Clone, Debug, PartialEq)]
pub struct ChooseExperts {
    /// Experts that each token uses.
    pub count: usize,
    /// What is made of the logits.
    pub score: ExpertScore,
    /// One value for each expert, which is added to its score.
    pub bias: Option<Arc<[f32]>>,
    /// The experts form this many groups of consecutive ids. It is 1 for a router without groups.
    pub groups: usize,
    /// Only the experts of this many groups can be chosen.
    pub kept_groups: usize,
    /// Groups are ranked by the sum of this many of their best biased scores.
    pub group_top: usize,
}

impl ChooseExperts {
    /// The choice of the `count` largest softmax probabilities, which [`Op::TopK`](crate::Op::TopK) makes.
    pub fn plain(count: usize) -> Self {
        Self { count, score: ExpertScore::Softmax, bias: None, groups: 1, kept_groups: 1, group_top: 1 }
    }

    /// Whether some groups are left out.
    pub fn drops_groups(&self) -> bool {
        self.kept_groups < self.groups
    }

    /// Whether the settings fit a router of this many experts.
    pub fn takes(&self, experts: usize) -> bool {
        let size = experts.checked_div(self.groups).unwrap_or(0);
        experts.is_multiple_of(self.groups)
            && (1..=self.groups).contains(&self.kept_groups)
            && (1..=size).contains(&self.group_top)
            && self.count <= self.kept_groups * size
            && self.bias.as_ref().is_none_or(|bias| bias.len() == experts)
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        vec![
            ("count", Field::Count(self.count)),
            ("score", Field::Word(self.score.into())),
            ("bias", self.bias.as_ref().map_or(Field::Unset, Field::vector)),
            ("groups", Field::Count(self.groups)),
            ("kept_groups", Field::Count(self.kept_groups)),
            ("group_top", Field::Count(self.group_top)),
        ]
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(Self {
            count: from.get("count")?,
            score: from.get("score")?,
            bias: from.optional_floats("bias")?,
            groups: from.get("groups")?,
            kept_groups: from.get("kept_groups")?,
            group_top: from.get("group_top")?,
        })
    }
}

/// The weights of the chosen experts: `score(logits)` at their `ids`, perhaps over their sum, times a factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertWeights {
    /// What is made of the logits.
    pub score: ExpertScore,
    /// Whether the chosen scores are divided by their sum.
    pub renormalise: bool,
    /// Multiplies the weights last.
    pub factor: f64,
}

impl ExpertWeights {
    /// The weights that [`Op::RouterWeights`](crate::Op::RouterWeights) gives.
    pub fn plain(renormalise: bool) -> Self {
        Self { score: ExpertScore::Softmax, renormalise, factor: 1.0 }
    }

    pub(crate) fn fields(&self) -> Vec<(&'static str, Field)> {
        vec![
            ("score", Field::Word(self.score.into())),
            ("renormalise", Field::Flag(self.renormalise)),
            ("factor", Field::Number(self.factor)),
        ]
    }

    pub(crate) fn from_fields(from: &dyn FieldSource) -> Result<Self, String> {
        Ok(Self {
            score: from.get("score")?,
            renormalise: from.get("renormalise")?,
            factor: from.get("factor")?,
        })
    }
}
