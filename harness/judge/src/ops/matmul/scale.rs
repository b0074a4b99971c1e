//! The scale of a matmul.

use std::ops::Range;
use std::sync::OnceLock;

use layerdiff_core::{Encoding, Matmul, Precision, Rounding, Weight};
use layerdiff_cpu::fast::{MatmulInput, dequantize, dequantize_row, group_biases};
use layerdiff_cpu::parallel;
use layerdiff_cpu::reference;
use layerdiff_cpu::simd::{dot, fill, map, reduce, vectorised};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, Axis, concatenate};

use crate::arrays::{flat, flat_mut};
use crate::ops::shared::{
    E, Effort, Piece, accumulator, fits, flushed, held_in, is_rounded, loading_variance, rounds_scales,
    square, stored, with_running_sums,
};
use crate::rounding::RoundedWeights;
use crate::stats::Expectation;

/// The unit roundoff of TF32 and of f16.
const U_TF32: f64 = 1.0 / 2048.0;

/// With `Q² = Σ(w·x)²` and `B² = Σ(x · group bias)²`, the variance is `h(y)² + q·Q² + y·y² + b·B²`.
#[derive(Clone, Copy)]
struct Coefficients {
    q: f64,
    y: f64,
    b: f64,
    bias: f64,
    shared: f64,
}

fn coefficients(weight: &Weight, piece: &Piece) -> Coefficients {
    let (k, u) = (weight.columns() as f64, piece.precision.unit_roundoff());
    // One serial accumulator is the least accurate order: a random walk, and a drift where errors line up.
    let walk = square(accumulator(piece)) * k / 2.0;
    let mut coefficients = Coefficients {
        q: walk + square(E * k / 16.0),
        y: walk + square(E * k / 4.0),
        // Affine kernels may compute scale·Σqx + bias·Σx, whose terms cancel.
        b: 64.0 * square(E),
        bias: E * k / 8.0,
        shared: accumulator(piece) * k.sqrt(),
    };
    let mut round_weights = |to: Precision| {
        let u = to.unit_roundoff();
        coefficients.bias += common_rounding(weight, to);
        coefficients.q += square(u);
        coefficients.y += square(u);
        coefficients.b += 2.0 * square(u);
    };
    // Weights may be rounded on their way to the multiplier.
    let fits = |to: Precision| fits(weight, to);
    if is_rounded(weight, piece) {
        round_weights(held_in(piece));
    } else if piece.precision != Precision::F32 && (piece.weights.is_some() || !fits(piece.precision)) {
        round_weights(piece.precision);
    }
    if (piece.allow.has(Rounding::Tf32) || piece.allow.has(Rounding::F16Activations)) && !fits(Precision::F16)
    {
        round_weights(Precision::F16);
    }
    if rounds_scales(weight, held_in(piece)) {
        // One scale may serve the whole matrix, as NVFP4's global scale and NF4's levels do.
        let u = held_in(piece).unit_roundoff();
        coefficients.q += square(u);
        coefficients.y += square(u);
        coefficients.bias += u;
    }
    if piece.allow.has(Rounding::Tf32) {
        // Truncated operands and accumulators pull every product towards zero.
        coefficients.y += square(2.0 * U_TF32);
        coefficients.bias += U_TF32 / 2.0;
        coefficients.shared += U_TF32;
    }
    if piece.allow.has(Rounding::RoundedPartialSums) {
        coefficients.q += 2.0 * square(u);
        coefficients.y += 2.0 * square(u);
    }
    if piece.allow.has(Rounding::Int8Activations) || piece.allow.has(Rounding::Int8Dynamic) {
        coefficients.shared += 1.0 / 254.0;
    }
    coefficients
}

