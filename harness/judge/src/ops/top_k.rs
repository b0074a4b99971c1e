//! A router's choice of experts. It has no scale: near a tie several choices are right, and any order is.

use layerdiff_core::{Op, expert_index};
use layerdiff_cpu::reference::softmax;
use ndarray::{Array1, Array2};

use crate::ops::shared::{E, Mistake, OpRules, OutputKind, Piece, Site, UNBIASED, expect_copy};
use crate::stats::{Expectation, Z_LIMIT};

pub(super) fn rules() -> OpRules<'static> {
    OpRules::new(OutputKind::Choice { expect, infer }, &[], UNBIASED, expect_copy)
}

/// The least and the most that an engine may have taken each expert's probability in one `row` of `piece` to be.
///
/// `noise` has the variance of each row's logits, if they were not recorded.
fn probability_bounds(piece: &Piece, row: usize, noise: Option<&Array2<f32>>) -> [Array1<f64>; 2] {
    let (logits, precision) = (piece.inputs[0].row(row), piece.precision);
    let noise = noise.map_or(0.0, |noise| f64::from(noise[[piece.rows[row].index, 0]]));
    let (mut least, largest) = (softmax(logits), logits.fold(f64::NEG_INFINITY, |a, &b| a.max(b)));
    let mut most = least.clone();
    for ((least, most), &logit) in least.iter_mut().zip(&mut most).zip(logits) {
        // A fused router ranks the logits before the rounding that the trace shows. A tie takes an
        // error in each of two logits, so each gets 1/√2 of the limit.
        let moved = precision.half_ulp(logit) + E * (8.0 + 4.0 * (largest - logit));
        let factor = (moved + Z_LIMIT * (noise / 2.0).sqrt()).exp();
        // Others rank probabilities that they have rounded or flushed.
        *least = *least / factor * (1.0 - precision.unit_roundoff());
        *least = if *least < precision.tiny() { 0.0 } else { *least };
        *most = *most * factor + precision.half_ulp(*most * factor);
    }
    [least, most]
}

/// Whether no other expert's probability in `others` is above that of any `chosen` expert in `own`.
fn leads(chosen: &[usize], own: &Array1<f64>, others: &Array1<f64>) -> bool {
    let lowest = chosen.iter().map(|&expert| own[expert]).fold(f64::INFINITY, f64::min);
    others.indexed_iter().all(|(expert, &other)| other <= lowest || chosen.contains(&expert))
}

/// What the engine should have chosen: `got` where that is right, else the best experts in the nearest order.
fn expect(piece: &Piece, got: &Array2<f64>, noise: Option<&Array2<f32>>) -> Expectation {
    let (logits, mut value) = (&piece.inputs[0], piece.replay());
    for (row, (mut best, got)) in value.outer_iter_mut().zip(got.outer_iter()).enumerate() {
        let [least, most] = probability_bounds(piece, row, noise);
        let mut chosen: Vec<usize> = got.iter().filter_map(|&id| expert_index(id, logits.ncols())).collect();
        chosen.sort_unstable();
        chosen.dedup();
        if chosen.len() == got.len() && leads(&chosen, &most, &least) {
            best.assign(&got);
            continue;
        }
        for (slot, id) in got.iter().enumerate() {
            if let Some(place) = best.iter().position(|best| best == id) {
                best.swap(slot, place);
            }
        }
    }
    // An index is exact, so the next one is past the limit.
    let variance = Array2::from_elem(value.dim(), (0.5 / Z_LIMIT).powi(2));
    Expectation { value, variance, bias: 0.0, shared: 0.0 }
}

/// The choice of an engine that did not record it. A row that rounding could have tipped is NaN.
fn infer(piece: &Piece, noise: Option<&Array2<f32>>) -> Array2<f64> {
    let mut ids = piece.replay();
    for (row, mut ids) in ids.outer_iter_mut().enumerate() {
        let [least, most] = probability_bounds(piece, row, noise);
        let chosen: Vec<usize> = ids.iter().map(|&id| id as usize).collect();
        if !leads(&chosen, &least, &most) {
            ids.fill(f64::NAN);
        }
    }
    ids
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("router-lowest", "the experts with the lowest logits are chosen")
        .gives(|site, _| chosen_by(site, |logit| -logit)),
    Mistake::new("router-by-magnitude", "experts are chosen by the size of their logits, not the value")
        .gives(|site, _| chosen_by(site, f64::abs)),
];

fn chosen_by(site: &Site, key: fn(f64) -> f64) -> Option<Array2<f64>> {
    matches!(site.piece.op, Op::TopK(_)).then(|| site.with_inputs(|inputs| inputs[0].mapv_inplace(key)))
}
