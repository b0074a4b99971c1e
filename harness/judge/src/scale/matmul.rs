//! The scales of the ops that read a weight matrix.

use layerdiff_core::{Encoding, Matmul, Precision, Weight};
use layerdiff_cpu::{group_biases, project_with_squares, reference};
use ndarray::{Array1, Array2, Axis, Zip, aview1};

use super::{E, Effort, Expectation, accumulator, flushed, square, stored};
use crate::case::Case;
use crate::rounding::Rounding;

/// The unit roundoff of TF32 and of f16.
const U_TF32: f64 = 1.0 / 2048.0;

/// With `Q² = Σ(w·x)²` and `B² = Σ(x · group bias)²`, the variance is `h(y)² + q·Q² + y·y² + b·B²`.
struct Factors {
    q: f64,
    y: f64,
    b: f64,
    bias: f64,
    shared: f64,
}

fn factors(weight: &Weight, case: &Case) -> Factors {
    let (k, u) = (weight.columns() as f64, case.precision.unit_roundoff());
    // One serial accumulator is the least accurate order: a random walk, and a drift where errors line up.
    let walk = square(accumulator(case)) * k / 2.0;
    let mut factors = Factors {
        q: walk + square(E * k / 16.0),
        y: walk + square(E * k / 4.0),
        // Affine kernels may compute scale·Σqx + bias·Σx, whose terms cancel.
        b: 64.0 * square(E),
        bias: E * k / 8.0,
        shared: accumulator(case) * k.sqrt(),
    };
    let mut round_weights = |u: f64| {
        factors.q += square(u);
        factors.y += square(u);
        factors.b += 2.0 * square(u);
    };
    // The bits of bf16 fit those of f16 and TF32. Other weights may be rounded on their way to the multiplier.
    let fits = |to: Precision| matches!(weight.format(), Encoding::Dense(from, _) if from >= to);
    if case.precision != Precision::F32 && !fits(case.precision) {
        round_weights(u);
    }
    if (case.allow.has(Rounding::Tf32) || case.allow.has(Rounding::F16Activations)) && !fits(Precision::F16) {
        round_weights(U_TF32);
    }
    if case.allow.has(Rounding::Tf32) {
        // Truncated operands and accumulators pull every product towards zero.
        factors.y += square(2.0 * U_TF32);
        factors.bias += U_TF32 / 2.0;
        factors.shared += U_TF32;
    }
    if case.allow.has(Rounding::RoundedPartialSums) {
        factors.q += 2.0 * square(u);
        factors.y += 2.0 * square(u);
    }
    if case.allow.has(Rounding::Int8Activations) {
        factors.shared += 1.0 / 254.0;
    }
    factors
}

pub(super) fn expect(op: &Matmul, case: &Case, effort: Effort) -> Expectation {
    let (x, precision, factors) = (&case.inputs[0], case.precision, factors(&op.weight, case));
    // Times the squared weights and `factors.q`, this gives every term that grows with the inputs.
    let mut weighted = x.mapv(|x| square(x) + flushed(precision, x) / factors.q);
    if let Some(noise) = &case.noise[0] {
        weighted.scaled_add(1.0 / factors.q, noise);
    }
    let (mut value, mut variance) = match effort {
        Effort::Fast => {
            let [x, weighted] = [x, &weighted].map(|operand| operand.mapv(|x| x as f32));
            project_with_squares(&op.weight, x.view(), weighted.view()).map(|y| y.mapv(f64::from)).into()
        }
        Effort::Plain => (
            reference::by_weight_blocks(&op.weight, x.nrows(), |w| x.dot(&w.t())),
            reference::by_weight_blocks(&op.weight, x.nrows(), |w| weighted.dot(&w.pow2().t())),
        ),
    };
    Zip::from(value.rows_mut()).and(variance.rows_mut()).and(x.rows()).par_for_each(
        |mut y, mut variance, x| {
            // A subnormal weight may be flushed, and may meet the largest input.
            let largest = x.fold(0.0_f64, |largest, x| largest.max(x.abs()));
            // GPUs also flush, in f32, each product and each scale, which a code of up to 256 multiplies.
            let in_f32 = Precision::F32.tiny() * x.len() as f64 * (1.0 + 256.0 * largest);
            let floor = square(precision.tiny() / 4.0 * largest) + square(in_f32);
            Zip::from(&mut variance).and(&y).for_each(|variance, &y| {
                *variance = factors.q * *variance + factors.y * y * y + stored(precision, y) + floor;
            });
            if let Some(bias) = &op.bias {
                // The bias may start the sum, or be added once the product has been rounded.
                Zip::from(variance).and(&mut y).and(aview1(bias)).for_each(|variance, y, &bias| {
                    let bias = f64::from(bias);
                    *y += bias;
                    *variance += stored(precision, *y)
                        + stored(precision, bias)
                        + (factors.q + factors.y) * bias * bias;
                });
            }
        },
    );
    if let Some(biases) = group_biases(&op.weight) {
        let spread = group_spread(&op.weight, case, biases.ncols(), factors.b);
        variance += &spread.dot(&biases.mapv(|bias| square(bias.into())).t());
    }
    Expectation { value, variance, bias: factors.bias, shared: factors.shared }
}

/// The variance of each group's sum of inputs, which a kernel may multiply by the group's bias.
fn group_spread(weight: &Weight, case: &Case, groups: usize, b: f64) -> Array2<f64> {
    let x = &case.inputs[0];
    let sums = |values: &Array2<f64>| {
        values.to_shape((x.nrows(), groups, x.ncols() / groups)).expect("whole groups").sum_axis(Axis(2))
    };
    let mut spread = sums(&x.pow2()) * b;
    // The diagnosis tries a rounding by its noise alone, without declaring it.
    let is_tried = case.noise[0].is_some() && matches!(weight.sources()[0].encoding(), Encoding::Ggml(..));
    if is_tried || case.allow.has(Rounding::Int8Activations) {
        // ggml keeps the sum in f16. On CUDA it is the sum of the inputs before they were rounded.
        spread.scaled_add(square(Precision::F16.unit_roundoff()), &sums(x).pow2());
        case.noise[0].iter().for_each(|noise| spread += &sums(noise));
    }
    spread
}

/// A lookup only rounds, but an affine value may be rounded once for each of its two terms too.
pub(super) fn expect_embed(table: &Weight, case: &Case) -> Expectation {
    let (value, precision) = (case.replay(), case.precision);
    let mut variance: Array2<f64> = value.mapv(|y| stored(precision, y));
    for ((mut variance, y), row) in variance.outer_iter_mut().zip(value.outer_iter()).zip(&case.rows) {
        let Some(biases) = group_biases(&table.block(row.token as usize, 1)) else { break };
        let group = y.len() / biases.len();
        let bias = Array1::from_shape_fn(y.len(), |column| f64::from(biases[[0, column / group]]));
        variance += &(((&y - &bias).pow2() + bias.pow2()) * square(precision.unit_roundoff()));
    }
    Expectation::unbiased(value, variance, precision)
}
