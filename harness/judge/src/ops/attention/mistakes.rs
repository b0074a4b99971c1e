//! Mistakes in attention and in its cache.

use std::ops::Range;

use layerdiff_core::{Attention, Op, Row};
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
    Mistake::new("attention-one-kv-head", "every query head reads the first KV head")
        .gives(|site, _| with_kv_heads(site, |_, _| 0)),
    Mistake::new("attention-scale", "scores are scaled by {}, not by the model's factor")
        .fitted_from(|site| {
            let Some(op) = op(site) else { return Vec::new() };
            let by_width = 1.0 / ((op.heads * op.head_dim) as f64).sqrt();
            values([1.0, op.scale * 1.02, op.scale * 1.5, op.scale / 1.5, op.scale * op.scale, by_width])
        })
        .gives(|site, scale| site.as_op(Op::Attention(Attention { scale: scale.value, ..*op(site)? }))),
    Mistake::new("attention-unmasked", "a step's tokens also see the later tokens of that step")
        .gives(|site, _| with_keys(site, |row, right| right.start..row.step_end())),
    Mistake::new("attention-sees-next", "the causal mask is off by one: a token sees the next")
        .gives(|site, _| with_keys(site, |row, right| right.start..row.step_end().min(right.end + 1))),
    Mistake::new("attention-misses-self", "the causal mask is off by one: a token does not see itself")
        .gives(|site, _| with_keys(site, |_, right| right.start..(right.end - 1).max(right.start + 1))),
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
        .gives(|site, _| op(site)?.window.and_then(|_| with_keys(site, |_, right| 0..right.end))),
    Mistake::new("attention-soft-cap-ignored", "the model's soft cap on scores is ignored").gives(
        |site, _| {
            let op = op(site).filter(|op| op.soft_cap.is_some())?;
            site.as_op(Op::Attention(Attention { soft_cap: None, ..*op }))
        },
    ),
    Mistake::new("attention-wrong-kv-layer", "keys and values come from the wrong layer: that of {name}")
        .with_forms(|site| {
            let all = forms(site.neighbours.len()).into_iter();
            all.filter(|guess| other_cache(site, guess.form).is_some()).collect()
        })
        .gives(|site, guess| {
            let cache = other_cache(site, guess.form)?;
            Some(site.with_inputs(|inputs| inputs[1..].clone_from_slice(&cache)))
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
    Mistake::new("cache-unwritten", "rows cached by earlier steps read as zero")
        .gives(|site, _| with_cache(site, |row, cache| cache.slice_mut(s![..row.step_start, ..]).fill(0.0))),
];

fn op<'a>(site: &Site<'a>) -> Option<&'a Attention> {
    if let Op::Attention(op) = site.piece.op { Some(op) } else { None }
}

/// The neighbour `keys` and the values of its layer, if those could stand in for the op's own.
fn other_cache(site: &Site, keys: usize) -> Option<[Array2<f64>; 2]> {
    let (op, keys) = (op(site)?, site.neighbours.get(keys)?);
    let values = format!("{}v_", keys.name.strip_suffix("k_rope")?);
    let values = site.neighbours.iter().rfind(|other| other.name.starts_with(&values))?;
    let fits = [keys, values].iter().all(|other| other.values.ncols() == op.kv_width());
    let cache = fits.then(|| [keys, values].map(|other| widen_rows(&other.values, &site.piece.history)))?;
    (cache[0] != site.piece.inputs[1]).then_some(cache)
}

fn with_kv_heads(site: &Site, pick: fn(&Attention, usize) -> usize) -> Option<Array2<f64>> {
    let op = op(site)?;
    let columns: Vec<usize> = (0..site.x().ncols())
        .map(|column| pick(op, column / op.head_dim) * op.head_dim + column % op.head_dim)
        .collect();
    let [k, v] = [1, 2].map(|input| site.piece.inputs[input].select(Axis(1), &columns));
    let ungrouped = Attention { kv_heads: op.heads, ..*op };
    Some(reference::attention(&ungrouped, site.x().view(), k.view(), v.view(), &site.piece.positions()))
}

/// Each query sees the keys that `keys` gives for its row and for the keys that it should see.
fn with_keys(site: &Site, keys: impl Fn(&Row, Range<usize>) -> Range<usize>) -> Option<Array2<f64>> {
    let (op, [q, k, v]) = (op(site)?, &site.piece.inputs[..]) else { return None };
    let mut y = Array2::zeros(q.dim());
    for (index, row) in site.piece.rows.iter().enumerate() {
        let (keys, own) = (keys(row, op.visible(row.position)), s![index..=index, ..]);
        let op = Attention { window: Some(keys.len()), ..*op };
        y.slice_mut(own).assign(&reference::attention(
            &op,
            q.slice(own),
            k.view(),
            v.view(),
            &[keys.end - 1],
        ));
    }
    Some(y)
}

/// Each step reads caches that `spoil` has changed, given one of the step's rows.
fn with_cache(site: &Site, spoil: fn(&Row, &mut Array2<f64>)) -> Option<Array2<f64>> {
    let (op, mut y, mut first) = (op(site)?, Array2::zeros(site.x().dim()), 0);
    for step in site.piece.rows.chunk_by(|a, b| a.step == b.step) {
        let [mut k, mut v] = [1, 2].map(|input| site.piece.inputs[input].clone());
        [&mut k, &mut v].into_iter().for_each(|cache| spoil(&step[0], cache));
        let (own, positions) = (s![first..first + step.len(), ..], step.iter().map(|row| row.position));
        let (q, positions) = (site.x().slice(own), Vec::from_iter(positions));
        y.slice_mut(own).assign(&reference::attention(op, q, k.view(), v.view(), &positions));
        first += step.len();
    }
    Some(y)
}
