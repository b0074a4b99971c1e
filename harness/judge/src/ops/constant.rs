//! The ops whose result no activation changes: a constant row, constant ids, and a function of the position.

use layerdiff_core::Precision;

use crate::ops::shared::{
    E, Effort, OpRules, OutputKind, Piece, UNBIASED, WEIGHT_CASTS, held_in, loading_error, square, stored,
};
use crate::stats::Expectation;

pub(super) fn rules(values: &[f32]) -> OpRules<'_> {
    OpRules::new(
        OutputKind::Lookup,
        WEIGHT_CASTS,
        |precision| slope(values, precision),
        |piece, effort| Expectation { bias: slope(values, held_in(piece)), ..expect(piece, effort) },
    )
}

pub(super) fn ids_rules() -> OpRules<'static> {
    let expect = |piece: &Piece, _| {
        let value = piece.replay();
        let variance = value.mapv(|id| stored(Precision::F32, id));
        Expectation::unbiased(value, variance, Precision::F32)
    };
    OpRules { copies_until: Some(usize::MAX), ..OpRules::new(OutputKind::Lookup, &[], UNBIASED, expect) }
}

/// One factor may serve a long range of positions, so all of its rounding may be a bias.
pub(super) fn position_rules() -> OpRules<'static> {
    OpRules::new(OutputKind::Lookup, &[], Precision::unit_roundoff, |piece, effort| Expectation {
        bias: piece.precision.unit_roundoff(),
        ..expect(piece, effort)
    })
}

/// The share by which `values` change on the whole when they are rounded to `precision`.
fn slope(values: &[f32], precision: Precision) -> f64 {
    let along: f64 = values.iter().map(|&value| loading_error(precision, value) * f64::from(value)).sum();
    // All zeros give NaN, which `max` drops.
    (along / values.iter().map(|&value| square(value.into())).sum::<f64>()).abs().max(0.0)
}

/// The engine may compute each value in a few steps of f32, and hold it in its own type.
///
/// A value that 16 bits hold is a stored weight or a round number, and an engine has exactly that. So it adds no noise to
/// later ops.
fn expect(piece: &Piece, effort: Effort) -> Expectation {
    let (value, held) = (piece.replay(), held_in(piece));
    let holds = |precision: Precision, y: f64| f64::from(precision.round(y as f32)) == y;
    let variance = value.mapv(|y| {
        let is_exact = holds(held, y) && (holds(Precision::Bf16, y) || holds(Precision::F16, y));
        if is_exact && matches!(effort, Effort::Unrecorded | Effort::Screen) {
            return 0.0;
        }
        // A scale is √3 standard deviations, and the error of a constant is there in full every time.
        stored(held, y) + 2.0 * square(loading_error(held, y as f32)) + square(4.0 * E * y)
    });
    Expectation::unbiased(value, variance, piece.precision)
}
