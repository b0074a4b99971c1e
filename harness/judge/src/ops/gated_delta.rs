//! The gated delta rule, and the mistakes that it shares with the plain one.

use std::collections::VecDeque;

use layerdiff_core::{GatedDelta, Op, Precision};
use layerdiff_cpu::fast::delta_step;
use layerdiff_cpu::parallel;
use layerdiff_cpu::reference::DeltaHead;
use layerdiff_cpu::simd::{add_scaled, dot_wide, vectorised};
use ndarray::{Array1, Array2, Axis, s};

use crate::arrays::{flat, flat_mut};
use crate::ops::shared::{
    E, Effort, Mistake, MistakeKind, OpRules, OutputKind, Piece, Site, WEIGHT_CASTS, after_first_step,
    between_steps, constant_error, held_in, loading_error, square, stored, values,
};
use crate::stats::Expectation;

/// Positions that the chunked form of the delta rule takes at once.
pub(super) const CHUNK: usize = 64;

/// The latest writes that a screen takes one by one, so that its time is linear in the run's length.
const SCREENED_WRITES: usize = 8;

pub(super) fn rules(op: &GatedDelta) -> OpRules<'_> {
    let rules = OpRules::new(
        OutputKind::Mixed,
        WEIGHT_CASTS,
        |precision| constant_bias(op.key_dim, precision),
        |piece, effort| expect(op, piece, effort),
    );
    OpRules { has_screen: true, head_width: Some(op.value_dim), ..rules }
}

/// MLX makes unit vectors from an RMSNorm, times 1/key_dim for queries and its root for keys.
pub(super) fn constant_bias(key_dim: usize, precision: Precision) -> f64 {
    let length = key_dim as f64;
    constant_error(1.0 / length, precision) + constant_error(1.0 / length.sqrt(), precision)
}

/// The relative variance of a product with a query or a key.
///
/// A unit vector is rounded as a norm's result and again when it is scaled, and it meets a rounded operand.
pub(super) fn relative_variance(key_dim: usize, precision: Precision) -> f64 {
    let (u, bias) = (precision.unit_roundoff(), constant_bias(key_dim, precision));
    3.0 * square(u) + square(E) * (key_dim as f64 / 2.0 + CHUNK as f64) + 3.0 * square(bias)
}

/// The variance that `y = S q` has even if the state is exact.
pub(super) fn variance_of_result(y: &Array1<f64>, q: &Array1<f64>, precision: Precision) -> Array1<f64> {
    // GPUs flush, in f32, each element of the state and each of its products with the query.
    let flushed = Precision::F32.tiny() * q.fold(0.0, |sum, q| sum + 1.0 + q.abs());
    let relative = relative_variance(q.len(), precision);
    y.mapv(|y| stored(precision, y) + relative * y * y + square(flushed))
}

/// The state is a sum of past corrections, `S = Σ decay · correction · kᵀ`, so its errors are too.
fn expect(op: &GatedDelta, piece: &Piece, effort: Effort) -> Expectation {
    let (precision, positions) = (piece.precision, piece.positions());
    let (bias, relative) = (constant_bias(op.key_dim, precision), relative_variance(op.key_dim, precision));
    let mut value = Array2::zeros((positions.len(), op.value_width()));
    let mut variance = value.clone();
    let [values, variances] =
        [&mut value, &mut variance].map(|all| all.axis_chunks_iter_mut(Axis(1), op.value_dim));
    parallel::for_each(values.zip(variances).enumerate(), |(head, (mut value, mut variance))| {
        let mut state = vec![0.0; op.value_dim * op.key_dim];
        let most = if effort == Effort::Screen { SCREENED_WRITES } else { usize::MAX };
        let mut past =
            WriteHistory { writes: VecDeque::new(), most, older: Array1::zeros(op.value_dim), relative };
        // A checkpoint stores the rate's logarithm, so the error of rounding that is a relative one.
        let [rate_error, bias_error] = [op.rate[head].max(f32::MIN_POSITIVE).ln(), op.bias[head]]
            .map(|x| loading_error(held_in(piece), x).abs());
        for position in 0..positions.last().map_or(0, |last| last + 1) {
            let inputs = [0, 1, 2].map(|input| piece.inputs[input].row(position));
            let token = DeltaHead::new(op, head, inputs);
            let [correction, y] = delta_step(&token, &mut state);
            // MLX rounds a + bias, which moves the softplus by at most that share of itself.
            let argument = inputs[2][head] + f64::from(op.bias[head]);
            let from_argument = precision.half_ulp(argument) / argument.max(1.0);
            let from_loading = 3.0 * square(rate_error + bias_error / argument.max(1.0));
            let decay_error =
                token.log_decay.abs() * (relative + square(from_argument) + from_loading).sqrt() + 4.0 * E;
            // A token with both gates closed leaves the state, and so its errors, as they were.
            if position == 0 || token.beta > 0.0 || token.log_decay < 0.0 {
                past.push(&token, &correction, decay_error, precision.tiny());
            }
            if let Ok(row) = positions.binary_search(&position) {
                let own = variance_of_result(&y, &token.q, precision);
                variance.row_mut(row).assign(&(past.variance(&token.q, true) + own));
                value.row_mut(row).assign(&y);
            }
        }
    });
    let value = if effort == Effort::Plain { piece.replay() } else { value };
    Expectation { value, variance, bias: bias + E * op.key_dim as f64 / 8.0, shared: relative.sqrt() }
}

