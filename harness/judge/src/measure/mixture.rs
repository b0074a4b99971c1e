//! Solves a mixture of experts for the weight that each token gave each expert.
//!
//! The sum is linear in those weights, and a token has far more columns than a model has experts.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Row, expert_index};
use layerdiff_report::Observed;
use layerdiff_report::wording::numbered;
use ndarray::{ArcArray2, Array1, Array2, Axis};

use crate::measure::subject::Subject;
use crate::measure::variants::{Target, budget};
use crate::measure::weights::id_map;
use crate::ops::first_few;
use crate::stats::{Cholesky, Fitted, roughly};

/// The experts of one token, each with its weight.
type Weights<T> = BTreeMap<usize, T>;

/// What one token should have had, and what it had.
struct Token {
    row: Row,
    right: Weights<f64>,
    used: Weights<Fitted>,
}

/// A weighted sum of experts, and what the output makes of it.
struct Mixture<'a> {
    subject: &'a Subject<'a>,
    sum: &'a Target<'a>,
    /// The experts that each row of the run has in its slots.
    ids: ArcArray2<f32>,
    experts: usize,
    /// The output if every weight is 0.
    rest: Array2<f64>,
}

/// Each wrong token has the results of the model's experts, with other weights.
pub(super) fn weights_of_experts(subject: &Subject) -> Option<Observed> {
    let (budget, rows) = (budget(), &subject.wrong.piece.rows);
    let targets = Target::all(subject, &budget);
    let product = targets.iter().find_map(|target| match target.operands.op {
        Op::ExpertMatmul(experts) => {
            Some((target.place?.get().inputs[1], &target.operands.inputs[1], experts.len()))
        }
        _ => None,
    });
    // A shared expert's gate is a weighted sum too, with one slot.
    let has_slots =
        |sum: &Target| product.is_none_or(|(_, ids, _)| ids.ncols() == sum.operands.inputs[1].ncols());
    let sum =
        targets.iter().find(|target| matches!(target.operands.op, Op::WeightedSum) && has_slots(target))?;
    // If the experts' results were recorded, the sum knows them only by their slots.
    let slots = sum.operands.inputs[1].ncols();
    let by_slot = ArcArray2::from_shape_fn(sum.operands.inputs[1].dim(), |(_, slot)| slot as f32);
    let (ids, experts) = product.map_or((by_slot, slots), |(_, ids, experts)| (ids.clone(), experts));
    let mixture = Mixture { subject, sum, ids, experts, rest: sum.output(&[(1, &|_, _| 0.0)], rows)? };
    let noun = if product.is_some() { "expert" } else { "slot" };

    let chosen = (0..slots).map(|slot| mixture.share(sum, slot)).collect::<Option<Vec<_>>>()?;
    mixture.solve(&chosen, noun, &|row, slot| mixture.id(row, slot)).or_else(|| {
        let (node, ..) = product?;
        let of_expert = |expert: usize| {
            let given = ArcArray2::from_elem(mixture.ids.dim(), expert as f32);
            mixture.share(&sum.reading([(node, given)].into())?, 0)
        };
        mixture
            .solve(&(0..experts).map(of_expert).collect::<Option<Vec<_>>>()?, noun, &|_, expert| Some(expert))
    })
}

