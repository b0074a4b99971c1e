//! The scale of attention. The result falls out of the same matrix products.

use layerdiff_core::{GeneralAttention, Precision, Rounding};
use layerdiff_cpu::parallel;
use layerdiff_cpu::reference::{chosen_among, soft_cap};
use ndarray::{Array2, ArrayView1, ArrayView2, ArrayViewMut2, Axis, Zip, s};

use crate::arrays::flat_mut;
use crate::ops::scaling::soft_cap_variance;
use crate::ops::shared::{
    E, Piece, accumulator, constant_error, held_in, intermediate, loading_error, square, stored,
    with_running_sums,
};
use crate::stats::Expectation;

/// Queries that share a pass over the keys.
const BLOCK: usize = 48;

pub(super) fn expect(op: &GeneralAttention, piece: &Piece) -> Expectation {
    let [q, k, v] = [0, 1, 2].map(|input| &piece.inputs[input]);
    // The variance of a score from rounding its products: Σ (q² · key_terms + query noise · k²).
    let key_terms = piece.noise[1].iter().fold(k.pow2() * per_product(op, piece), |sum, noise| sum + noise);
    let inner = inner_type(piece);
    let prepared = PreparedAttention { op, piece, inner, key_terms, squared_values: v.pow2() };

    let [mut value, mut variance] = [(); 2].map(|()| Array2::zeros((q.nrows(), op.width())));
    let [values, variances] = [&mut value, &mut variance].map(|all| {
        let heads = all.axis_chunks_iter_mut(Axis(1), op.value_dim);
        heads.flat_map(|head| head.into_axis_chunks_iter_mut(Axis(0), BLOCK))
    });
    let places = (0..op.heads).flat_map(|head| (0..q.nrows()).step_by(BLOCK).map(move |first| (head, first)));
    let tasks = Vec::from_iter(places.zip(values.zip(variances)));
    let sums = parallel::map(tasks, |((head, first), outputs)| prepared.block(head, first, outputs.into()));
    let mean = |part: fn(&Softmax) -> f64| {
        sums.iter().flatten().map(|(sum, _)| part(sum)).sum::<f64>() / (q.nrows() * op.heads) as f64
    };
    let slopes = Vec::from_iter(sums.iter().flatten().map(|(_, slope)| *slope));
    let (from_scores, shared_by_row) = Slope::pooled(&slopes, q.nrows());
    let bias = mean(|sum| sum.after).abs() + mean(|sum| sum.before).abs() + bias_of_sum(piece) + from_scores;
    let expectation = Expectation::unbiased(value, variance, inner);
    Expectation { bias, shared: expectation.shared.hypot(shared_by_row), ..expectation }
}

/// The type that the engine may round scores and probabilities to.
pub(super) fn inner_type(piece: &Piece) -> Precision {
    let declared = if piece.allow.has(Rounding::F16Attention) { Precision::F16 } else { Precision::F32 };
    intermediate(piece).max(declared)
}

/// The variance of a score for each squared product in it.
pub(super) fn per_product(op: &GeneralAttention, piece: &Piece) -> f64 {
    square(inner_type(piece).unit_roundoff()) + square(accumulator(piece)) * op.head_dim as f64 / 2.0
}

/// The variance of a score for its own square.
pub(super) fn per_score(op: &GeneralAttention, piece: &Piece) -> f64 {
    square(inner_type(piece).unit_roundoff()) + per_product(op, piece)
}

/// The unit roundoff of the sum over keys, which may be coarser than that of a score's sum.
fn value_accumulator(piece: &Piece) -> f64 {
    let is_narrow = piece.allow.has(Rounding::F16AttentionSums);
    accumulator(piece).max(if is_narrow { Precision::F16.unit_roundoff() } else { E })
}