/// What one token wrote to one head's state.
struct StateWrite {
    k: Array1<f64>,
    squared_k: Array1<f64>,
    log_decay: f64,
    /// How far `log_decay` may be off. Repeated tokens round alike, so these add up in full.
    decay_error: f64,
    squared_correction: Array1<f64>,
    correction_variance: Array1<f64>,
}

/// The writes to one head's state so far, from which the error of reading it follows.
struct WriteHistory {
    writes: VecDeque<StateWrite>,
    /// How many are kept.
    most: usize,
    /// The variance of the corrections before them, as it had decayed when the first of them came.
    older: Array1<f64>,
    /// The relative variance of a product of rounded operands.
    relative: f64,
}

impl WriteHistory {
    fn push(&mut self, token: &DeltaHead, correction: &Array1<f64>, decay_error: f64, tiny: f64) {
        let nothing = Array1::zeros(correction.len());
        if self.writes.len() == self.most
            && let Some(oldest) = self.writes.pop_front()
        {
            self.older *= (2.0 * oldest.log_decay).exp();
            self.older += &oldest.correction_variance;
        }
        self.writes.push_back(StateWrite {
            k: token.k.clone(),
            squared_k: token.k.pow2(),
            log_decay: token.log_decay,
            decay_error,
            squared_correction: nothing.clone(),
            correction_variance: nothing,
        });
        // The correction is β·v − β·S k, whose terms may cancel.
        let written = &token.v * token.beta;
        let terms = written.pow2() + (&written - correction).pow2();
        // The rule corrects errors of earlier corrections as it does any other, so they do not feed back.
        let recalled = self.variance(&token.k, false) * square(token.beta);
        let variance = terms * self.relative + recalled + (token.v.pow2() + 1.0) * square(tiny / 4.0);
        let last = self.writes.len() - 1;
        (self.writes[last].squared_correction, self.writes[last].correction_variance) =
            (correction.pow2(), variance);
    }

    /// The variance of `S x`, with or without the errors of the corrections themselves.
    fn variance(&self, x: &Array1<f64>, with_corrections: bool) -> Array1<f64> {
        /// Past this logarithm of the decay, nothing of a write is left in f32.
        const FORGOTTEN: f64 = -104.0;
        let mut variance = Array1::zeros(self.writes[0].squared_correction.len());
        // The chunked form takes each decay as the difference of two running sums.
        let running_sum: f64 = self.writes.iter().rev().take(CHUNK).map(|write| write.log_decay).sum();
        let (mut log_decay, mut decay_error) = (0.0_f64, 0.0);
        let x2 = x.pow2();
        let (spread, sums) = (x2.sum() / x.len() as f64, flat_mut(variance.view_mut()));
        for (age, write) in self.writes.iter().rev().enumerate() {
            let (product, squares) = vectorised(
                #[inline(always)]
                || {
                    (
                        dot_wide(flat(x.view()), flat(write.k.view())),
                        dot_wide(flat(x2.view()), flat(write.squared_k.view())),
                    )
                },
            );
            // Later writes turn an error away from its own key, so any direction may meet a share of it.
            let reach = square(product) + if age > 0 { spread } else { 0.0 };
            let of_decay = square(decay_error) + square(E * running_sum) * age.min(CHUNK) as f64;
            let of_sum = squares * (self.relative + square(E) * age as f64);
            let kept = (2.0 * log_decay).exp();
            add_scaled(
                sums,
                kept * (of_sum + reach * of_decay),
                [flat(write.squared_correction.view())],
                |[x]| x,
            );
            if with_corrections {
                add_scaled(sums, kept * reach, [flat(write.correction_variance.view())], |[x]| x);
            }
            (log_decay, decay_error) = (log_decay + write.log_decay, decay_error + write.decay_error);
            if log_decay < FORGOTTEN {
                return variance;
            }
        }
        if with_corrections {
            variance.scaled_add((2.0 * log_decay).exp() * spread, &self.older);
        }
        variance
    }
}

