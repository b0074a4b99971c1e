//! The selective scan's error scale, which takes one pass over the tokens.
//!
//! Errors that differ from token to token add up as variances, which decay with the state. But a slow decay also keeps
//! errors that all have one sign: a decay of 0.999 is 1 in bf16, and a small write leaves a large bf16 state as it was. A
//! bound on those would hide any fault, so they are measured, by running the scan as 16-bit engines do beside the exact one.

use layerdiff_core::{Precision, SelectiveScan, Unary};
use layerdiff_cpu::parallel;
use layerdiff_cpu::simd::{dot_wide, vectorised};
use ndarray::{Array2, ArrayViewMut2, Axis};

use crate::arrays::flat;
use crate::ops::shared::{E, Effort, Piece, held_in, loading_error, loading_variance, square, stored};
use crate::stats::Expectation;

/// The most positions that the chunked form takes at once.
const CHUNK: usize = 256;

/// The relative error of a time step whose `dt + dt_bias` is near the bias, on average over the heads.
pub(super) fn usual_step_error(op: &SelectiveScan, precision: Precision) -> f64 {
    let biases = op.dt_bias.iter().flat_map(|bias| bias.iter().map(|&bias| f64::from(bias)));
    let from_sums: f64 = biases.map(|bias| precision.half_ulp(bias) / bias.max(1.0)).sum();
    precision.unit_roundoff() + from_sums / op.heads as f64
}

pub(super) fn expect(op: &SelectiveScan, piece: &Piece, effort: Effort) -> Expectation {
    let mut value = Array2::zeros((piece.rows.len(), op.width()));
    let (mut variance, alignments) = (value.clone(), alignments(op, piece));
    let [values, variances] =
        [&mut value, &mut variance].map(|all| all.axis_chunks_iter_mut(Axis(1), op.head_dim));
    let slopes = parallel::map(values.zip(variances).enumerate(), |(head, (value, variance))| {
        let alignments = &alignments[head / (op.heads / op.groups)];
        vectorised(
            #[inline(always)]
            || Head::new(op, piece, head).run(alignments, value, variance),
        )
    });
    let weight: f64 = slopes.iter().map(|slopes| slopes.weight).sum();
    let slope = |source: usize| slopes.iter().map(|slopes| slopes.moved[source]).sum::<f64>().abs() / weight;
    // A slope is suspect past four times the bias, which is then twice what was measured.
    let measured = (0..3).map(slope).fold(0.0, f64::max) / 2.0;
    let u = piece.precision.unit_roundoff();
    Expectation {
        value: if effort == Effort::Plain { piece.replay() } else { value },
        variance,
        bias: measured + u / 4.0 + E * (8.0 + op.state as f64 / 8.0),
        shared: u + usual_step_error(op, piece.precision) / (op.heads as f64).sqrt(),
    }
}

/// For each group and row, how much larger the recent `(C · B)²` are than the squares of their terms, and at least 1.
///
/// A time step's error is common to all columns of the state, so it adds up where `C` and `B` point the same way.
fn alignments(op: &SelectiveScan, piece: &Piece) -> Vec<Vec<f64>> {
    const RECENT: usize = 32;
    let [b, c] = [2, 3].map(|input| piece.inputs[input].as_standard_layout());
    let (b2, c2) = (b.pow2(), c.pow2());
    let of_group = |group: usize| {
        let columns = group * op.state..(group + 1) * op.state;
        let of_row = |position: usize| {
            let product = |c: &[f64], b: &[f64]| dot_wide(&c[columns.clone()], &b[columns.clone()]);
            let (mut whole, mut by_term) = (0.0, 0.0);
            for earlier in (position + 1).saturating_sub(RECENT)..=position {
                whole += square(product(flat(c.row(position)), flat(b.row(earlier))));
                by_term += product(flat(c2.row(position)), flat(b2.row(earlier)));
            }
            (whole / by_term).max(1.0)
        };
        piece.rows.iter().map(|row| of_row(row.position)).collect()
    };
    parallel::map(0..op.groups, of_group)
}

/// The sums of a weighted fit, like the judge's own, of each one-sided error to the right results.
#[derive(Default)]
struct Slopes {
    moved: [f64; 3],
    weight: f64,
}

