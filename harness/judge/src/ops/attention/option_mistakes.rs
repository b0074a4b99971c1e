//! Mistakes in the options of general attention: its value width, sinks, chunks, position biases and chosen keys.

use std::f64::consts::{LN_2, LOG2_E};
use std::sync::Arc;

use layerdiff_core::{GeneralAttention, Op, Precision};
use ndarray::{Array2, s};

use crate::ops::attention::mistakes::{changed, op};
use crate::ops::shared::{Guess, Mistake, MistakeKind, Site, forms, values};

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("attention-scale-of-values", "scores are scaled for the width of a head's values, not of its keys")
        .gives(|site, _| {
            changed(site, |op| {
                let scale = op.scale * (op.head_dim as f64 / op.value_dim as f64).sqrt();
                (op.value_dim != op.head_dim).then_some(GeneralAttention { scale, ..op })
            })
        }),
    Mistake::new("attention-sinks-ignored", "the model's attention sinks are left out of the softmax")
        .gives(|site, _| changed(site, |op| op.sinks.is_some().then_some(GeneralAttention { sinks: None, ..op }))),
    Mistake::new("attention-sinks-scaled", "the attention sinks are multiplied by {}")
        .fitted_from(stray_factors)
        .gives(|site, factor| with_sinks(site, |_, sinks, head| f64::from(sinks[head]) * factor.value)),
    Mistake::new("attention-sinks-wrong-head", "heads get the attention sinks of other heads")
        .with_forms(|_| forms(OTHER_HEADS))
        .gives(|site, guess| with_sinks(site, |op, sinks, head| sinks[other_head(op, head, guess.form)].into())),
    Mistake::new("attention-chunk-ignored", "a token also sees keys before its own chunk")
        .gives(|site, _| changed(site, |op| op.chunk.map(|_| GeneralAttention { chunk: None, ..op }))),
    Mistake::new("attention-chunk-as-window", "the model's chunks are taken for a sliding window").gives(|site, _| {
        changed(site, |op| op.chunk.map(|chunk| GeneralAttention { window: Some(chunk), chunk: None, ..op }))
    }),
    Mistake::new("attention-alibi-ignored", "the model's ALiBi bias is not added to the scores")
        .gives(|site, _| with_slopes(site, |_, _, _| 0.0)),
    Mistake::new("attention-alibi-reversed", "ALiBi has the wrong sign, and favours distant keys")
        .gives(|site, _| with_slopes(site, |_, slopes, head| (-slopes[head]).into())),
    Mistake::new("attention-alibi-scaled", "ALiBi's slopes are multiplied by {}")
        .fitted_from(stray_factors)
        .at_least(1e-3)
        .gives(|site, factor| with_slopes(site, |_, slopes, head| f64::from(slopes[head]) * factor.value)),
    Mistake::new("attention-alibi-wrong-head", "heads get the ALiBi slopes of other heads")
        .with_forms(|_| forms(OTHER_HEADS))
        .gives(|site, guess| with_slopes(site, |op, slopes, head| slopes[other_head(op, head, guess.form)].into())),
    Mistake::new(
        "attention-alibi-geometric",
        "ALiBi's slopes are one geometric series, which is right only if the number of heads is a power of two",
    )
    .with_forms(|_| forms(3))
    .gives(|site, guess| {
        with_slopes(site, |op, _, head| {
            let length = [op.heads, 1 << op.heads.ilog2(), op.heads.next_power_of_two()][guess.form];
            (-8.0 * (head + 1) as f64 / length as f64).exp2()
        })
    }),
    Mistake::new(
        "attention-alibi-bf16",
        "ALiBi is a slope times the key's position in bf16, as in transformers' Falcon; if that is meant, pass --allow bf16-weights",
    )
    .with_forms(|_| forms(2))
    .of_kind(MistakeKind::Rounding)
    .gives(|site, guess| alibi_in_bf16(site, guess.form == 1)),
    Mistake::new("attention-bias-ignored", "the model's relative position bias is not added to the scores")
        .gives(|site, _| with_bias(site, |_, _| None)),
    Mistake::new("attention-bias-shifted", "a key gets the position bias of a distance that is off by {}")
        .with_values(|_| values([1.0, -1.0]))
        .gives(|site, shift| with_bias(site, |distance, _| distance.checked_add_signed(shift.value as isize))),
    Mistake::new("attention-bias-reversed", "the position bias is read from its far end")
        .gives(|site, _| with_bias(site, |distance, distances| Some(distances - 1 - distance))),
    Mistake::new("attention-choice-ignored", "a token sees all earlier keys, not only those that the indexer chose")
        .gives(|site, _| changed(site, |op| op.chosen_keys.map(|_| GeneralAttention { chosen_keys: None, ..op }))),
];