pub(crate) static MISTAKES: &[Mistake] = &[
    Mistake::new("delta-state-lost", "the recurrent state is not carried from step to step")
        .gives(|site, _| is_delta_rule(site).then(|| between_steps(site, |_| 0.0))),
    Mistake::new(
        "delta-state-not-reset",
        "the recurrent state is not cleared at position 0, and holds what an earlier run of this prompt left",
    )
    .gives(|site, _| is_delta_rule(site).then(|| after_first_step(site))),
    Mistake::new("delta-state-bf16", "the recurrent state is kept in bf16 between steps; keep it in f32")
        .of_kind(MistakeKind::Rounding)
        .gives(|site, _| {
            is_delta_rule(site).then(|| between_steps(site, |x| Precision::Bf16.round(x as f32).into()))
        }),
    Mistake::new("delta-no-decay", "the recurrent state does not decay").gives(|site, _| {
        if let Op::DeltaRule(_) = site.piece.op {
            return Some(site.with_inputs(|inputs| inputs[3].fill(0.0)));
        }
        let op = op(site)?;
        site.as_op(Op::GatedDelta(GatedDelta { rate: vec![0.0; op.heads()].into(), ..op.clone() }))
    }),
    Mistake::new("delta-no-bias", "dt_bias is left out of the decay").gives(|site, _| {
        let op = op(site)?;
        site.as_op(Op::GatedDelta(GatedDelta { bias: vec![0.0; op.heads()].into(), ..op.clone() }))
    }),
    Mistake::new(
        "delta-no-eps",
        "q and k are divided by their lengths with no 1e-6 under the root, as ggml_l2_norm does it",
    )
    .gives(|site, _| {
        let (key_dim, places) = unit_vectors(site)?;
        // It shows only in short vectors, and the same vectors made long have no use for the eps.
        let is_short = places.into_iter().any(|(input, columns)| {
            let squares = site.piece.inputs[input].slice(s![.., ..columns]).pow2();
            squares.exact_chunks((1, key_dim)).into_iter().any(|head| head.sum() < 0.1)
        });
        is_short.then(|| with_lengths(site, 1e9))?
    }),
    Mistake::new(
        "delta-eps",
        "q and k are divided by their lengths with an eps of {} under the root, not 1e-6; mlx-lm up to 0.31 \
               adds it to their mean square, which makes it head_dim times too large",
    )
    .fitted_from(|site| {
        unit_vectors(site)
            .map_or_else(Vec::new, |(key_dim, _)| values([1e-2, key_dim as f64 * GatedDelta::EPS, 1e-5]))
    })
    .gives(|site, eps| {
        // Next to no eps has its own name.
        (eps.value > GatedDelta::EPS / 10.0)
            .then(|| with_lengths(site, (GatedDelta::EPS / eps.value).sqrt()))?
    }),
    Mistake::new("delta-gates-swapped", "the gates a and b are swapped")
        .gives(|site, _| op(site).map(|_| site.with_inputs(|inputs| inputs.swap(1, 2)))),
    Mistake::new(
        "delta-heads-modulo",
        "value head h reads key head h % key_heads, not h / (value_heads / key_heads)",
    )
    .gives(|site, _| {
        let op = op(site)?;
        let (keys, ungrouped) = (op.key_heads * op.key_dim, op.heads() * op.key_dim);
        let tiled = |first: usize| (0..ungrouped).map(move |column| first + column % keys);
        let columns: Vec<usize> = tiled(0).chain(tiled(keys)).chain(2 * keys..site.x().ncols()).collect();
        let mut piece = site.piece.clone();
        piece.inputs[0] = site.x().select(Axis(1), &columns);
        Some(piece.replay_as(&Op::GatedDelta(GatedDelta { key_heads: op.heads(), ..op.clone() })))
    }),
];

fn op<'a>(site: &Site<'a>) -> Option<&'a GatedDelta> {
    if let Op::GatedDelta(op) = site.piece.op { Some(op) } else { None }
}

fn is_delta_rule(site: &Site) -> bool {
    matches!(site.piece.op, Op::GatedDelta(_) | Op::DeltaRule(_))
}

/// The length of the heads that the op makes unit vectors of, and the inputs that start with so many columns of them.
fn unit_vectors(site: &Site) -> Option<(usize, Vec<(usize, usize)>)> {
    match site.piece.op {
        Op::GatedDelta(op) => Some((op.key_dim, vec![(0, 2 * op.key_heads * op.key_dim)])),
        Op::DeltaRule(op) if op.normalise => {
            Some((op.key_dim, vec![(0, op.key_width()), (1, op.key_width())]))
        }
        _ => None,
    }
}

/// The result if q and k are `factor` times as long, which is the same as dividing eps by its square.
fn with_lengths(site: &Site, factor: f64) -> Option<Array2<f64>> {
    let ((_, places), mut piece) = (unit_vectors(site)?, site.piece.clone());
    for (input, columns) in places {
        piece.inputs[input].slice_mut(s![.., ..columns]).mapv_inplace(|x| x * factor);
    }
    Some(piece.replay())
}