/// The share by which rounding a matrix to the type `to` changes its products on the whole, from a sample of its rows.
/// That is next to nothing unless few values fill the matrix, as when all of its blocks have one scale.
fn common_rounding(weight: &Weight, to: Precision) -> f64 {
    const ROWS: usize = 8;
    let (mut w, mut errors) = (vec![0.0; weight.columns()], vec![0.0; weight.columns()]);
    let shares = (0..weight.rows()).step_by(weight.rows().div_ceil(ROWS).max(1)).map(|row| {
        dequantize_row(weight, row, &mut w);
        fill(
            &mut errors,
            [&w],
            #[inline(always)]
            move |[w]| to.round(w) - w,
        );
        f64::from(dot(&errors, &w) / dot(&w, &w))
    });
    let shares = Vec::from_iter(shares.filter(|share| share.is_finite()));
    // A weight that underflows loses more, which is no rounding to allow for.
    (shares.iter().sum::<f64>() / shares.len().max(1) as f64).abs().min(to.unit_roundoff())
}

pub(crate) fn expect(op: &Matmul, piece: &Piece, effort: Effort) -> Expectation {
    /// Rounded weights are copies in f64, so only this many rows of them are made at once.
    const ROUNDED_ROWS: usize = 256;
    let (prepared, width) = (PreparedMatmul::new(op, piece, effort), op.weight.rows());
    if piece.weights.is_none() {
        return prepared.expect(0..width, None);
    }
    let firsts = (0..width).step_by(ROUNDED_ROWS);
    let parts = parallel::map(firsts, |first| prepared.expect(first..width.min(first + ROUNDED_ROWS), None));
    let join = |field: fn(&Expectation) -> ArrayView2<f64>| {
        let joined = concatenate(Axis(1), &Vec::from_iter(parts.iter().map(field)));
        joined.expect("the parts have the same rows").as_standard_layout().into_owned()
    };
    Expectation {
        value: join(|part| part.value.view()),
        variance: join(|part| part.variance.view()),
        ..parts[0]
    }
}

/// A matmul's inputs, packed once so that any range of its columns can be replayed.
pub(crate) struct PreparedMatmul<'a> {
    op: &'a Matmul,
    piece: &'a Piece<'a>,
    effort: Effort,
    coefficients: Coefficients,
    rounded: Option<RoundedWeights>,
    x: MatmulInput,
    weighted: OnceLock<MatmulInput>,
    /// For each row, the variance that all its elements have.
    floors: Vec<f64>,
    group_spread: OnceLock<Array2<f64>>,
}

impl<'a> PreparedMatmul<'a> {
    pub fn new(op: &'a Matmul, piece: &'a Piece<'a>, effort: Effort) -> Self {
        // The scale of a bf16 engine is far above the error of an f32 sum in any order.
        let x = if effort == Effort::Screen && piece.precision == Precision::Bf16 {
            MatmulInput::allowing_bf16(piece.inputs[0].view(), &op.weight)
        } else {
            MatmulInput::new(piece.inputs[0].view())
        };
        let floor = |row: usize| {
            // A subnormal weight may be flushed, and may meet the largest input.
            let largest = f64::from(reduce(x.row(row), 0.0, f32::abs, |a, b| if b > a { b } else { a }));
            // GPUs also flush, in f32, each product and each scale, which a code of up to 256 multiplies.
            let in_f32 = Precision::F32.tiny() * op.weight.columns() as f64 * (1.0 + 256.0 * largest);
            square(piece.precision.tiny() / 4.0 * largest) + square(in_f32)
        };
        let (floors, coefficients) =
            ((0..piece.inputs[0].nrows()).map(floor).collect(), coefficients(&op.weight, piece));
        Self {
            op,
            piece,
            effort,
            coefficients,
            rounded: piece.weights.map(|rounded| rounded.for_matrix(&op.weight)),
            x,
            floors,
            weighted: OnceLock::new(),
            group_spread: OnceLock::new(),
        }
    }

    /// Times the squared weights and `coefficients.q`, this gives every term that grows with the inputs.
    fn weighted(&self) -> Array2<f64> {
        let (precision, per_q) = (self.piece.precision, self.coefficients.q.recip());
        let mut weighted = map([&self.piece.inputs[0]], move |[x]| square(x) + flushed(precision, x) * per_q);
        self.piece.noise[0].iter().for_each(|noise| weighted.scaled_add(per_q, noise));
        weighted
    }