/// One head's time step at one token.
struct TimeStep {
    exact: f64,
    /// As an engine has it that rounds `dt + dt_bias` and the softplus.
    rounded: f64,
    /// The square of its error scale.
    variance: f64,
    /// The part of that scale which f32 arithmetic has.
    f32_error: f64,
}

/// What one token does to one column of a head's state.
struct Decays {
    exact: Vec<f64>,
    /// The decay of [`Head::cached`].
    cached: Vec<f64>,
    /// The decay of [`Head::narrow`].
    narrow: Vec<f32>,
    /// The relative error of the decay that every token may have alike.
    steady: Vec<f64>,
    /// The relative variance that the state gains as it decays.
    variance: Vec<f64>,
}

/// One head's state and its errors, each as `[head_dim, state]`.
struct Head<'a> {
    op: &'a SelectiveScan,
    piece: &'a Piece<'a>,
    head: usize,
    state: Vec<f64>,
    /// From errors that are independent between tokens.
    variance: Vec<f64>,
    /// What the state gains if every decay is too large by its steady error.
    drift: Vec<f64>,
    /// The state of an engine that rounds its time steps, and rounds its state between steps.
    cached: Vec<f64>,
    /// The state of an engine that rounds every product and sum, as mlx-lm's Mamba 1 does. It is empty in f32, and for a
    /// single rate, since the kernels for Mamba 2 all compute in f32.
    narrow: Vec<f32>,
}

impl<'a> Head<'a> {
    #[inline(always)]
    fn new(op: &'a SelectiveScan, piece: &'a Piece<'a>, head: usize) -> Self {
        let length = op.head_dim * op.state;
        let [state, variance, drift, cached] = [(); 4].map(|()| vec![0.0; length]);
        let is_narrow = piece.precision != Precision::F32 && op.rates(head).len() > 1;
        let narrow = vec![0.0; if is_narrow { length } else { 0 }];
        Self { op, piece, head, state, variance, drift, cached, narrow }
    }

    /// Takes in every token, and fills this head's columns of the piece's rows.
    #[inline(always)]
    fn run(
        mut self,
        alignments: &[f64],
        mut value: ArrayViewMut2<f64>,
        mut variance: ArrayViewMut2<f64>,
    ) -> Slopes {
        let Self { op, piece, head, .. } = self;
        let (precision, length, rates) = (piece.precision, op.state, op.rates(head));
        let u = precision.unit_roundoff();
        // The checkpoint stores a rate's logarithm. MLX rounds the rate too, and its product with the time step.
        let of_loading = |rate: f32| loading_error(held_in(piece), rate.abs().max(f32::MIN_POSITIVE).ln());
        let rate_errors =
            Vec::from_iter(rates.iter().map(|&rate| (3.0 * square(of_loading(rate)) + 2.0 * u * u).sqrt()));
        let [exact, cached, steady, of_decay, mut b, mut c, mut terms] = [(); 7].map(|()| vec![0.0; length]);
        let mut decays = Decays { exact, cached, steady, variance: of_decay, narrow: vec![0.0; length] };
        let (mut slopes, mut row, mut times) = (Slopes::default(), 0, vec![0.0]);
        let (skip, columns) = (op.skip_of(head), op.group_columns(head));

        for position in 0..piece.rows.last().map_or(0, |last| last.position + 1) {
            let (step, start) = (self.time_step(position), piece.history[position].step_start);
            times.push(times[position] + step.exact.abs());
            let chunk_time = times[position + 1] - times[start.max((position + 1).saturating_sub(CHUNK))];
            self.fill_decays(&mut decays, &step, &rate_errors, chunk_time, start == position);
            if start == position {
                self.cached.iter_mut().for_each(|kept| *kept = precision.round(*kept as f32).into());
            }
            for (column, (b, c)) in columns.clone().zip(b.iter_mut().zip(&mut c)) {
                (*b, *c) = (piece.inputs[2][[position, column]], piece.inputs[3][[position, column]]);
            }
            let is_judged = piece.rows[row].position == position;
            for index in 0..op.head_dim {
                let x = piece.inputs[0][[position, head * op.head_dim + index]];
                self.write(index, x, &b, &step, &decays);
                if !is_judged {
                    continue;
                }
                let (scan, noise, moved) = self.read(index, &c, alignments[row], &mut terms);
                let y = scan + f64::from(skip) * x;
                let of_skip = (square(u * f64::from(skip)) + loading_variance(piece, skip)) * x * x;
                let total =
                    noise + of_skip + square(loading_error(precision, skip) * x) + stored(precision, y);
                (value[[row, index]], variance[[row, index]]) = (y, total);
                slopes.weight += y * y / total;
                slopes.moved.iter_mut().zip(moved).for_each(|(sum, moved)| *sum += moved * y / total);
            }
            row += usize::from(is_judged);
        }
        slopes
    }

