//! Tells a router's near tie, which rounding may tip either way, from a wrong choice of experts.

use std::ops::Range;

use crate::engine::Rows;

pub(super) const IDS: &str = ".topk_ids";

/// How two runs chose experts at one router.
#[derive(Default)]
pub(super) struct Routing {
    /// Positions with the same experts in another order.
    pub reordered: Vec<usize>,
    /// The first position with other experts for a good reason.
    pub tipped: Option<usize>,
    /// The first position with other experts for none.
    pub wrong: Option<usize>,
}

/// `floor` is the relative error of a few roundings.
pub(super) fn compare(runs: [&Rows; 2], router: &str, positions: Range<usize>, floor: f64) -> Routing {
    let (mut routing, name) = (Routing::default(), format!("{router}{IDS}"));
    let both = |name: &str, position| Some([runs[0].row(name, position)?, runs[1].row(name, position)?]);
    // A router that adds a bias or picks among groups shows no tie in its scores.
    let is_plain = || {
        let chosen = |position| Some((runs[0].row(router, position)?, runs[0].row(&name, position)?));
        positions.clone().filter_map(chosen).all(|(scores, ids)| shortfall(&scores, &ids) == Some(0.0))
    };
    for position in positions.clone() {
        let Some([expected, got]) = both(&name, position).filter(|[expected, got]| expected != got) else {
            continue;
        };
        if expected.len() == got.len() && expected.iter().all(|id| got.contains(id)) {
            routing.reordered.push(position);
            continue;
        }
        let is_tie = |[trusted, other]: [Vec<f32>; 2]| {
            let largest = |values: &mut dyn Iterator<Item = f32>| f64::from(values.fold(0.0, f32::max));
            let moved = largest(&mut trusted.iter().zip(&other).map(|(a, b)| (a - b).abs()));
            // Scores that differ can round to one probability.
            let rounding = floor * largest(&mut trusted.iter().map(|score| score.abs())).max(1.0);
            shortfall(&trusted, &got).is_some_and(|gap| gap <= 2.0 * moved + rounding)
                || moved > 0.0 && !is_plain()
        };
        if both(router, position).is_none_or(is_tie) {
            routing.tipped = Some(position);
        } else {
            routing.wrong = Some(position);
        }
        break;
    }
    routing
}

/// How far the best score that was passed over lies above the worst that was chosen, if the ids are experts.
fn shortfall(scores: &[f32], ids: &[f32]) -> Option<f64> {
    let index = |&id: &f32| layerdiff_core::expert_index(id.into(), scores.len());
    let chosen = ids.iter().map(index).collect::<Option<Vec<_>>>()?;
    let worst = chosen.iter().map(|&expert| scores[expert]).fold(f32::INFINITY, f32::min);
    let others = (0..scores.len()).filter(|expert| !chosen.contains(expert));
    Some(others.map(|expert| f64::from(scores[expert] - worst)).fold(0.0, f64::max))
}
