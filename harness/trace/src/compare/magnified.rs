//! Tells attention that magnifies the rounding of its inputs from attention that is wrong.
//!
//! Where scores are large and two keys nearly tie, inputs that differ by a few percent give results that have little in
//! common. If both runs have the queries, keys and values, each run's result can be computed from its own.

use layerdiff_core::Attention;
use layerdiff_cpu::reference::attention;
use ndarray::{Array2, Axis};

use super::{Activations, TapPair, TokenPair};
use crate::Distance;

/// A result that follows from its own run's inputs leaves at most this share of its distance from the other run's.
const LEFT: f64 = 0.25;
/// The most positions before a token that is computed again.
const MAX_KEYS: usize = 4096;

/// Whether the tap `name` is attention's result, and its `error` at `token` stems from its inputs alone.
///
/// No trace states the heads, the scale and the window. They are those that give the trusted run's result.
pub(super) fn is_magnified(
    runs: [&Activations; 2],
    name: &str,
    pairs: &[TokenPair],
    (token, error): (TokenPair, f64),
) -> Option<bool> {
    let module = name.strip_suffix("o_proj:in").filter(|_| token.position < MAX_KEYS)?;
    let mut history = vec![None; token.position + 1];
    for &pair in pairs.iter().filter(|pair| pair.rows[1] <= token.rows[1] && pair.position <= token.position)
    {
        history[pair.position] = Some(pair);
    }
    let history = history.into_iter().collect::<Option<Vec<_>>>()?;
    let read = |tap: &str, tokens: &[TokenPair]| {
        let tap = TapPair::new(runs, &format!("{module}{tap}"));
        let rows = tokens.iter().map(|&pair| tap.rows(pair)).collect::<Option<Vec<_>>>()?;
        let side = |side: usize| {
            let values = rows.iter().flat_map(|row| row[side].values.iter().map(|&x| f64::from(x)));
            let shape = (rows.len(), tap.tensors(token)?[0].width);
            Array2::from_shape_vec(shape, values.collect()).ok()
        };
        Some([side(0)?, side(1)?])
    };
    let (q, k, y) = (read("q_rope", &[token])?, read("k_rope", &history)?, read("o_proj:in", &[token])?);
    let v = read("v_norm", &history).or_else(|| read("v_proj", &history))?;
    let (width, kv_width) = (q[0].ncols(), k[0].ncols());
    (y[0].ncols() == width && v[0].ncols() == kv_width && width.is_multiple_of(kv_width)).then_some(())?;

    let left = |op: &Attention, side: usize| {
        let replay = attention(op, q[side].view(), k[side].view(), v[side].view(), &[token.position]);
        let [got, replay] = [&y[side], &replay].map(|y| y.index_axis(Axis(0), 0).mapv(|y| y as f32));
        Distance::between(got.view(), replay.view()).relative()
    };
    let windows = [None]
        .into_iter()
        .chain((2..12).map(|power| Some(1 << power)).filter(|&it| it < Some(history.len())));
    let heads = (8..=kv_width).filter(|&head_dim| kv_width.is_multiple_of(head_dim));
    let settings =
        heads.flat_map(|head_dim| [(head_dim as f64).sqrt().recip(), 1.0].map(|scale| (head_dim, scale)));
    let mut all = settings.flat_map(|(head_dim, scale)| {
        let (heads, kv_heads) = (width / head_dim, kv_width / head_dim);
        windows.clone().map(move |window| Attention {
            heads,
            kv_heads,
            head_dim,
            scale,
            window,
            soft_cap: None,
        })
    });
    Some(all.any(|op| left(&op, 0) <= LEFT * LEFT * error && left(&op, 1) <= LEFT * error))
}
