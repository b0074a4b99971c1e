//! Mistakes in attention and in its cache.

use std::ops::Range;

use layerdiff_core::{GeneralAttention, Op, Row};
use layerdiff_cpu::reference;
use ndarray::{Array2, Axis, s};

use crate::arrays::widen_rows;
use crate::ops::shared::{Mistake, Site, forms, values};

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new(
        "attention-gqa-modulo",
        "query head h reads KV head h % kv_heads, not h / (heads / kv_heads)",
    )
    .gives(|site, _| with_kv_heads(site, |op, head| head % op.kv_heads)),
    Mistake::new("attention-scale", "scores are scaled by {}, not by the model's factor")
        .fitted_from(|site| {
            let Some(op) = op(site) else { return Vec::new() };
            let by_width = 1.0 / ((op.heads * op.head_dim) as f64).sqrt();
            values([1.0, op.scale * 1.02, op.scale * 1.5, op.scale / 1.5, op.scale * op.scale, by_width])
        })
        .gives(|site, scale| changed(site, |op| Some(GeneralAttention { scale: scale.value, ..op }))),
    Mistake::new("attention-unmasked", "a step's tokens also see the later tokens of that step")
        .gives(|site, _| with_keys(site, |row, right| right.start..row.step_end())),
    Mistake::new("attention-sees-next", "the causal mask is off by one: a token sees the next")
        .gives(|site, _| with_keys(site, |row, right| right.start..row.step_end().min(right.end + 1))),
    Mistake::new("attention-misses-self", "the causal mask is off by one: a token does not see itself")
        .gives(|site, _| with_keys(site, |_, right| right.start..(right.end - 1).max(right.start + 1))),
    Mistake::new("attention-image-causal", "an image's tokens do not see the later tokens of that image")
        .gives(|site, _| changed(site, |op| op.two_way.then_some(GeneralAttention { two_way: false, ..op }))),
    Mistake::new("attention-mask-ignores-cache", "the causal mask starts at key 0, ignoring the cache")
        .gives(|site, _| with_keys(site, |row, right| 0..right.end - row.step_start)),
    Mistake::new("attention-cache-lost", "keys from earlier steps are not seen")
        .gives(|site, _| with_keys(site, |row, right| right.start.max(row.step_start)..right.end)),
    Mistake::new("attention-window", "a token sees a sliding window of {} keys, which is not the model's")
        .with_values(|site| {
            // A window that is too short first shows at the position of its length, or a little later.
            let (first, last) = (site.piece.rows[0].position, site.piece.rows[site.piece.rows.len() - 1]);
            let near =
                op(site).and_then(|op| op.window).into_iter().flat_map(|window| [window + 1, window - 1]);
            let all =
                near.chain([8]).chain(first.saturating_sub(4)..=first).chain((2..13).map(|power| 1 << power));
            values(all.filter(|&window| window > 0 && window <= last.step_end()).map(|window| window as f64))
        })
        .gives(|site, window| {
            with_keys(site, |_, right| right.end.saturating_sub(window.value as usize)..right.end)
        }),
    Mistake::new("attention-window-ignored", "the model's sliding window is ignored")
        .gives(|site, _| changed(site, |op| op.window.map(|_| GeneralAttention { window: None, ..op }))),
    Mistake::new("attention-soft-cap-ignored", "the model's soft cap on scores is ignored")
        .gives(|site, _| changed(site, |op| op.soft_cap.map(|_| GeneralAttention { soft_cap: None, ..op }))),
    Mistake::new("attention-wrong-kv-layer", "keys and values come from the wrong layer: that of {name}")
        .with_forms(|site| {
            let all = forms(site.neighbours.len()).into_iter();
            all.filter(|guess| other_cache(site, guess.form).is_some()).collect()
        })
        .gives(|site, guess| {
            let cache = other_cache(site, guess.form)?;
            Some(site.with_inputs(|inputs| inputs[1..3].clone_from_slice(&cache)))
        }),
    Mistake::new("cache-stale-row", "the newest cached row still holds the row before it").gives(
        |site, _| {
            with_cache(site, |row, cache| {
                if row.step_start > 1 {
                    let stale = cache.row(row.step_start - 2).to_owned();
                    cache.row_mut(row.step_start - 1).assign(&stale);
                }
            })
        },
    ),
];

pub(super) fn op(site: &Site) -> Option<GeneralAttention> {
    site.piece.op.as_attention()
}

/// The result of the op that `change` makes of the right one, if it makes any.
pub(super) fn changed(
    site: &Site,
    change: impl FnOnce(GeneralAttention) -> Option<GeneralAttention>,
) -> Option<Array2<f64>> {
    site.as_op(Op::GeneralAttention(change(op(site)?)?))
}

/// The neighbour `keys` and the values of its layer, if those could stand in for the op's own.
fn other_cache(site: &Site, keys: usize) -> Option<[Array2<f64>; 2]> {
    let (op, keys) = (op(site)?, site.neighbours.get(keys)?);
    let values = format!("{}v_", keys.name.strip_suffix("k_rope")?);
    let values = site.neighbours.iter().rfind(|other| other.name.starts_with(&values))?;
    let fits = [keys, values].map(|other| other.values.ncols()) == op.cache_widths();
    let cache = fits.then(|| [keys, values].map(|other| widen_rows(&other.values, &site.piece.history)))?;
    (cache[0] != site.piece.inputs[1]).then_some(cache)
}

fn with_kv_heads(site: &Site, pick: fn(&GeneralAttention, usize) -> usize) -> Option<Array2<f64>> {
    let (op, mut piece) = (op(site)?, site.piece.clone());
    for (cache, dim) in piece.inputs[1..].iter_mut().zip([op.head_dim, op.value_dim]) {
        let columns = (0..op.heads * dim).map(|column| pick(&op, column / dim) * dim + column % dim);
        *cache = cache.select(Axis(1), &Vec::from_iter(columns));
    }
    Some(piece.replay_as(&Op::GeneralAttention(GeneralAttention { kv_heads: op.heads, ..op })))
}

/// Each query sees the keys that `keys` gives for its row and for the keys that it should see.
fn with_keys(site: &Site, keys: impl Fn(&Row, Range<usize>) -> Range<usize> + Sync) -> Option<Array2<f64>> {
    let (op, piece) = (op(site)?, &site.piece);
    let seen = |row: usize| keys(&piece.rows[row], op.visible_to(&piece.rows[row]));
    Some(reference::attention_over(&op, &piece.views(), &piece.positions(), &seen))
}

/// Each step reads caches that `spoil` has changed, given one of the step's rows.
fn with_cache(site: &Site, spoil: fn(&Row, &mut Array2<f64>)) -> Option<Array2<f64>> {
    let (piece, mut first) = (&site.piece, 0);
    piece.op.cache_width()?;
    let mut y = Array2::zeros(site.right().dim());
    for step in piece.rows.chunk_by(|a, b| a.step == b.step) {
        let own = s![first..first + step.len(), ..];
        let input = |(input, values): (usize, &Array2<f64>)| {
            if !piece.op.looks_back_at(input) {
                return values.slice(own).to_owned();
            }
            let mut cache = values.clone();
            spoil(&step[0], &mut cache);
            cache
        };
        let inputs = Vec::from_iter(piece.inputs.iter().enumerate().map(input));
        let (inputs, positions) = (inputs.iter().map(|x| x.view()), step.iter().map(|row| row.position));
        y.slice_mut(own).assign(&reference::run(
            piece.op,
            &[],
            &Vec::from_iter(positions),
            &Vec::from_iter(inputs),
        ));
        first += step.len();
    }
    Some(y)
}
