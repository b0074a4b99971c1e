//! The rotary position embedding.

mod measure;
pub(crate) mod mistakes;

use layerdiff_core::{GeneralRope, Rope, Rounding};
use layerdiff_cpu::simd::{fill, map, waves};
use ndarray::{Array2, CowArray};

use crate::arrays::{flat, flat_mut};
use crate::ops::shared::{E, Effort, OpRules, OutputKind, Piece, constant_error, flushed, square, stored};
use crate::stats::Expectation;

/// The engine may hold the amplitude in the type of its activations, as its table's cosines of slow pairs do.
pub(super) fn rules(op: GeneralRope) -> OpRules<'static> {
    let (head_width, constant, measured) = (Some(op.rope.head_dim), op.amplitude, op.clone());
    let bias = move |precision| constant_error(constant, precision);
    let expect =
        move |piece: &Piece, effort: Effort| expect(&op, piece, effort.replay(piece), bias(piece.precision));
    OpRules {
        head_width,
        measure: Some(Box::new(move |wrong| measure::measure(&measured, wrong))),
        ..OpRules::new(OutputKind::Mixed, &[Rounding::ApproximateSinCos], bias, expect)
    }
}

/// The absolute error that WGSL allows its sine and cosine.
const SIN_COS_ERROR: f64 = 1.0 / 2048.0;
/// The absolute error of CUDA's fast sine and cosine, 2^−21.41, which needs no declaring.
const FAST_SIN_COS_ERROR: f64 = 6.03 * E;

/// `amplitude_error` is relative.
fn expect(op: &GeneralRope, piece: &Piece, value: Array2<f64>, amplitude_error: f64) -> Expectation {
    let (Rope { head_dim, rotary_dim, .. }, precision) = (&op.rope, piece.precision);
    let (frequencies, amplitude, half) = (op.frequencies(), op.amplitude, rotary_dim / 2);
    // The vector loop below needs the two halves of the pairs to lie apart, at the start of each head.
    let reordering = op.reordering(value.ncols());
    let reordered = |side: usize, x: &Array2<f64>| {
        let columns = &reordering.as_ref()?[side];
        Some(Array2::from_shape_fn(x.dim(), |(row, column)| x[[row, columns[column]]]))
    };
    let input =
        reordered(0, &piece.inputs[0]).map_or_else(|| piece.inputs[0].as_standard_layout(), CowArray::from);
    let approximate = piece.allow.has(Rounding::ApproximateSinCos);
    let table_error =
        square(FAST_SIN_COS_ERROR) + if approximate { 2.0 * square(SIN_COS_ERROR) } else { 0.0 };
    // Engines get a frequency by pow, by exp, or by multiplying the previous one.
    let frequency_error =
        |(pair, f): (usize, &f64)| E * (pair as f64 + 2.0 * f.max(f64::MIN_POSITIVE).ln().abs());
    let (mut last, mut frequency_errors) = (&[][..], Vec::new());
    let mut variance =
        map([reordered(0, &value).as_ref().unwrap_or(&value)], move |[y]| stored(precision, y));
    let mut more = vec![0.0; half];
    for ((mut variance, input), row) in variance.outer_iter_mut().zip(input.outer_iter()).zip(&piece.rows) {
        let input = flat(input);
        let frequencies = frequencies.at(row.position, row.step_end());
        if frequencies != last {
            (last, frequency_errors) =
                (frequencies, frequencies.iter().enumerate().map(frequency_error).collect());
        }
        let angles =
            Vec::from_iter(frequencies.iter().enumerate().map(|(pair, it)| op.position(row, pair) * it));
        let [cos, sin] = waves(amplitude, &angles, 1.0);
        for first in (0..input.len()).step_by(*head_dim) {
            // Each output is x·cos + r·sin.
            for (own, partner, sign) in [(first, first + half, -1.0), (first + half, first, 1.0)] {
                fill(
                    &mut more,
                    [&input[own..], &input[partner..], &cos, &sin, &angles, &frequency_errors],
                    #[inline(always)]
                    move |[x, r, cos, sin, angle, frequency_error]| {
                        let r = sign * r;
                        let (from_frequency, from_product) = (angle * frequency_error, angle * 4.0 * E);
                        let angle_variance = square(from_frequency) + square(from_product);
                        let radial = square(square(from_frequency + from_product)) + table_error;
                        let products = stored(precision, x * cos) + stored(precision, r * sin);
                        let tables =
                            square(x * precision.half_ulp(cos)) + square(r * precision.half_ulp(sin));
                        let turned = angle_variance * square(r * cos - x * sin)
                            + square(amplitude) * radial * (x * x + r * r);
                        products
                            + tables
                            + flushed(precision, x)
                            + flushed(precision, r)
                            + turned
                            + 3.0 * square(amplitude_error * (x * cos + r * sin))
                    },
                );
                let variance = &mut flat_mut(variance.view_mut())[own..];
                variance.iter_mut().zip(&more).for_each(|(variance, more)| *variance += more);
            }
        }
    }
    let variance = reordered(1, &variance).unwrap_or(variance);
    let bias = amplitude_error + if approximate { SIN_COS_ERROR / 2.0 } else { 0.0 };
    Expectation { bias, ..Expectation::unbiased(value, variance, precision) }
}