    /// The replay and scale of `columns`. A screen raises its bound where that is far from what the engine `got`, if
    /// it is given those columns over the whole run.
    pub fn expect(&self, columns: Range<usize>, got: Option<ArrayView2<f32>>) -> Expectation {
        let weight = self.op.weight.row_range(columns.start, columns.len());
        let Some(rounded) = self.rounded else { return self.expect_from(weight, columns, got) };
        let decode = if self.effort == Effort::Plain { reference::dequantize } else { dequantize };
        let decoded = decode(&weight).mapv(f64::from);
        let (weight, variance) = rounded.of_block(&weight, decoded, self.piece.precision);
        let mut expectation = self.expect_from(weight, columns, None);
        if let Some(variance) = variance {
            general_mat_mul(1.0, &self.piece.inputs[0].pow2(), &variance.t(), 1.0, &mut expectation.variance);
        }
        expectation
    }

    /// The same from the rows of the matrix that give `columns`, as the engine holds them.
    fn expect_from(
        &self,
        weight: Weight,
        columns: Range<usize>,
        got: Option<ArrayView2<f32>>,
    ) -> Expectation {
        let x = &self.piece.inputs[0];
        if self.effort == Effort::Plain {
            let weighted = self.weighted();
            let value =
                reference::by_weight_blocks(&weight, reference::dequantize, x.nrows(), &|w| x.dot(&w.t()));
            let squares =
                reference::by_weight_blocks(&weight, dequantize, x.nrows(), &|w| weighted.dot(&w.pow2().t()));
            return self.with_running_sums(&weight, self.complete(&weight, &columns, &value, Some(&squares)));
        }
        if self.effort == Effort::Screen && self.piece.noise[0].is_none() {
            let mut bound = self.complete(&weight, &columns, &self.x.times(&weight), None);
            if got.is_none_or(|got| self.refine(&weight, got, &mut bound)) {
                return bound;
            }
        }
        let weighted = self.weighted.get_or_init(|| MatmulInput::new(self.weighted().view()));
        let [value, squares] = self.x.times_with_squares(&weight, weighted);
        let expectation = self.complete(&weight, &columns, &value, Some(&squares));
        // Sums that are kept in a finer type vanish in the roundings of the rest of a span.
        let is_coarse = accumulator(self.piece) >= self.piece.precision.unit_roundoff();
        if self.effort == Effort::Unrecorded && is_coarse {
            self.with_running_sums(&weight, expectation)
        } else {
            expectation
        }
    }

    /// Raises each variance to what rounding the running sums gives, which takes a third product.
    fn with_running_sums(&self, weight: &Weight, mut expectation: Expectation) -> Expectation {
        let (x, e) = (&self.piece.inputs[0], accumulator(self.piece));
        let running = reference::by_weight_blocks(weight, dequantize, x.nrows(), &|w| {
            let [_, running] = with_running_sums(x.view(), w.t(), |_| 0..x.ncols());
            running * square(e)
        });
        // Unlike `max`, this keeps a NaN.
        expectation
            .variance
            .zip_mut_with(&running, |own, &running| *own = if running > *own { running } else { *own });
        expectation
    }

