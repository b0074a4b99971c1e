//! The product with one matrix.

pub(crate) mod decoding;
pub(crate) mod libraries;
mod misreading;
pub(crate) mod mistakes;
pub(crate) mod scale;

use std::ops::Range;

use layerdiff_core::{Matmul, Op, Rounding};

use crate::ops::shared::{OpRules, OutputKind, UNBIASED};

/// Columns of the output that are judged at once, so that they stay in the processor's cache.
pub(crate) const TILE_COLUMNS: usize = 256;

/// The part of an op that gives some columns of its output, and those columns.
pub(crate) type Tile = (Op, Range<usize>);

pub(super) const ROUNDINGS: &[Rounding] = &[
    Rounding::F16Weights,
    Rounding::Bf16Weights,
    Rounding::Int8Weights,
    Rounding::Int8Dynamic,
    Rounding::F16Activations,
    Rounding::Bf16Activations,
    Rounding::Int8Activations,
    Rounding::Fp8Activations,
    Rounding::Fp4Activations,
    Rounding::Tf32,
    Rounding::RoundedPartialSums,
    Rounding::F16Accumulation,
    Rounding::Bf16Accumulation,
];

pub(super) fn rules(op: &Matmul) -> OpRules<'_> {
    OpRules {
        has_screen: true,
        with_matrix_rows: Some(Box::new(|rows| with_rows(op, rows))),
        ..OpRules::new(OutputKind::Mixed, ROUNDINGS, UNBIASED, |piece, effort| {
            scale::expect(op, piece, effort)
        })
    }
}

fn with_rows(op: &Matmul, rows: Range<usize>) -> Op {
    let weight = op.weight.row_range(rows.start, rows.len());
    Op::Matmul(Matmul { weight, bias: op.bias.as_ref().map(|bias| bias[rows].into()) })
}

/// For a matmul, the smaller one that gives a tile of columns around `column`, and those columns. Any other op is
/// returned whole, with all `width` of its columns.
pub(crate) fn tile_around(op: &Op, column: usize, width: usize) -> Tile {
    let Op::Matmul(op) = op else { return (op.clone(), 0..width) };
    let count = TILE_COLUMNS.min(width);
    let first = column.saturating_sub(count / 2).min(width - count);
    (with_rows(op, first..first + count), first..first + count)
}
