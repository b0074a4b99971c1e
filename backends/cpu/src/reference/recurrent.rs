//! The ops with a recurrent state. Their inputs have one row for each position from 0 on.

use layerdiff_core::{Conv, GatedDelta};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, aview1, s};

/// `y[t] = Σ weight[i] · x[t − (taps − 1) + i]`, at each of `positions`.
pub fn conv(op: &Conv, x: ArrayView2<f64>, positions: &[usize]) -> Array2<f64> {
    let mut y = Array2::zeros((positions.len(), x.ncols()));
    for (back, weight) in op.weight.chunks(x.ncols()).rev().enumerate() {
        let weight = aview1(weight).mapv(f64::from);
        for (mut y, &position) in y.outer_iter_mut().zip(positions).filter(|&(_, &position)| position >= back)
        {
            y += &(&x.row(position - back) * &weight);
        }
    }
    y
}

/// What one token brings to one value head of the gated delta rule.
pub struct DeltaHead {
    /// Of length `1 / √key_dim`.
    pub q: Array1<f64>,
    /// Of length 1.
    pub k: Array1<f64>,
    /// The value.
    pub v: Array1<f64>,
    /// How much of the correction is written.
    pub beta: f64,
    /// The logarithm of the share of the state that is kept.
    pub log_decay: f64,
}

impl DeltaHead {
    /// From a token's row of each input.
    pub fn new(op: &GatedDelta, head: usize, [qkv, b, a]: [ArrayView1<f64>; 3]) -> Self {
        let [q, k, v] = op.columns(head).map(|columns| qkv.slice(s![columns]));
        let unit = |x: ArrayView1<f64>| &x / (x.dot(&x) + GatedDelta::EPS).sqrt();
        let softplus = |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
        Self {
            q: unit(q) / (op.key_dim as f64).sqrt(),
            k: unit(k),
            v: v.to_owned(),
            beta: 1.0 / (1.0 + (-b[head]).exp()),
            log_decay: -f64::from(op.rate[head]) * softplus(a[head] + f64::from(op.bias[head])),
        }
    }

    /// Updates one head's `[value_dim, key_dim]` state, and gives the correction `β (v − S k)`.
    pub fn write(&self, state: &mut ndarray::ArrayRef2<f64>) -> Array1<f64> {
        *state *= self.log_decay.exp();
        let correction = (&self.v - &state.dot(&self.k)) * self.beta;
        for (mut row, &correction) in state.outer_iter_mut().zip(&correction) {
            row.scaled_add(correction, &self.k);
        }
        correction
    }
}

/// One token's result. `state` is `[value heads · value_dim, key_dim]`.
pub fn gated_delta_step(
    op: &GatedDelta,
    state: &mut Array2<f64>,
    token: [ArrayView1<f64>; 3],
) -> Array1<f64> {
    let heads = state.axis_chunks_iter_mut(Axis(0), op.value_dim).enumerate();
    let results = heads.flat_map(|(head, mut state)| {
        let head = DeltaHead::new(op, head, token);
        head.write(&mut state);
        state.dot(&head.q)
    });
    results.collect()
}

/// The gated delta rule at each of `positions`. `before` sees the state that each position starts from.
pub fn gated_delta(
    op: &GatedDelta,
    inputs: &[ArrayView2<f64>],
    positions: &[usize],
    before: impl Fn(usize, &mut Array2<f64>),
) -> Array2<f64> {
    let mut state = Array2::zeros((op.value_width(), op.key_dim));
    let mut y = Array2::zeros((positions.iter().max().map_or(0, |last| last + 1), op.value_width()));
    for (position, mut y) in y.outer_iter_mut().enumerate() {
        before(position, &mut state);
        y.assign(&gated_delta_step(op, &mut state, [0, 1, 2].map(|input| inputs[input].row(position))));
    }
    y.select(Axis(0), positions)
}