/// The relative variance that summing over this many `keys` gives a result.
pub(super) fn variance_of_sum(piece: &Piece, keys: usize) -> f64 {
    let (n, e) = (keys as f64, value_accumulator(piece));
    square(e) * n / 2.0 + square(e * n / 4.0)
}

/// The share by which that sum may be off on the whole.
pub(super) fn bias_of_sum(piece: &Piece) -> f64 {
    value_accumulator(piece) * piece.inputs[1].nrows() as f64 / 8.0
}

/// What all heads and blocks of queries have in common.
struct PreparedAttention<'a> {
    op: &'a GeneralAttention,
    piece: &'a Piece<'a>,
    inner: Precision,
    key_terms: Array2<f64>,
    squared_values: Array2<f64>,
}

/// What one query's softmax gives besides the probabilities of its keys.
#[derive(Clone, Copy, Default)]
struct Softmax {
    /// How many keys it sees.
    keys: usize,
    /// How far the sum of the probabilities is off, if they are rounded `after` or `before` the division.
    after: f64,
    before: f64,
    sink: Sink,
}

/// A sink is a key whose value is zero. All of this is zero for an op that has none.
#[derive(Clone, Copy, Default)]
struct Sink {
    p: f64,
    /// The squared scale of `p`.
    moved: f64,
    /// What rounding the sink on loading adds to `p`, in every query alike.
    bias: f64,
}

/// How far the errors of one query's scores can make its result too large or too small on the whole.
///
/// Weight that moves from key to key changes all columns at once, partly along the result. Nor do such moves
/// average out, since the softmax is not linear: noisy scores pull the result towards the mean of the values.
#[derive(Clone, Copy, Default)]
struct Slope {
    /// The query's share in the slope of the whole op, which is its `Σ(y / s)²`.
    weight: f64,
    variance: f64,
    bias: f64,
}

/// Whether an exponential in f32 may give 0 for this probability.
fn is_flushed(p: f64) -> bool {
    p < 2.0 * Precision::F32.tiny()
}

impl Slope {
    /// From each key's probability `p`, the squared scale by which that has `moved`, and its value's product with `y`.
    /// `scale_error` is the relative error of the scores' factor in the engine's type, which MLX rounds it to.
    fn of(
        [p, moved, products]: [ArrayView1<f64>; 3],
        sink: Sink,
        scale_error: f64,
        y: ArrayView1<f64>,
        variance: ArrayView1<f64>,
    ) -> Self {
        let (weight, y2) = ((&y * &y / variance).sum(), y.dot(&y));
        let (mut variance, mut bias) = (0.0, sink.bias);
        // How much the result grows with a factor on all scores. Up to a constant, a score is `ln p`.
        let mut response = 0.0;
        let mut add = |p: f64, moved: f64, product: f64| {
            // A weight that f32 flushes takes its whole share of the result with it.
            bias += if p > 0.0 && is_flushed(p) { p * product.abs() / y2 } else { 0.0 };
            if moved > 0.0 {
                // A scale is √3 standard deviations. To second order, a probability is off by its variance over itself.
                let along_result = product / y2 - 1.0;
                variance += moved / 3.0 * square(along_result);
                bias += moved / 3.0 / p.max(moved.sqrt()) * along_result.abs();
                response += if scale_error > E && p > 0.0 { p * p.ln() * along_result } else { 0.0 };
            }
        };
        Zip::from(p).and(moved).and(products).for_each(|&p, &moved, &product| add(p, moved, product));
        add(sink.p, sink.moved, 0.0);
        let bias = bias + scale_error * response.abs();
        let is_defined = (weight * (variance + bias)).is_finite();
        if is_defined { Self { weight, variance, bias } } else { Self::default() }
    }

