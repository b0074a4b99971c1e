//! Finds the rule by which a router really chose its experts.

use std::collections::BTreeSet;

use layerdiff_core::Op;
use layerdiff_cpu::reference::expert_scores;
use layerdiff_report::Observed;
use layerdiff_report::wording::numbered;
use ndarray::{Array1, Array2};

use crate::arrays::in_order_of;
use crate::measure::layouts::row_rules;
use crate::measure::subject::Subject;
use crate::ops::Replay;

/// A choice among a few experts is often met by chance, so a rule must give this many different wrong choices.
const MIN_CHOICES: usize = 6;

/// The ids that a rule gives for a row of the subject.
type Rule<'a> = (String, Box<dyn Fn(usize) -> Option<Vec<f64>> + 'a>);

/// The ids are those of another row, of other ranks, of a part of the experts, or off by a constant.
pub(super) fn rule(subject: &Subject) -> Option<Observed> {
    let (wrong, rows) = (subject.wrong, &subject.area.rows);
    let logits =
        wrong.piece.inputs.first().filter(|_| matches!(subject.op(), Op::TopK(_) | Op::ChooseExperts(_)))?;
    let (count, experts, right) = (subject.width(), logits.ncols(), &subject.context.tensors[0]);
    let cases = BTreeSet::from_iter(
        rows.iter().map(|&row| Vec::from_iter(logits.row(row).iter().map(|x| x.to_bits()))),
    );
    (cases.len() >= MIN_CHOICES).then_some(())?;
    let scores = &match subject.op() {
        Op::ChooseExperts(op) => {
            let bias =
                Array1::from_shape_fn(experts, |id| op.bias.as_ref().map_or(0.0, |bias| bias[id].into()));
            expert_scores(op.score, logits.view()) + bias
        }
        _ => logits.clone(),
    };
    let ranked = move |row: usize| {
        let mut ids = Vec::from_iter(0..experts);
        ids.sort_by(|&a, &b| scores[[row, b]].total_cmp(&scores[[row, a]]));
        ids.into_iter().map(|id| id as f64)
    };
    let first = wrong.got.row(rows[0]);
    let mut rules: Vec<Rule> = vec![(
        format!("every token gets {}", numbered("expert", first.iter().map(|&id| id as usize).collect())),
        Box::new(move |_| Some(first.to_vec())),
    )];
    for rule in row_rules(subject.context.run) {
        let text = format!("each token gets the experts of {}", rule.words);
        rules.push((
            text,
            Box::new(move |row| {
                Some(right.values.row(rule.source(&subject.row(row))?).mapv(f64::from).to_vec())
            }),
        ));
    }
    let ranks: Option<Vec<usize>> =
        first.iter().map(|&id| ranked(rows[0]).position(|other| other == id)).collect();
    if let Some(mut ranks) = ranks {
        ranks.sort_unstable();
        let shown = Vec::from_iter(ranks.iter().map(|rank| (rank + 1).to_string())).join(", ");
        let text = format!(
            "each token gets the experts whose scores have the ranks {shown}, where 1 is the largest"
        );
        rules.push((text, Box::new(move |row| ranks.iter().map(|&rank| ranked(row).nth(rank)).collect())));
    }
    let chosen = BTreeSet::from_iter(wrong.got.iter().map(|&id| id as usize));
    let text =
        format!("the best are chosen among {} alone, of {experts}", numbered("expert", chosen.clone()));
    rules.push((
        text,
        Box::new(move |row| {
            Some(ranked(row).filter(|&id| chosen.contains(&(id as usize))).take(count).collect())
        }),
    ));
    for (best, (end, sign)) in [count + 1, 2 * count]
        .into_iter()
        .flat_map(|best| [(best, ("lowest", 1.0)), (best, ("highest", -1.0))])
    {
        let text = format!(
            "of the best {best} experts, those with the {end} ids are taken, and not those with the best scores"
        );
        let by_id = move |row: usize| {
            let mut ids = Vec::from_iter(ranked(row).take(best));
            ids.sort_by(|a, b| (sign * a).total_cmp(&(sign * b)));
            Some(ids.into_iter().take(count).collect())
        };
        rules.push((text, Box::new(by_id)));
    }
    for by in [1.0, -1.0] {
        let moved = move |row: usize| wrong.right.row(row).mapv(|id| id + by);
        rules.push((format!("each id is off by {by}"), Box::new(move |row| Some(moved(row).to_vec()))));
        rules.push((
            format!("each id is off by {by}, modulo {experts}"),
            Box::new(move |row| Some(moved(row).mapv(|id| id.rem_euclid(experts as f64)).to_vec())),
        ));
    }
    rules.into_iter().find_map(|(text, rule)| {
        let mut values: Array2<f64> = wrong.right.clone();
        for &row in rows {
            values.row_mut(row).assign(&Array1::from(rule(row).filter(|ids| ids.len() == count)?));
        }
        in_order_of(&wrong.got, &mut values);
        rows.iter().all(|&row| values.row(row) == wrong.got.row(row)).then_some(())?;
        let observed = Observed {
            rules_out_rounding: true,
            ..Observed::new("choice", format!("where the choice is wrong, {text}"))
        };
        wrong.confirm(&Replay::new(values, 1), observed)
    })
}