    #[inline(always)]
    fn time_step(&self, position: usize) -> TimeStep {
        let Self { op, piece, head, .. } = *self;
        let (precision, bias, dt) = (piece.precision, op.bias_of(head), piece.inputs[1][[position, head]]);
        let round = |x: f64| f64::from(precision.round(x as f32));
        let (biased, of_loading) = (dt + f64::from(bias), loading_error(held_in(piece), bias));
        let exact = op.time_step(head, dt);
        // Many kernels take log(1 + eˣ) as it is written, which has an absolute error.
        let (slope, of_log) = match op.softplus {
            true if exact != 0.0 => (Unary::Sigmoid.apply(biased), 2.0 * E),
            true => (0.0, 0.0),
            false => (1.0, 0.0),
        };
        let f32_error = of_log + E * (8.0 * exact.abs() + 2.0 * slope * biased.abs());
        let of_sum = if op.dt_bias.is_some() { square(precision.half_ulp(biased)) } else { 0.0 };
        let of_result = if exact == 0.0 { 0.0 } else { 2.0 * stored(precision, exact) };
        let variance = square(slope) * (of_sum + square(of_loading)) + of_result + square(f32_error);
        // The one-token kernels of transformers and mamba_ssm have no clamp.
        let unclamped = op.unclamped(round(biased + of_loading));
        let rounded = if piece.history[position].own_width == 1 { unclamped } else { op.clamped(unclamped) };
        TimeStep { exact, rounded: round(rounded), variance, f32_error }
    }

    /// `chunk_time` is the sum of the time steps of a chunk that ends with this token.
    #[inline(always)]
    fn fill_decays(
        &self,
        decays: &mut Decays,
        step: &TimeStep,
        rate_errors: &[f64],
        chunk_time: f64,
        is_first: bool,
    ) {
        let (precision, rates) = (self.piece.precision, self.op.rates(self.head));
        let u = precision.unit_roundoff();
        // A narrow state has its decay, their product and the sum rounded.
        let roundings = if self.narrow.is_empty() { f64::from(u8::from(is_first)) } else { 3.0 };
        for (column, (&rate, rate_error)) in rates.iter().zip(rate_errors).enumerate() {
            let (narrow_rate, rate) = (precision.round(rate), f64::from(rate));
            decays.exact[column] = (-rate * step.exact).exp();
            decays.cached[column] = (-rate * step.rounded).exp();
            if !self.narrow.is_empty() {
                decays.narrow[column] =
                    precision.round(precision.round(-narrow_rate * step.rounded as f32).exp());
            }
            // The chunked form takes each decay as the difference of two running sums.
            let of_f32 = E * 4.0 + rate.abs() * (E * (2.0 * step.exact.abs() + chunk_time) + step.f32_error);
            // A token that takes no time leaves the state, and so its errors, as they were.
            let share = if step.exact == 0.0 { 0.0 } else { 1.0 };
            decays.steady[column] = share * ((rate * step.exact).abs() * rate_error + of_f32);
            decays.variance[column] =
                square(decays.steady[column]) + square(rate) * step.variance + share * roundings * u * u;
        }
        if rates.len() == 1 {
            for all in [&mut decays.exact, &mut decays.cached, &mut decays.steady, &mut decays.variance] {
                let only = all[0];
                all.fill(only);
            }
        }
    }

