//! Every op in plain f64. These functions are the specification, so they stay close to the formulas.

mod attention;
mod columns;
mod experts;
mod recurrent;
mod rope;
mod router;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use layerdiff_core::{Activation, Factors, LayerNorm, Matmul, Op, RmsNorm, Row, Weight};
use ndarray::{Array1, Array2, ArrayView2, Axis, Zip, aview1};

use crate::{parallel, simd};
pub use attention::{
    attention, attention_over, choose_keys, choose_keys_by, chosen_among, competing_keys, general_attention,
    soft_cap,
};
pub use columns::{concat, either, gather, lookup, reduce, scatter};
pub use experts::{
    Assignment, assignments, every_expert, expert_matmul, router_weights, top_k, weighted_sum,
};
pub use recurrent::{
    DeltaHead, conv, delta_rule_step, gated_delta, gated_delta_step, recur, recurrent_step,
    selective_scan_step,
};
pub use rope::{map_pairs, rope, rope_angles, rotate, row_angles};
pub use router::{choose_by_scores, expert_scores, expert_weights, group_scores, softmax};

/// Weight rows that are decoded at once.
pub const BLOCK_ROWS: usize = 128;

/// Runs any op on rows with these `tokens` and `positions`.
///
/// An input that the op [looks back at](Op::looks_back_at) has one row for each position from 0 on. For an op that
/// [depends on its step](Op::depends_on_step), the step ends with the last of `positions`.
///
/// # Panics
/// If the inputs do not fit the op: see [`Op::output_width`].
pub fn run(op: &Op, tokens: &[u32], positions: &[usize], inputs: &[ArrayView2<f64>]) -> Array2<f64> {
    match op {
        // Only the caller knows these rows.
        Op::Input { width } => Array2::from_elem((tokens.len(), *width), f64::NAN),
        Op::Embed(table) => embed(table, tokens),
        Op::Matmul(op) => matmul(op, inputs[0]),
        Op::RmsNorm(op) => rms_norm(op, inputs[0]),
        Op::LayerNorm(op) => layer_norm(op, inputs[0]),
        Op::Rope(op) => rope(op, inputs[0], positions),
        Op::Attention(op) => attention(op, inputs[0], inputs[1], inputs[2], positions),
        Op::GeneralRope(op) => rope(op.clone(), inputs[0], positions),
        Op::GeneralAttention(op) => general_attention(op, inputs, positions),
        Op::ChooseKeys(op) => choose_keys(op, inputs, positions),
        Op::Activation(kind) => each_value(inputs[0], &|x| activation(*kind, x)),
        Op::Mul => &inputs[0] * &inputs[1],
        Op::Add => &inputs[0] + &inputs[1],
        Op::Scale(factor) => &inputs[0] * *factor,
        Op::Rescale(op) => &inputs[0] * &factors(op, inputs, positions),
        Op::SoftCap(cap) => each_value(inputs[0], &|x| soft_cap(*cap, x)),
        Op::Select(columns) => Array2::from_shape_fn((tokens.len(), columns.len()), |(row, column)| {
            inputs[0][[row, columns[column]]]
        }),
        Op::Constant(values) => {
            Array2::from_shape_fn((tokens.len(), values.len()), |(_, i)| values[i].into())
        }
        Op::ExpertIds(ids) => Array2::from_shape_fn((tokens.len(), ids.len()), |(_, i)| ids[i] as f64),
        Op::Position(formula) => each_position(positions, |position| formula.apply(position)),
        Op::PositionEmbed { table, offset } => {
            lookup(table, each_position(positions, |position| position + *offset as f64).view())
        }
        Op::Lookup(table) => lookup(table, inputs[0]),
        Op::Concat => concat(inputs),
        Op::Unary(function) => each_value(inputs[0], &|x| function.apply(x)),
        Op::Binary(function) => {
            Zip::from(inputs[0]).and(inputs[1]).map_collect(|&a, &b| function.apply(a, b))
        }
        Op::Where => either(inputs[0], inputs[1], inputs[2]),
        Op::Reduce { function, run } => reduce(*function, *run, inputs[0]),
        Op::Gather => gather(inputs[0], inputs[1]),
        Op::Scatter => scatter(inputs[0], inputs[1], inputs[2]),
        Op::TopK(count) => top_k(*count, inputs[0]),
        Op::Softmax => router_weights(false, inputs[0], every_expert(inputs[0]).view(), softmax),
        Op::RouterWeights { renormalise } => router_weights(*renormalise, inputs[0], inputs[1], softmax),
        Op::ExpertMatmul(experts) => expert_matmul(experts, inputs[0], inputs[1], |weight, x| {
            matmul(&Matmul { weight: weight.clone(), bias: None }, x)
        }),
        Op::WeightedSum => weighted_sum(inputs[0], inputs[1]),
        Op::Conv(op) => conv(op, inputs[0], positions),
        Op::GatedDelta(op) => gated_delta(op, inputs, positions, |_, _| ()),
        Op::DeltaRule(op) => recur((op.value_width(), op.key_dim), inputs, positions, |_, state, token| {
            delta_rule_step(op, state, token)
        }),
        Op::SelectiveScan(op) => recur((op.width(), op.state), inputs, positions, |_, state, token| {
            selective_scan_step(op, state, token)
        }),
        Op::ChooseExperts(op) => {
            let bias = op.bias.as_ref().map_or(Array1::zeros(1), |bias| aview1(bias).mapv(f64::from));
            choose_by_scores(op, expert_scores(op.score, inputs[0]) + bias)
        }
        Op::ExpertWeights(op) => expert_weights(op, inputs[0], inputs[1]),
    }
}