/// The factors that a kernel applies to its scores, and may apply to a term that should not get them, or leave out.
fn stray_factors(site: &Site) -> Vec<Guess> {
    op(site).map_or_else(Vec::new, |op| values([op.scale, op.scale.recip(), LOG2_E, LN_2, 2.0]))
}

/// The number of forms that [`other_head`] has.
const OTHER_HEADS: usize = 5;

/// The head that a wrong index reads: the next, the first, the KV head, the place within the group, or the mirror image.
fn other_head(op: &GeneralAttention, head: usize, form: usize) -> usize {
    [(head + 1) % op.heads, 0, head / op.group(), head % op.group(), op.heads - 1 - head][form]
}

/// `value` for each head, given the op and the `right` values, if there are any.
fn per_head(
    op: &GeneralAttention,
    right: &Option<Arc<[f32]>>,
    value: impl Fn(&GeneralAttention, &[f32], usize) -> f64,
) -> Option<Arc<[f32]>> {
    right.as_ref().map(|right| (0..op.heads).map(|head| value(op, right, head) as f32).collect())
}

fn with_sinks(site: &Site, sink: impl Fn(&GeneralAttention, &[f32], usize) -> f64) -> Option<Array2<f64>> {
    changed(site, |op| Some(GeneralAttention { sinks: Some(per_head(&op, &op.sinks, sink)?), ..op }))
}

fn with_slopes(site: &Site, slope: impl Fn(&GeneralAttention, &[f32], usize) -> f64) -> Option<Array2<f64>> {
    changed(site, |op| Some(GeneralAttention { slopes: Some(per_head(&op, &op.slopes, slope)?), ..op }))
}

/// Each distance gets the bias of the one that `read` gives for it and their number, or none.
fn with_bias(site: &Site, read: impl Fn(usize, usize) -> Option<usize>) -> Option<Array2<f64>> {
    let (input, distances) = op(site).and_then(|op| op.bias_input().zip(op.distances))?;
    let right = &site.piece.inputs[input];
    let wrong = Array2::from_shape_fn(right.dim(), |(row, column)| {
        let other = read(column % distances, distances).filter(|&other| other < distances);
        other.map_or(0.0, |other| right[[row, column - column % distances + other]])
    });
    Some(site.with_inputs(|inputs| inputs[input] = wrong))
}

/// If the bias `is_scaled`, it is rounded first and gets the scores' scale afterwards.
fn alibi_in_bf16(site: &Site, is_scaled: bool) -> Option<Array2<f64>> {
    let op = op(site).filter(|op| op.distances.is_none() && site.piece.precision != Precision::Bf16)?;
    let (slopes, factor) = (op.slopes.clone()?, if is_scaled { op.scale } else { 1.0 });
    let round = |x: f64| f64::from(Precision::Bf16.round(x as f32));
    let mut y = Array2::zeros(site.right().dim());
    // Each row is replayed with its rounded bias as an input, which has a column for every key.
    for (row, query) in site.piece.rows.iter().enumerate() {
        let distances = op.visible(query.position).len();
        let bias = Array2::from_shape_fn((1, op.heads * distances), |(_, column)| {
            let (slope, key) = (f64::from(slopes[column / distances]), query.position - column % distances);
            factor * round(round(slope / factor) * round(key as f64))
        });
        let (own, mut inputs) = (s![row..=row, ..], site.piece.views());
        for input in [0].into_iter().chain(op.keys_input()) {
            inputs[input].slice_collapse(own);
        }
        inputs.insert(3, bias.view());
        let op =
            Op::GeneralAttention(GeneralAttention { slopes: None, distances: Some(distances), ..op.clone() });
        y.slice_mut(own).assign(&layerdiff_cpu::reference::run(&op, &[], &[query.position], &inputs));
    }
    Some(y)
}
