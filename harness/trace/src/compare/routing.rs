//! Tells a router's near tie, which rounding may decide either way, from a wrong choice of experts.

use std::cell::LazyCell;

use super::{TapPair, TokenPair};

/// How two runs chose experts at one router.
#[derive(Default)]
pub(super) struct ExpertChoices {
    /// The other run's rows whose ids are not the trusted run's in the same order.
    pub other_ids: Vec<usize>,
    /// The first token with other experts because of a near tie, or with no scores to tell.
    pub tie: Option<TokenPair>,
    /// The first token with other experts although the scores show no tie.
    pub wrong: Option<TokenPair>,
}

/// `floor` is the relative error of a few roundings.
pub(super) fn compare(ids: &TapPair, scores: &TapPair, pairs: &[TokenPair], floor: f64) -> ExpertChoices {
    let both = |tap: &TapPair, pair| {
        // Text has all of a row only if that is short.
        let (width, rows) = (tap.tensors(pair)?[0].width, tap.rows(pair)?);
        rows.iter()
            .all(|row| row.columns.is_none() || row.values.len() == width)
            .then(|| rows.map(|row| row.values))
    };
    // A router that adds a bias or picks among groups shows no tie in its scores.
    let is_plain = LazyCell::new(|| {
        let chosen = |&pair: &TokenPair| Some((both(scores, pair)?, both(ids, pair)?));
        pairs.iter().filter_map(chosen).all(|(scores, ids)| shortfall(&scores[0], &ids[0]) == Some(0.0))
    });
    let mut routing = ExpertChoices::default();
    for &pair in pairs {
        let Some([expected, got]) = both(ids, pair).filter(|[expected, got]| expected != got) else {
            continue;
        };
        routing.other_ids.push(pair.rows[1]);
        if expected.len() == got.len() && expected.iter().all(|id| got.contains(id)) {
            continue;
        }
        let is_tie = |[trusted, other]: [Vec<f32>; 2]| {
            let largest = |values: &mut dyn Iterator<Item = f32>| f64::from(values.fold(0.0, f32::max));
            let moved = largest(&mut trusted.iter().zip(&other).map(|(a, b)| (a - b).abs()));
            // Scores that differ can round to one probability.
            let rounding = floor * largest(&mut trusted.iter().map(|score| score.abs())).max(1.0);
            shortfall(&trusted, &got).is_some_and(|gap| gap <= 2.0 * moved + rounding)
                || moved > 0.0 && !*is_plain
        };
        let first = if both(scores, pair).is_none_or(is_tie) { &mut routing.tie } else { &mut routing.wrong };
        first.get_or_insert(pair);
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