    /// Updates the row `index` of each state.
    #[inline(always)]
    fn write(&mut self, index: usize, x: f64, b: &[f64], step: &TimeStep, decays: &Decays) {
        let (precision, length, relative) = (self.piece.precision, b.len(), self.relative());
        let row = index * length..(index + 1) * length;
        let (state, variance) = (&mut self.state[row.clone()], &mut self.variance[row.clone()]);
        let (drift, cached) = (&mut self.drift[row.clone()], &mut self.cached[row.clone()]);
        let (exact, of_cached) = (&decays.exact[..length], &decays.cached[..length]);
        let (steady, of_decay) = (&decays.steady[..length], &decays.variance[..length]);
        // Any of the products of Δ, x and B may be subnormal in f16, or flushed to zero in f32.
        let floor = square(precision.half_ulp(0.0).max(Precision::F32.tiny()));
        let of_write = (step.variance + relative * square(step.exact)) * x * x + floor;
        let (written, of_small) = (step.exact * x, floor * (2.0 + x * x));
        let rounded = (step.rounded + step.f32_error) * x;
        for column in 0..length {
            let (decay, b) = (exact[column], b[column]);
            let kept = decay * state[column];
            state[column] = kept + written * b;
            variance[column] = decay * decay * variance[column]
                + of_decay[column] * kept * kept
                + of_write * b * b
                + of_small;
            drift[column] = decay * drift[column] + steady[column] * kept;
            cached[column] = of_cached[column] * cached[column] + rounded * b;
        }
        if let Some(narrow) = self.narrow.get_mut(row) {
            let written = precision.round((step.rounded * x) as f32);
            for ((kept, decay), &b) in narrow.iter_mut().zip(&decays.narrow).zip(b) {
                *kept = precision.round(precision.round(*kept * decay) + precision.round(written * b as f32));
            }
        }
    }

    /// For the row `index`: `S C`, its variance, and how far each of the three one-sided errors moves it.
    #[inline(always)]
    fn read(&self, index: usize, c: &[f64], alignment: f64, terms: &mut [f64]) -> (f64, f64, [f64; 3]) {
        let row = index * c.len()..(index + 1) * c.len();
        let (state, variance) = (&self.state[row.clone()], &self.variance[row.clone()]);
        let (scan, relative) = (dot_wide(state, c), self.relative());
        for (((term, state), variance), c) in terms.iter_mut().zip(state).zip(variance).zip(c) {
            *term = (alignment * variance + relative * state * state) * c;
        }
        let independent = dot_wide(terms, c);
        let drift = error_of(&self.drift[row.clone()], None, c, terms);
        let cached = error_of(&self.cached[row.clone()], Some(state), c, terms);
        let narrow =
            self.narrow.get(row).map_or((0.0, 0.0), |narrow| error_of(narrow, Some(state), c, terms));
        // A measured error is one standard deviation, and holds the independent errors too.
        let noise = independent.max(3.0 * cached.1).max(3.0 * narrow.1) + drift.1 + relative * scan * scan;
        (scan, noise + square(self.piece.precision.half_ulp(0.0)), [drift.0, cached.0, narrow.0])
    }

    /// The relative variance of a product of rounded operands, in a sum over the state or over a chunk.
    #[inline(always)]
    fn relative(&self) -> f64 {
        2.0 * square(self.piece.precision.unit_roundoff()) + square(E) * (self.op.state + CHUNK) as f64 / 2.0
    }
}

/// `(other − exact) · C`, and its square, or the sum of its terms' squares if that is more. A state that has overflowed is
/// no healthy one, and gives zeros.
#[inline(always)]
fn error_of<T: Copy + Into<f64>>(
    other: &[T],
    exact: Option<&[f64]>,
    c: &[f64],
    terms: &mut [f64],
) -> (f64, f64) {
    terms.iter_mut().zip(other).for_each(|(term, &other)| *term = other.into());
    if let Some(exact) = exact {
        terms.iter_mut().zip(exact).for_each(|(term, exact)| *term -= exact);
    }
    let error = dot_wide(terms, c);
    terms.iter_mut().zip(c).for_each(|(term, c)| *term *= c);
    if error.is_finite() { (error, square(error).max(dot_wide(terms, terms))) } else { (0.0, 0.0) }
}
