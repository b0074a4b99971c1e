//! The delta rule with given gates, whose decay may differ by column.
//!
//! Its scale has the terms of the gated delta rule's. Only the latest writes are taken one by one, so that it takes one pass
//! over the tokens. The mistakes that both rules can make are with the gated one.

use std::collections::VecDeque;

use layerdiff_core::{DeltaRule, Op};
use layerdiff_cpu::fast::delta_rule_step;
use layerdiff_cpu::parallel;
use layerdiff_cpu::reference::{DeltaHead, recurrent_step};
use layerdiff_cpu::simd::{add_scaled, dot_wide, update, vectorised};
use ndarray::{Array1, Array2, ArrayView1, Axis};

use crate::arrays::{flat, flat_mut};
use crate::ops::gated_delta::{CHUNK, constant_bias, relative_variance, variance_of_result};
use crate::ops::shared::{
    E, Effort, Mistake, OpRules, OutputKind, Piece, Site, constant_error, forms, square, with_step,
};
use crate::stats::Expectation;

pub(super) fn rules(op: &DeltaRule) -> OpRules<'_> {
    let rules = OpRules::new(
        OutputKind::Mixed,
        &[],
        |precision| constant_bias(op.key_dim, precision),
        |piece, effort| expect(op, piece, effort),
    );
    OpRules { head_width: Some(op.value_dim), ..rules }
}

fn expect(op: &DeltaRule, piece: &Piece, effort: Effort) -> Expectation {
    let (precision, positions) = (piece.precision, piece.positions());
    let relative = relative_variance(op.key_dim, precision);
    let mut value = Array2::zeros((positions.len(), op.value_width()));
    let mut variance = value.clone();
    let [values, variances] =
        [&mut value, &mut variance].map(|all| all.axis_chunks_iter_mut(Axis(1), op.value_dim));
    let growths = parallel::map(values.zip(variances).enumerate(), |(head, (mut value, mut variance))| {
        let mut state = vec![0.0; op.value_dim * op.key_dim];
        let (mut errors, no_errors) = (StateErrors::new(op, relative), Array1::zeros(op.key_dim));
        let (end, mut growth) = (positions.last().map_or(0, |last| last + 1), 0.0);
        for position in 0..end {
            let inputs = Vec::from_iter(piece.inputs.iter().map(|x| x.row(position)));
            let (token, log_decays) = DeltaHead::of_rule(op, head, &inputs);
            let (decays, decay_errors) = (log_decays.exp(), errors.of_decays(&log_decays));
            let recalled = errors.of_reading(&state, &(&token.k * &decays), &decay_errors);
            let [correction, y] = delta_rule_step(&token, &decays, &mut state);
            growth += errors.growth(&token) / end as f64;
            // A token with both gates closed leaves the state, and so its errors, as they were.
            if token.beta != 0.0 || log_decays.iter().any(|&log_decay| log_decay != 0.0) {
                // The correction is β·v − β·S k, whose terms may cancel.
                let written = &token.v * token.beta;
                let terms = (written.pow2() + (&written - &correction).pow2()) * relative;
                let floor = (token.v.pow2() + 1.0) * square(precision.tiny() / 4.0);
                let variance = terms + recalled * square(token.beta) + floor;
                let write = Write { k: token.k, log_decays, decays, variance };
                errors.push(write, &decay_errors, &correction, &state);
            }
            if let Ok(row) = positions.binary_search(&position) {
                let own = variance_of_result(&y, &token.q, precision);
                let inherited =
                    errors.of_reading(&state, &token.q, &no_errors) + errors.of_corrections(&token.q);
                variance.row_mut(row).assign(&(own + inherited));
                value.row_mut(row).assign(&y);
            }
        }
        growth
    });
    let value = if effort == Effort::Plain { piece.replay() } else { value };
    let of_length = constant_error((op.key_dim as f64).sqrt().recip(), precision);
    let growth = growths.iter().sum::<f64>() / op.heads as f64;
    let of_constants = constant_bias(op.key_dim, precision) + of_length * growth / 2.0;
    let bias = of_constants + precision.unit_roundoff() / 4.0 + E * op.key_dim as f64 / 8.0;
    Expectation { value, variance, bias, shared: relative.sqrt() }
}

