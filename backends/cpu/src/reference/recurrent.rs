//! The ops with a recurrent state. Their inputs have one row for each position from 0 on.

use layerdiff_core::{Conv, DeltaRule, GatedDelta, Op, SelectiveScan, Unary};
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

/// What one token brings to one value head of a delta rule.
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
        Self {
            q: unit(q) / (op.key_dim as f64).sqrt(),
            k: unit(k),
            v: v.to_owned(),
            beta: 1.0 / (1.0 + (-b[head]).exp()),
            log_decay: -f64::from(op.rate[head]) * Unary::Softplus.apply(a[head] + f64::from(op.bias[head])),
        }
    }

    /// From a token's row of each input of a [`DeltaRule`]. The head has no decay of its own, and comes with the logarithm
    /// of that of each column of the state.
    pub fn of_rule(op: &DeltaRule, head: usize, token: &[ArrayView1<f64>]) -> (Self, Array1<f64>) {
        let [q, k, v, g, beta] = [0, 1, 2, 3, 4].map(|input| {
            let length = token[input].len() / op.heads;
            token[input].slice(s![head * length..(head + 1) * length])
        });
        let [q, k] = [q, k].map(|x| if op.normalise { unit(x) } else { x.to_owned() });
        let q = q / (op.key_dim as f64).sqrt();
        (Self { q, k, v: v.to_owned(), beta: beta[0], log_decay: 0.0 }, Array1::zeros(op.key_dim) + g)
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

fn unit(x: ArrayView1<f64>) -> Array1<f64> {
    &x / (x.dot(&x) + GatedDelta::EPS).sqrt()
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
    recur((op.value_width(), op.key_dim), inputs, positions, |position, state, token| {
        before(position, state);
        gated_delta_step(op, state, [0, 1, 2].map(|input| token[input].view()))
    })
}

/// One token's result. `state` is `[heads · value_dim, key_dim]`.
pub fn delta_rule_step(op: &DeltaRule, state: &mut Array2<f64>, token: &[ArrayView1<f64>]) -> Array1<f64> {
    let heads = state.axis_chunks_iter_mut(Axis(0), op.value_dim).enumerate();
    let results = heads.flat_map(|(head, mut state)| {
        let (head, log_decays) = DeltaHead::of_rule(op, head, token);
        state *= &log_decays.exp();
        head.write(&mut state);
        state.dot(&head.q)
    });
    results.collect()
}

/// One token's result. `state` is `[heads · head_dim, state]`.
pub fn selective_scan_step(
    op: &SelectiveScan,
    state: &mut Array2<f64>,
    token: &[ArrayView1<f64>],
) -> Array1<f64> {
    let mut y = Array1::zeros(op.width());
    for head in 0..op.heads {
        let step = op.time_step(head, token[1][head]);
        let decay = aview1(op.rates(head)).mapv(|rate| (-f64::from(rate) * step).exp());
        let [b, c] = [2, 3].map(|input| token[input].slice(s![op.group_columns(head)]));
        for index in head * op.head_dim..(head + 1) * op.head_dim {
            let (mut row, x) = (state.row_mut(index), token[0][index]);
            row *= &decay;
            row.scaled_add(step * x, &b);
            y[index] = row.dot(&c) + f64::from(op.skip_of(head)) * x;
        }
    }
    y
}

/// One token's result, for either delta rule or a selective scan. `state` has a row for each value of the result.
///
/// # Panics
/// If `op` is any other op.
pub fn recurrent_step(op: &Op, state: &mut Array2<f64>, token: &[ArrayView1<f64>]) -> Array1<f64> {
    match op {
        Op::GatedDelta(op) => gated_delta_step(op, state, [0, 1, 2].map(|input| token[input].view())),
        Op::DeltaRule(op) => delta_rule_step(op, state, token),
        Op::SelectiveScan(op) => selective_scan_step(op, state, token),
        _ => panic!("the state of {} is no matrix", op.name()),
    }
}

/// What `step` gives at each of `positions`, from a state of this shape that starts as zeros.
///
/// `step` gets each position from 0 on, the state, and that token's row of each input.
pub fn recur(
    shape: (usize, usize),
    inputs: &[ArrayView2<f64>],
    positions: &[usize],
    mut step: impl FnMut(usize, &mut Array2<f64>, &[ArrayView1<f64>]) -> Array1<f64>,
) -> Array2<f64> {
    let mut state = Array2::zeros(shape);
    let mut y = Array2::zeros((positions.iter().max().map_or(0, |last| last + 1), shape.0));
    for (position, mut y) in y.outer_iter_mut().enumerate() {
        y.assign(&step(position, &mut state, &Vec::from_iter(inputs.iter().map(|x| x.row(position)))));
    }
    y.select(Axis(0), positions)
}
