//! What the judge knows about each op: its error scale, its known mistakes and its other [`OpRules`].
//!
//! Each op has one file, or one folder if it is large. A new op gets such a file, an arm in [`rules`] and an entry in
//! [`Mistake::all`].

mod activation;
mod add;
mod any_op;
mod attention;
mod choose_keys;
mod columns;
mod constant;
mod conv;
mod delta_rule;
mod embed;
mod expert_matmul;
mod function;
mod gated_delta;
mod layer_norm;
mod lookup;
mod matmul;
mod mul;
mod reduce;
mod rms_norm;
mod rope;
mod router;
mod scaling;
mod select;
mod selective_scan;
mod shared;
mod top_k;
mod weighted_sum;

pub(crate) use matmul::scale::PreparedMatmul;
pub(crate) use matmul::{TILE_COLUMNS, Tile, tile_around};
pub(crate) use shared::by_head::first_few;
pub(crate) use shared::{
    Edge, Effort, Guess, MistakeKind, OutputKind, Piece, Replay, Site, WrongOp, held_in, z2,
};
pub use shared::{Mistake, Neighbour};

use layerdiff_core::{ExpertWeights, Op, Rounding};
use layerdiff_report::CauseKind;

use crate::ops::shared::{OpRules, UNBIASED, expect_copy};

/// What the judge knows about `op`.
pub(crate) fn rules(op: &Op) -> OpRules<'_> {
    match op {
        // Only the caller knows these rows, so their replay is NaN and they are never judged.
        Op::Input { .. } => OpRules::new(OutputKind::Elementwise, &[], UNBIASED, expect_copy),
        Op::Embed(table) => embed::rules(table),
        Op::Matmul(op) => matmul::rules(op),
        Op::RmsNorm(op) => rms_norm::rules(op),
        Op::LayerNorm(op) => layer_norm::rules(op),
        Op::Rope(op) => rope::rules(op.into()),
        Op::Attention(op) => attention::rules(op.into()),
        Op::GeneralRope(op) => rope::rules(op.clone()),
        Op::GeneralAttention(op) => attention::rules(op.clone()),
        Op::ChooseKeys(_) => choose_keys::rules(),
        Op::Activation(kind) => activation::rules(*kind),
        Op::Mul => mul::rules(),
        Op::Add => add::rules(),
        Op::Scale(factor) => scaling::scale_rules(*factor),
        Op::Rescale(factors) => scaling::rescale_rules(factors),
        Op::SoftCap(cap) => scaling::soft_cap_rules(*cap),
        Op::Select(_) => select::rules(),
        Op::Constant(values) => constant::rules(values),
        Op::ExpertIds(_) => constant::ids_rules(),
        Op::Position(_) => constant::position_rules(),
        Op::PositionEmbed { table, .. } | Op::Lookup(table) => lookup::rules(table),
        Op::Concat | Op::Gather | Op::Scatter => columns::rules(),
        Op::Where => columns::where_rules(),
        Op::Unary(function) => function::unary_rules(*function),
        Op::Binary(function) => function::binary_rules(*function),
        Op::Reduce { function, run } => reduce::rules(*function, *run),
        Op::TopK(_) => top_k::rules(false),
        Op::ChooseExperts(op) => top_k::rules(op.bias.is_some()),
        Op::ExpertWeights(op) => router::weights_rules(*op),
        Op::Softmax => router::softmax_rules(),
        Op::RouterWeights { renormalise } => router::weights_rules(ExpertWeights::plain(*renormalise)),
        Op::ExpertMatmul(experts) => expert_matmul::rules(experts),
        Op::WeightedSum => weighted_sum::rules(),
        Op::Conv(op) => conv::rules(op),
        Op::DeltaRule(op) => delta_rule::rules(op),
        Op::SelectiveScan(op) => selective_scan::rules(op),
        Op::GatedDelta(op) => gated_delta::rules(op),
    }
}

/// Whether `rounding` can change the result of `op`.
pub fn affects(rounding: Rounding, op: &Op) -> bool {
    rules(op).roundings.contains(&rounding)
}

/// The site of a mistake in `piece`.
pub(crate) fn site<'a>(piece: Piece<'a>, neighbours: &'a [Neighbour]) -> Site<'a> {
    let rules = rules(piece.op);
    Site::new(piece, rules, neighbours)
}

impl Mistake {
    /// Every known mistake, with those that any op can make last. Of causes that fit equally, the earlier is named first.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        let groups = [
            rope::mistakes::MISTAKES,
            rms_norm::MISTAKES,
            layer_norm::MISTAKES,
            attention::mistakes::MISTAKES,
            attention::option_mistakes::MISTAKES,
            choose_keys::MISTAKES,
            matmul::mistakes::MISTAKES,
            matmul::decoding::MISTAKES,
            matmul::libraries::MISTAKES,
            activation::MISTAKES,
            mul::MISTAKES,
            scaling::MISTAKES,
            select::MISTAKES,
            add::MISTAKES,
            lookup::MISTAKES,
            columns::MISTAKES,
            function::MISTAKES,
            reduce::MISTAKES,
            top_k::MISTAKES,
            router::MISTAKES,
            expert_matmul::MISTAKES,
            weighted_sum::MISTAKES,
            conv::MISTAKES,
            gated_delta::MISTAKES,
            delta_rule::MISTAKES,
            selective_scan::mistakes::MISTAKES,
            any_op::MISTAKES,
        ];
        groups.into_iter().flatten()
    }

    /// The mistake with this id.
    pub fn named(id: &str) -> Option<&'static Self> {
        Self::all().find(|mistake| mistake.id == id)
    }

    /// What stands for this mistake among the kinds of cause.
    pub(crate) fn cause_kind(&self) -> CauseKind {
        CauseKind::Mistake(Self::all().take_while(|&each| !std::ptr::eq(each, self)).count())
    }
}

#[cfg(test)]
mod tests {
    use super::Mistake;

    #[test]
    fn a_text_has_a_place_for_a_value_if_its_mistake_has_one() {
        for mistake in Mistake::all() {
            assert_eq!(mistake.text.contains("{}"), mistake.has_value, "{}", mistake.id);
        }
    }
}