    /// From the products with `weight`, which gives `columns`, and with its squares.
    fn complete<T: Copy + Into<f64>>(
        &self,
        weight: &Weight,
        columns: &Range<usize>,
        value: &Array2<T>,
        squares: Option<&Array2<T>>,
    ) -> Expectation {
        let (precision, Coefficients { q, y: of_y, b, bias, shared }) =
            (self.piece.precision, self.coefficients);
        let mut value = map([value], |[y]| y.into());
        let mut variance =
            squares.map_or_else(|| Array2::zeros(value.dim()), |all| map([all], move |[x]| q * x.into()));
        let offsets = self.op.bias.as_ref().map(|offsets| &offsets[columns.clone()]);
        for ((y, variance), &floor) in value.outer_iter_mut().zip(variance.outer_iter_mut()).zip(&self.floors)
        {
            let [y, variance] = [y, variance].map(flat_mut);
            vectorised(
                #[inline(always)]
                move || {
                    for (variance, &y) in variance.iter_mut().zip(&*y) {
                        *variance += of_y * y * y + stored(precision, y) + floor;
                    }
                    // The bias may start the sum, or be added once the product has been rounded.
                    for ((variance, y), &bias) in variance.iter_mut().zip(y).zip(offsets.unwrap_or_default())
                    {
                        *variance += loading_variance(self.piece, bias);
                        let bias = f64::from(bias);
                        *y += bias;
                        *variance +=
                            stored(precision, *y) + stored(precision, bias) + (q + of_y) * bias * bias;
                    }
                },
            );
        }
        if let Some(biases) = group_biases(weight) {
            let spread =
                self.group_spread.get_or_init(|| group_spread(weight, self.piece, biases.ncols(), b));
            let squares = map([&biases], |[bias]| square(bias.into()));
            general_mat_mul(1.0, spread, &squares.t(), 1.0, &mut variance);
        }
        Expectation { value, variance, bias, shared }
    }

    /// Adds `q·Q²` to the elements of `bound` that are far from what the engine `got` without it. Gives up if
    /// they are so many that one product for all would be faster.
    fn refine(&self, weight: &Weight, got: ArrayView2<f32>, bound: &mut Expectation) -> bool {
        const FAR: f64 = 2.0;
        let mut far = Vec::new();
        let expected = bound.value.outer_iter().zip(bound.variance.outer_iter());
        for (index, (row, (y, variance))) in self.piece.rows.iter().zip(expected).enumerate() {
            let got = flat(got.row(row.index));
            let [y, variance] = [y, variance].map(flat);
            let is_far = |((&got, y), variance): ((&f32, &f64), &f64)| {
                square(f64::from(got) - y) > FAR * FAR * variance
            };
            let elements = || got.iter().zip(y).zip(variance).map(is_far);
            let has_any = vectorised(
                #[inline(always)]
                || {
                    let mut has_any = false;
                    for is_far in elements() {
                        has_any |= is_far;
                    }
                    has_any
                },
            );
            if has_any {
                far.extend(
                    elements().enumerate().filter(|&(_, is_far)| is_far).map(|(column, _)| (column, index)),
                );
            }
        }
        if far.len() > bound.value.len() / 16 {
            return false;
        }
        far.sort_unstable();
        let (mut w, mut terms) = (vec![0.0; weight.columns()], vec![0.0; weight.columns()]);
        for elements in far.chunk_by(|a, b| a.0 == b.0) {
            dequantize_row(weight, elements[0].0, &mut w);
            for &(column, row) in elements {
                fill(&mut terms, [&w, self.x.row(row)], |[w, x]| w * x);
                bound.variance[[row, column]] += self.coefficients.q * f64::from(dot(&terms, &terms));
            }
        }
        true
    }
}

/// The variance of each group's sum of inputs, which a kernel may multiply by the group's bias.
fn group_spread(weight: &Weight, piece: &Piece, groups: usize, b: f64) -> Array2<f64> {
    let x = &piece.inputs[0];
    let sums = |values: &Array2<f64>| {
        values.to_shape((x.nrows(), groups, x.ncols() / groups)).expect("whole groups").sum_axis(Axis(2))
    };
    let mut spread = sums(&x.pow2()) * b;
    // The diagnosis tries a rounding by its noise alone, without declaring it.
    let is_tried = piece.noise[0].is_some() && matches!(weight.sources()[0].format(), Encoding::Ggml(..));
    if is_tried || piece.allow.has(Rounding::Int8Activations) {
        // ggml keeps the sum in f16. On CUDA it is the sum of the inputs before they were rounded.
        spread.scaled_add(square(Precision::F16.unit_roundoff()), &sums(x).pow2());
        piece.noise[0].iter().for_each(|noise| spread += &sums(noise));
    }
    spread
}