    /// The bias of all `slopes` together, and the error that the elements of a row share. Each head has `rows` of them.
    fn pooled(slopes: &[Self], rows: usize) -> (f64, f64) {
        let sum = |term: fn(&Self) -> f64| slopes.iter().map(term).sum::<f64>();
        let of_row = |row: usize| slopes[row..].iter().step_by(rows).map(|slope| slope.weight).sum::<f64>();
        let bias = sum(|slope| slope.weight * slope.bias) / sum(|slope| slope.weight);
        let variance = sum(|slope| square(slope.weight) * slope.variance)
            / (0..rows).map(|row| square(of_row(row))).sum::<f64>();
        // Results that are all zero give NaN, which `max` drops.
        (bias.max(0.0), variance.max(0.0).sqrt())
    }
}

impl PreparedAttention<'_> {
    /// Fills in the results and the variances of one head, for the queries from `first` on.
    fn block(&self, head: usize, first: usize, outputs: [ArrayViewMut2<f64>; 2]) -> Vec<(Softmax, Slope)> {
        let [mut value, mut variance] = outputs;
        let rows = first..first + value.nrows();
        let (op, piece, queries) = (self.op, self.piece, &self.piece.rows[rows.clone()]);
        let keys = queries
            .iter()
            .map(|row| op.visible_to(row))
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let keys = keys.expect("a block has queries");
        let columns = |head: usize, dim: usize| head * dim..(head + 1) * dim;
        let own = s![rows, columns(head, op.head_dim)];
        let [in_keys, in_values] =
            [op.head_dim, op.value_dim].map(|dim| s![keys.clone(), columns(head / op.group(), dim)]);
        let [q, k, v]: [ArrayView2<f64>; 3] =
            [piece.inputs[0].slice(own), piece.inputs[1].slice(in_keys), piece.inputs[2].slice(in_values)];

        // These two start as scores and their variances, and end as probabilities and theirs.
        let mut p = (&q * op.scale).dot(&k.t());
        let mut moved = (&q * op.scale).pow2().dot(&self.key_terms.slice(in_keys).t());
        if let Some(noise) = &piece.noise[0] {
            moved += &(&noise.slice(own) * square(op.scale)).dot(&k.pow2().t());
        }
        // The variance that each key adds in proportion to its value's square.
        let mut own_value = Array2::zeros(p.dim());
        let mut sums = Vec::new();
        for index in 0..queries.len() {
            let rows = [&mut p, &mut moved, &mut own_value].map(|x| flat_mut(x.row_mut(index)));
            sums.push(self.softmax(first + index, head, keys.start, rows));
        }

        let visible = |row: usize| op.visible_to(&queries[row]);
        let [mixed, running] = with_running_sums(p.view(), v, |row| {
            visible(row).start - keys.start..visible(row).end - keys.start
        });
        value.assign(&mixed);
        // Σ moved·(v − o)², expanded so that it takes matrix products.
        let (moved_total, moved_values) = (moved.sum_axis(Axis(1)), moved.dot(&v));
        variance.assign(&(own_value + &moved).dot(&self.squared_values.slice(in_values)));
        if let Some(noise) = &piece.noise[2] {
            // Equal values round alike, so their errors add up instead of averaging out.
            variance += &p.dot(&noise.slice(in_values).sqrt()).pow2();
        }
        for (index, sum) in sums.iter().enumerate() {
            let e = value_accumulator(piece);
            let relative = variance_of_sum(piece, sum.keys) + square(sum.after) + square(sum.before);
            // Some engines round the result without the sink, and then multiply it by a rounded factor.
            let by_factor = if op.sinks.is_some() { 2.0 * square(self.inner.unit_roundoff()) } else { 0.0 };
            let relative = relative + sum.sink.moved + by_factor;
            Zip::from(variance.row_mut(index))
                .and(value.row(index))
                .and(moved_values.row(index))
                .and(running.row(index))
                .for_each(|variance, &o, &moved_value, &running| {
                    let spread = *variance - 2.0 * o * moved_value + o * o * moved_total[index];
                    *variance =
                        (spread.max(0.0) + relative * o * o).max(square(e) * running) + stored(self.inner, o);
                });
        }
        let products = value.dot(&v.t());
        let slope = |row: usize| {
            Slope::of(
                [&p, &moved, &products].map(|x| x.row(row)),
                sums[row].sink,
                constant_error(op.scale, self.inner),
                value.row(row),
                variance.row(row),
            )
        };
        sums.iter().enumerate().map(|(row, &sum)| (sum, slope(row))).collect()
    }

    /// Turns the scores of one `head` in one `row` of the piece into probabilities, and the scores' variances into theirs.
    fn softmax(&self, row: usize, head: usize, first_key: usize, rows: [&mut [f64]; 3]) -> Softmax {
        let visible = self.op.visible_to(&self.piece.rows[row]);
        let [scores, moved, own_value] = rows.map(|row| {
            let (before, rest) = row.split_at_mut(visible.start - first_key);
            let (seen, after) = rest.split_at_mut(visible.len());
            before.fill(0.0);
            after.fill(0.0);
            seen
        });
        let (u, tiny, per_score) =
            (self.inner.unit_roundoff(), self.inner.tiny(), per_score(self.op, self.piece));
        for (moved, score) in moved.iter_mut().zip(&mut *scores) {
            *moved += per_score * square(*score) + 4.0 * square(E);
            if let Some(cap) = self.op.soft_cap {
                let capped = soft_cap(cap, *score);
                (*moved, *score) = (soft_cap_variance(cap, [*score, capped], *moved, self.inner), capped);
                *moved += square(u * *score);
            }
        }
        self.add_position_biases(row, head, scores, moved);
        let mut keys = visible.len();
        if let Some(input) = self.op.keys_input() {
            let chosen = chosen_among(visible.clone(), self.piece.inputs[input].row(row).iter().copied());
            let unseen = if chosen.is_empty() { 0.0 } else { f64::NEG_INFINITY };
            for key in (0..keys).filter(|key| chosen.binary_search(&(visible.start + key)).is_err()) {
                (scores[key], moved[key]) = (unseen, 0.0);
            }
            keys = chosen.len();
            if keys == 0 {
                return Softmax::default();
            }
        }
        let largest = scores.iter().fold(f64::NEG_INFINITY, |largest, &score| largest.max(score));
        let sink = self.op.sinks.as_ref().map(|sinks| sinks[head]).filter(|&sink| sink != f32::NEG_INFINITY);
        let loaded = sink.map_or(0.0, |sink| loading_error(held_in(self.piece), sink));
        // The sink and its variance. Some engines round the logarithm of the keys' total, and its distance from the sink.
        let sink = sink.map(f64::from).map(|sink| {
            let of_keys = log_total(scores.iter().copied());
            let rounded = square(sink) + square(of_keys) + square(sink - of_keys);
            (sink, square(u) * rounded + 3.0 * square(loaded) + 4.0 * square(E))
        });
        let largest = sink.map_or(largest, |(sink, _)| largest.max(sink));
        // A sink may lie far above every score, and taking it off them then rounds more than they were rounded.
        for (moved, score) in
            moved.iter_mut().zip(&*scores).filter(|(_, score)| sink.is_some() && score.is_finite())
        {
            *moved += square(u * (score - largest));
        }
        // A score that may move by more than a quarter is past where the softmax is linear.
        const LINEAR: f64 = 1.0 / 16.0;
        // The logarithm of the softmax's denominator if all scores fall by one scale, and by two.
        let all = || scores.iter().copied().zip(moved.iter().copied()).chain(sink);
        let lowest_totals = all().any(|(_, moved)| moved > LINEAR).then(|| {
            [1.0, 2.0].map(|scales| log_total(all().map(move |(score, moved)| score - scales * moved.sqrt())))
        });
        let moved_probability = |score: f64, moved: f64, p: f64| {
            let nonlinear = lowest_totals.filter(|_| moved > LINEAR).map_or(0.0, |[by_one, by_two]| {
                let scale = moved.sqrt();
                let rise = |log: f64| log.min(0.0).exp() - p;
                // Scores may well move by one scale, so all that this adds to the linear term counts. Two are rare.
                (rise(score + scale - by_one) - 2.0 * scale * p).max(rise(score + 2.0 * scale - by_two) / 4.0)
            });
            p * p * moved + square(nonlinear)
        };
        for (power, score) in own_value.iter_mut().zip(&*scores) {
            *power = (score - largest).exp();
        }
        let of_sink = sink.map_or(0.0, |(sink, _)| (sink - largest).exp());
        let total = own_value.iter().sum::<f64>() + of_sink;
        let sink = sink.map_or(Sink::default(), |(score, moved)| {
            let p = of_sink / total;
            Sink { p, moved: moved_probability(score, moved, p), bias: p * loaded.abs() }
        });
        let per_value = square(value_accumulator(self.piece)) * keys as f64 / 2.0;
        let mut sums = Softmax { keys, after: 0.0, before: 0.0, sink };
        for ((score, moved), power) in scores.iter_mut().zip(moved).zip(own_value) {
            let p = *power / total;
            sums.after += self.rounding_error(p);
            sums.before += self.rounding_error(*power) / total;
            let rounded = if *score == f64::NEG_INFINITY { 0.0 } else { square(u * p.max(tiny)) };
            // Beside a sink, every key's weight may be so small that an exponential in f32 flushes it. Those losses
            // all have one sign, so they add up, and the square of a sum is at most `keys` times the sum of the squares.
            let rounded = rounded + if sink.p > 0.0 && is_flushed(p) { keys as f64 * p * p } else { 0.0 };
            (*score, *moved, *power) = (p, moved_probability(*score, *moved, p), rounded + per_value * p * p);
        }
        sums
    }

    /// Adds ALiBi and the input `bias` to the `scores` of one `head` in one `row`, and their errors to the variances.
    fn add_position_biases(&self, row: usize, head: usize, scores: &mut [f64], moved: &mut [f64]) {
        let (op, piece, query, u) = (self.op, self.piece, self.piece.rows[row], self.inner.unit_roundoff());
        if let Some(slopes) = &op.slopes {
            let (slope, u) = (f64::from(slopes[head]), u.max(held_in(piece).unit_roundoff()));
            for (distance, (score, moved)) in scores.iter_mut().zip(&mut *moved).rev().enumerate() {
                // A constant makes no difference to a softmax, so engines count from position 0 or from the step's end.
                let key = query.position - distance;
                let largest = slope.abs() * key.max(query.step_end() - 1 - key) as f64;
                // They may round the position, its product with the slope, that times a scale, and the sum.
                *moved += 3.0 * square(u * largest) + square(u * (largest + score.abs()));
                *score -= slope * distance as f64;
            }
        }
        if let Some((input, distances)) = op.bias_input().zip(op.distances) {
            let nearest = scores.iter_mut().zip(moved).rev();
            for (column, (score, moved)) in (head * distances..(head + 1) * distances).zip(nearest) {
                let bias = piece.inputs[input][[row, column]];
                *score += bias;
                *moved += square(u * bias) + square(u * *score);
                *moved += piece.noise[input].as_ref().map_or(0.0, |noise| noise[[row, column]]);
            }
        }
    }

    /// `round(x) − x` for a non-negative `x`: adding 2⁵² ulps pushes the rest out of an f64.
    #[inline]
    fn rounding_error(&self, x: f64) -> f64 {
        let shift = self.inner.half_ulp(x) * 9_007_199_254_740_992.0;
        (x + shift) - shift - x
    }
}

/// `ln Σ exp(score)`.
fn log_total(scores: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = scores.clone().fold(f64::NEG_INFINITY, f64::max);
    largest + scores.map(|score| (score - largest).exp()).sum::<f64>().ln()
}