/// What one token did to one head's state.
struct Write {
    k: Array1<f64>,
    log_decays: Array1<f64>,
    decays: Array1<f64>,
    /// The variance of its correction.
    variance: Array1<f64>,
}

/// What is known of the errors of one head's state.
struct StateErrors {
    /// The writes of the latest chunk.
    recent: VecDeque<Write>,
    /// The variance of each element of the state, from all writes.
    variance: Vec<f64>,
    /// What each element gains if every decay errs in the same direction.
    drift: Vec<f64>,
    /// The relative variance of a product of rounded operands.
    relative: f64,
}

impl StateErrors {
    fn new(op: &DeltaRule, relative: f64) -> Self {
        let [variance, drift] = [(); 2].map(|()| vec![0.0; op.value_dim * op.key_dim]);
        Self { recent: VecDeque::new(), variance, drift, relative }
    }

    /// About how many times an error in the length of every key shows in the next token's result.
    ///
    /// Where keys repeat and beta nears 2, the rule overshoots by as much as it corrects, so that such an error stays.
    fn growth(&self, token: &DeltaHead) -> f64 {
        const MAX_GROWTH: f64 = 20.0;
        let overlap = self.recent.front().map_or(0.0, |last| square(last.k.dot(&token.k)));
        (token.beta / (2.0 - token.beta * overlap)).abs().min(MAX_GROWTH)
    }

    /// The relative error of the next token's decays. The chunked form takes each as the difference of two running sums.
    fn of_decays(&self, log_decays: &Array1<f64>) -> Array1<f64> {
        let running = self.recent.iter().fold(log_decays.clone(), |sum, write| sum + &write.log_decays);
        (running.abs() + 4.0) * E
    }

    /// Takes in a write, which has left `state`.
    fn push(&mut self, write: Write, decay_errors: &Array1<f64>, correction: &Array1<f64>, state: &[f64]) {
        let (length, relative) = (write.k.len(), self.relative);
        let [k, decays, decay_errors] = [&write.k, &write.decays, decay_errors].map(|x| flat(x.view()));
        // Later writes turn an error away from its own key, so any direction may meet a share of it.
        let spread = dot_wide(k, k) / length as f64;
        let rows =
            self.variance.chunks_mut(length).zip(self.drift.chunks_mut(length)).zip(state.chunks(length));
        for (index, ((variance, drift), state)) in rows.enumerate() {
            let (correction, anywhere) = (correction[index], write.variance[index] * spread);
            update(variance, [k, decays, decay_errors, state], move |variance, [k, decay, error, state]| {
                let (written, kept) = (correction * k, state - correction * k);
                let rounded = relative * written * written + square(error * kept) + square(E * state);
                *variance = *variance * decay * decay + anywhere + rounded;
            });
            update(drift, [k, decays, decay_errors, state], move |drift, [k, decay, error, state]| {
                *drift = *drift * decay + error * (state - correction * k);
            });
        }
        self.recent.truncate(CHUNK - 1);
        self.recent.push_front(write);
    }

    /// The variance of `S x` without the errors of the writes, if `x` has these relative errors besides its rounding.
    ///
    /// The rule corrects the errors of earlier writes as it does any other, so they do not feed back.
    fn of_reading(&self, state: &[f64], x: &Array1<f64>, errors: &Array1<f64>) -> Array1<f64> {
        let (by_column, moved) = (x.pow2() * (errors.pow2() + self.relative), x * errors);
        let [x, by_column, moved] = [x, &by_column, &moved].map(|x| flat(x.view()));
        let (mut squares, mut variance) = (vec![0.0; x.len()], Array1::zeros(state.len() / x.len()));
        vectorised(
            #[inline(always)]
            || {
                let rows = state.chunks(x.len()).zip(self.drift.chunks(x.len()));
                for (variance, (row, drift)) in variance.iter_mut().zip(rows) {
                    squares.iter_mut().zip(row).for_each(|(square, state)| *square = state * state);
                    *variance =
                        dot_wide(&squares, by_column) + square(dot_wide(drift, x) + dot_wide(row, moved));
                }
            },
        );
        variance
    }

