//! Finds that a fault follows some of a mixture's experts, by which tokens are wrong.
//!
//! This replays nothing, so it serves matrices of any size, and any number of wrong ones in a span.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Weight, expert_index};
use layerdiff_report::Cause;
use ndarray::{ArcArray2, s};

use crate::replay::{Assessment, ObservedOp};

/// How unlikely it must be that the wrong tokens fit a set of experts by chance.
const CHANCE: f64 = 0.01;

/// The experts that one token uses, and whether its result is wrong.
type Use = (BTreeSet<usize>, bool);

/// The cause, if exactly the tokens that use one expert, or any of the last ones, are wrong.
pub(crate) fn cause(assessment: &Assessment) -> Option<Cause> {
    let (experts, [x, ids]) = last_product(&assessment.observed)?;
    let (width, wrong) = (experts[0].columns(), assessment.tally.wrong_rows());
    let wrong = BTreeSet::from_iter(wrong.iter().map(|sums| sums.row.index));
    // A model that runs every expert gives zeros to those that a token has not chosen.
    let used = |row: usize| -> BTreeSet<usize> {
        let has_input =
            |slot: usize| x.slice(s![row, slot * width % x.ncols()..]).iter().take(width).any(|&x| x != 0.0);
        let chosen = ids.row(row).into_iter().enumerate().filter(|&(slot, _)| has_input(slot));
        chosen.filter_map(|(_, &id)| expert_index(id.into(), experts.len())).collect()
    };
    // Repeats of a token that make the same choice count as one.
    let mut tokens = BTreeMap::<_, bool>::new();
    for sums in &assessment.tally.rows {
        *tokens.entry((sums.row.token, used(sums.row.index))).or_default() |= wrong.contains(&sums.row.index);
    }
    let uses = Vec::from_iter(tokens.into_iter().map(|((_, used), is_wrong)| (used, is_wrong)));
    of_last_experts(&uses, experts.len()).or_else(|| of_one_expert(&uses, experts.len()))
}

/// The matrices and the two inputs of the op itself, or of the last such op in its span.
fn last_product<'a>(observed: &'a ObservedOp) -> Option<(&'a [Weight], [&'a ArcArray2<f32>; 2])> {
    if let (Op::ExpertMatmul(experts), [x, ids]) = (observed.operands.op, &observed.operands.inputs[..]) {
        return Some((experts, [x, ids]));
    }
    let span = observed.span.as_ref()?;
    span.nodes.iter().rev().map(|&id| &span.graph.nodes[id]).find_map(|node| {
        let (Op::ExpertMatmul(experts), values) = (&node.op, span.values.as_ref()?) else { return None };
        Some((&experts[..], [values.get(&node.inputs[0])?, values.get(&node.inputs[1])?]))
    })
}

/// The probability that as many wrong tokens, placed at random, would be exactly these.
fn chance(uses: &[Use]) -> f64 {
    let wrong = uses.iter().filter(|(_, is_wrong)| *is_wrong).count();
    (0..wrong.min(uses.len() - wrong)).map(|index| (index + 1) as f64 / (uses.len() - index) as f64).product()
}

fn of_last_experts(uses: &[Use], experts: usize) -> Option<Cause> {
    let first = *uses.iter().filter(|(_, is_wrong)| *is_wrong).map(|(used, _)| used.last()).min()??;
    let fits = uses.iter().all(|(used, is_wrong)| (used.last() >= Some(&first)) == *is_wrong);
    let which = if first + 1 == experts {
        format!("the last of the {experts} experts")
    } else {
        format!("any of experts {first} to {}, the last ones,", experts - 1)
    };
    let text = format!(
        "only the tokens that use {which} are wrong, as when an offset into the stacked experts overflows and reads \
         other weights"
    );
    (fits && chance(uses) < CHANCE)
        .then(|| Cause { value: Some(first as f64), ..Cause::new("last-experts", text) })
}

fn of_one_expert(uses: &[Use], experts: usize) -> Option<Cause> {
    let (candidates, _) = uses.iter().find(|(_, is_wrong)| *is_wrong)?;
    let fits = |expert: &&usize| uses.iter().all(|(used, is_wrong)| used.contains(expert) == *is_wrong);
    let [&expert] = Vec::from_iter(candidates.iter().filter(fits))[..] else { return None };
    let text =
        format!("only the tokens that use expert {expert} are wrong; check how its weights are loaded");
    let cause = Cause { value: Some(expert as f64), ..Cause::new("one-expert", text) };
    (chance(uses) * (experts as f64) < CHANCE).then_some(cause)
}