/// As [`run`], for rows that may lie in an image or have other [options](layerdiff_core::RowOptions).
pub fn run_rows(op: &Op, rows: &[Row], inputs: &[ArrayView2<f64>]) -> Array2<f64> {
    let (tokens, positions): (Vec<u32>, Vec<usize>) =
        rows.iter().map(|row| (row.token, row.position)).unzip();
    if let Some(op) = op.as_attention() {
        attention_over(&op, inputs, &positions, &|row| op.visible_to(&rows[row]))
    } else if let Some(op) = op.as_rope() {
        rotate(op.clone(), inputs[0], row_angles(&op, rows).view())
    } else {
        run(op, &tokens, &positions, inputs)
    }
}

/// `function` of each element of `x`, on all cores.
fn each_value(x: ArrayView2<f64>, function: &(dyn Fn(f64) -> f64 + Sync)) -> Array2<f64> {
    let mut y = x.as_standard_layout().into_owned();
    let tasks = y.as_slice_mut().expect("a standard layout").chunks_mut(4096);
    parallel::for_each(tasks, |values| values.iter_mut().for_each(|x| *x = function(*x)));
    y
}

/// One column, with `function` of each position.
fn each_position(positions: &[usize], function: impl Fn(f64) -> f64) -> Array2<f64> {
    Array2::from_shape_fn((positions.len(), 1), |(row, _)| function(positions[row] as f64))
}

/// The factor of each element of the first input. A second input holds the ids of experts.
pub fn factors(op: &Factors, inputs: &[ArrayView2<f64>], positions: &[usize]) -> Array2<f64> {
    let mut factors = Array2::zeros(inputs[0].dim());
    for (row, mut factors) in factors.outer_iter_mut().enumerate() {
        let ids = inputs[1..].iter().flat_map(|ids| ids.row(row)).copied();
        factors.assign(&aview1(&op.of_row(inputs[0].ncols(), positions[row], ids)));
    }
    factors
}

/// The table's row for each token.
pub fn embed(table: &Weight, tokens: &[u32]) -> Array2<f64> {
    let mut y = Array2::zeros((tokens.len(), table.columns()));
    for (mut y, &token) in y.outer_iter_mut().zip(tokens) {
        y.assign(&dequantize(&table.row_range(token as usize, 1)).row(0).mapv(f64::from));
    }
    y
}

/// `x · Wᵀ + bias`.
pub fn matmul(op: &Matmul, x: ArrayView2<f64>) -> Array2<f64> {
    let mut y = by_weight_blocks(&op.weight, dequantize, x.nrows(), &|w| x.dot(&w.t()));
    if let Some(bias) = &op.bias {
        y += &aview1(bias).mapv(f64::from);
    }
    y
}

/// Every value of a matrix, from the plain decoder of its format.
pub fn dequantize(weight: &Weight) -> Array2<f32> {
    Array2::from_shape_vec((weight.rows(), weight.columns()), weight.decode())
        .expect("one value for each element")
}

/// Builds `[tokens, weight rows]` from the `columns` that each block of rows gives, as a whole matrix in f64 may not
/// fit memory. `decode` is [`dequantize`], or its tuned form where the result is not the one that is judged.
pub fn by_weight_blocks(
    weight: &Weight,
    decode: fn(&Weight) -> Array2<f32>,
    tokens: usize,
    columns: &(dyn Fn(Array2<f64>) -> Array2<f64> + Sync),
) -> Array2<f64> {
    let mut y = Array2::zeros((tokens, weight.rows()));
    let blocks = y.axis_chunks_iter_mut(Axis(1), BLOCK_ROWS).zip(weight.row_chunks(BLOCK_ROWS));
    parallel::for_each(blocks, |(mut y, block)| {
        y.assign(&columns(simd::map([&decode(&block)], |[w]| f64::from(w))))
    });
    y
}

/// `x / √(mean(x²) + eps) · weight`, over each run of `weight.len()` values.
pub fn rms_norm(op: &RmsNorm, x: ArrayView2<f64>) -> Array2<f64> {
    let weight = aview1(&op.weight).mapv(f64::from);
    let mut y = x.to_owned();
    for mut run in y.exact_chunks_mut((1, weight.len())) {
        let mean_square = run.pow2().sum() / weight.len() as f64;
        run /= (mean_square + op.eps).sqrt();
        run *= &weight;
    }
    y
}

/// `(x − mean(x)) / √(variance(x) + eps) · weight + bias`, for each run of `weight.len()` values.
pub fn layer_norm(op: &LayerNorm, x: ArrayView2<f64>) -> Array2<f64> {
    let weight = aview1(&op.weight).mapv(f64::from);
    let bias = op.bias.as_ref().map(|bias| aview1(bias).mapv(f64::from));
    let mut y = x.to_owned();
    for mut run in y.exact_chunks_mut((1, weight.len())) {
        run -= run.sum() / weight.len() as f64;
        run /= (run.pow2().sum() / weight.len() as f64 + op.eps).sqrt();
        run *= &weight;
        bias.iter().for_each(|bias| run += bias);
    }
    y
}

/// One element's non-linearity.
pub fn activation(kind: Activation, x: f64) -> f64 {
    match kind {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Gelu => x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2),
        Activation::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
    }
}