    /// The variance of `S q` that comes from the errors of the writes.
    fn of_corrections(&self, q: &Array1<f64>) -> Array1<f64> {
        let (squared_q, mut decayed) = (q.pow2(), q.clone());
        let mut variance = Array1::zeros(self.variance.len() / q.len());
        vectorised(
            #[inline(always)]
            || {
                for (variance, row) in variance.iter_mut().zip(self.variance.chunks(q.len())) {
                    *variance = dot_wide(row, flat(squared_q.view()));
                }
                for write in &self.recent {
                    let reach = square(dot_wide(flat(decayed.view()), flat(write.k.view())));
                    add_scaled(flat_mut(variance.view_mut()), reach, [flat(write.variance.view())], |[x]| x);
                    decayed *= &write.decays;
                }
            },
        );
        variance
    }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("delta-not-normalised", "q and k do not get unit length").gives(|site, _| {
        let op = op(site).filter(|op| op.normalise)?;
        site.as_op(Op::DeltaRule(DeltaRule { normalise: false, ..*op }))
    }),
    Mistake::new("delta-beta-halved", "beta is not doubled, as allow_neg_eigval asks").gives(|site, _| {
        let reaches_past_1 = op(site).is_some() && site.piece.inputs[4].iter().any(|&beta| beta > 1.0);
        reaches_past_1.then(|| site.with_inputs(|inputs| inputs[4] /= 2.0))
    }),
    Mistake::new(
        "delta-decay-per-head",
        "a head has one decay, where this model has one for each key column",
    )
    .with_forms(|_| forms(2))
    .gives(|site, guess| {
        let op = decays_by_column(site)?;
        Some(site.with_inputs(|inputs| {
            for mut head in inputs[3].exact_chunks_mut((1, op.key_dim)) {
                let single = if guess.form == 0 { head[[0, 0]] } else { head.sum() / op.key_dim as f64 };
                head.fill(single);
            }
        }))
    }),
    Mistake::new("delta-decay-by-value", "the decays run along the state's value axis, not its key axis")
        .gives(|site, _| {
            let op = decays_by_column(site).filter(|op| op.key_dim == op.value_dim)?;
            let none = Array1::zeros(op.heads);
            Some(with_step(site, |_, state, token| {
                *state *= &token[3].exp().insert_axis(Axis(1));
                recurrent_step(site.piece.op, state, &replaced(token, 3, &none))
            }))
        }),
    Mistake::new("delta-decay-after-write", "the state decays after the token is written to it, not before")
        .gives(|site, _| {
            let none = Array1::zeros(op(site)?.heads);
            Some(with_step(site, |_, state, token| {
                recurrent_step(site.piece.op, state, &replaced(token, 3, &none));
                recurrent_step(site.piece.op, state, &replaced(token, 4, &none))
            }))
        }),
];

fn op<'a>(site: &Site<'a>) -> Option<&'a DeltaRule> {
    if let Op::DeltaRule(op) = site.piece.op { Some(op) } else { None }
}

/// The op, if its decay differs within a head.
fn decays_by_column<'a>(site: &Site<'a>) -> Option<&'a DeltaRule> {
    op(site).filter(|op| site.piece.inputs[3].ncols() > op.heads)
}

/// A token's inputs, with `values` for one of them.
fn replaced<'a>(
    token: &'a [ArrayView1<f64>],
    input: usize,
    values: &'a Array1<f64>,
) -> Vec<ArrayView1<'a, f64>> {
    token
        .iter()
        .enumerate()
        .map(|(index, own)| if index == input { values.view() } else { own.view() })
        .collect()
}