impl Mixture<'_> {
    fn id(&self, row: &Row, slot: usize) -> Option<usize> {
        expert_index(self.ids[[row.index, slot]].into(), self.experts)
    }

    /// What one `slot` adds to the output with a weight of 1.
    fn share(&self, sum: &Target, slot: usize) -> Option<Array2<f64>> {
        let read = |_: &Row, column: usize| f32::from(column == slot);
        Some(sum.output(&[(1, &read)], &self.subject.wrong.piece.rows)? - &self.rest)
    }

    /// The finding, if each wrong row is a sum of the `shares`. `expert` says whose each of those is in a row.
    fn solve(
        &self,
        shares: &[Array2<f64>],
        noun: &str,
        expert: &dyn Fn(&Row, usize) -> Option<usize>,
    ) -> Option<Observed> {
        let (subject, wrong) = (self.subject, self.subject.wrong);
        (2 * shares.len() <= subject.width()).then_some(())?;
        let (mut values, mut variance, mut tokens) =
            (wrong.right.clone(), wrong.variance.clone(), Vec::new());
        for &at in &subject.area.rows {
            let (row, size) = (subject.row(at), wrong.right.row(at).pow2().sum());
            // Other experts have their noise in other columns.
            let noise = wrong.variance.row(at).mean()? * (wrong.got.row(at).pow2().sum() / size).max(1.0);
            let fit = |among: &[usize]| {
                let table = Array2::from_shape_fn((among.len(), subject.width()), |(share, column)| {
                    shares[among[share]][[at, column]]
                });
                let products = table.dot(&(&wrong.got.row(at) - &self.rest.row(at))) / noise;
                Some((Cholesky::of(table.dot(&table.t()) / noise)?.fit(products.view()), table))
            };
            let (all, _) = fit(&Vec::from_iter(0..shares.len()))?;
            let present = Vec::from_iter((0..shares.len()).filter(|&share| !all[share].may_be(0.0)));
            let (fits, table) = fit(&present)?;
            let weights = Array1::from_iter(fits.iter().map(|fit| fit.value));
            values.row_mut(at).assign(&(weights.dot(&table) + self.rest.row(at)));
            variance.index_axis_mut(Axis(0), at).mapv_inplace(|own| own.max(noise));
            let slots = 0..self.ids.ncols();
            let right = slots.map(|slot| {
                Some((self.id(&row, slot)?, self.sum.operands.inputs[1][[row.index, slot]].into()))
            });
            let used = present.iter().zip(fits).map(|(&share, fit)| Some((expert(&row, share)?, fit)));
            tokens.push(Token {
                row,
                right: right.collect::<Option<_>>()?,
                used: used.collect::<Option<_>>()?,
            });
        }
        let free = tokens.iter().map(|token| token.used.len().max(1)).sum();
        let found = subject.explain(free, |at| (values[at], variance[at]))?;
        Some(found.observed("expert-weights", self.describe(&tokens, noun)))
    }

    fn describe(&self, tokens: &[Token], noun: &str) -> String {
        let is_near =
            |used: Fitted, right: f64| used.may_be(right) || (used.value / right - 1.0).abs() < 0.02;
        let (mut lost, mut replaced, mut is_plain) = (BTreeSet::new(), BTreeSet::new(), true);
        for Token { row, right, used } in tokens {
            let mut others = Vec::from_iter(used.iter().filter(|(id, _)| !right.contains_key(id)));
            for (&id, &weight) in right {
                let stand_in = others.iter().position(|(_, used)| is_near(**used, weight));
                match (used.get(&id), stand_in) {
                    (Some(&used), _) => is_plain &= is_near(used, weight),
                    (None, Some(at)) => _ = replaced.insert((id, *others.remove(at).0)),
                    (None, None) => _ = lost.insert((row.index, id)),
                }
            }
            is_plain &= others.is_empty();
        }
        if is_plain && lost.is_empty() && !replaced.is_empty() {
            return format!("the weights are right, and {}", id_map(noun, &replaced));
        } else if is_plain && replaced.is_empty() && !lost.is_empty() {
            return self.describe_lost(&lost, noun);
        }
        if let Some(factors) = factor_of_each(tokens) {
            let each = factors.iter().map(|(id, factor)| format!("{} for {noun} {id}", roughly(*factor)));
            return format!(
                "each {noun}'s result has a factor of its own: {}",
                first_few(&Vec::from_iter(each), ", ")
            );
        }
        let each = tokens.iter().map(|Token { row, right, used }| {
            let list = |all: &mut dyn Iterator<Item = (&usize, f64)>| {
                Vec::from_iter(all.map(|(id, weight)| format!("{id}: {}", roughly(weight)))).join(", ")
            };
            let used = list(&mut used.iter().map(|(id, fit)| (id, fit.value)));
            format!(
                "position {} has {{{used}}} for {{{}}}",
                row.position,
                list(&mut right.iter().map(|(id, w)| (id, *w)))
            )
        });
        let are_chosen = tokens.iter().all(|token| token.used.keys().all(|id| token.right.contains_key(id)));
        format!(
            "each token has a sum of the {noun}s' right results, with other weights{}: {}",
            if are_chosen { "" } else { " and other choices" },
            Vec::from_iter(each.take(3)).join("; ")
        )
    }

    /// Says which results are left out. `lost` has their rows in the run and their experts.
    fn describe_lost(&self, lost: &BTreeSet<(usize, usize)>, noun: &str) -> String {
        let run = self.subject.context.run;
        let slot_of =
            |row: &Row, id: usize| (0..self.ids.ncols()).find(|&slot| self.id(row, slot) == Some(id));
        let earlier_uses = |row: &Row, id: usize| {
            let step = run[..row.index].iter().rev().take_while(|other| other.step == row.step);
            step.filter(|other| slot_of(other, id).is_some()).count()
        };
        let rows = &self.subject.wrong.piece.rows;
        let all = rows
            .iter()
            .flat_map(|row| (0..self.ids.ncols()).filter_map(move |slot| Some((row, self.id(row, slot)?))));
        let is_exactly = |is_lost: &dyn Fn(&Row, usize) -> bool| {
            all.clone().all(|(row, id)| is_lost(row, id) == lost.contains(&(row.index, id)))
        };
        let ids = BTreeSet::from_iter(lost.iter().map(|&(_, id)| id));
        let slots = BTreeSet::from_iter(lost.iter().filter_map(|&(row, id)| slot_of(&run[row], id)));
        let capacity = lost.iter().map(|&(row, id)| earlier_uses(&run[row], id)).min().unwrap_or(0);
        if is_exactly(&|_, id| ids.contains(&id)) {
            format!("the results of {} are left out", numbered(noun, ids))
        } else if is_exactly(&|row, id| slot_of(row, id).is_some_and(|slot| slots.contains(&slot))) {
            format!("the results in each token's {} are left out, counted from 0", numbered("slot", slots))
        } else if is_exactly(&|row, id| earlier_uses(row, id) >= capacity) {
            format!(
                "each {noun} serves only the first {capacity} tokens that choose it in a step, and later ones lose its result"
            )
        } else {
            let each =
                lost.iter().map(|&(row, id)| format!("position {} lacks {noun} {id}", run[row].position));
            format!("some results are left out: {}", first_few(&Vec::from_iter(each), ", "))
        }
    }
}

/// The factor on each expert's weight, if the `tokens` have the right experts and each of those has one factor.
fn factor_of_each(tokens: &[Token]) -> Option<Weights<f64>> {
    let mut factors = Weights::new();
    for Token { right, used, .. } in tokens {
        right.keys().eq(used.keys()).then_some(())?;
        for ((&id, right), used) in right.iter().zip(used.values()) {
            let factor = *factors.entry(id).or_insert(used.value / right);
            ((used.value - factor * right).abs() <= 2.0 * used.margin() + 0.01 * right.abs()).then_some(())?;
        }
    }
    (tokens.len() >= factors.len().max(4)).then_some(factors)
}
