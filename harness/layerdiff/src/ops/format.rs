//! Random weights in every format.

use layerdiff_core::{Affine, Encoding, Fp8, Microscaled, Precision, Weight};
use layerdiff_cpu::fast::dequantize;

use super::noise::Noise;
use crate::weight_format::{WeightFormat, guarded};

/// Rows that are drawn. A taller matrix repeats them, with a period that no tile divides.
const DRAWN_ROWS: usize = 509;

/// How far drawn weights range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightRange {
    /// Up to about 2, from scales that differ widely and may be negative or subnormal.
    Moderate,
    /// Up to 1e30, and down to nothing.
    Finite,
    /// Any bytes in a block, NaN and infinity included.
    Any,
}

impl WeightFormat {
    /// How many sizes of group or tile, times types of scale, it has.
    pub fn variants(self) -> usize {
        if matches!(self, Self::Affine { .. } | Self::Fp8) { 9 } else { 1 }
    }

    /// The variant that published checkpoints have: groups of 64, or tiles of 128 by 128, with f16 scales.
    pub(crate) fn usual_variant(self) -> usize {
        usize::from(matches!(self, Self::Affine { .. }))
    }

    /// The values that a row's length must be a multiple of.
    pub(super) fn unit(self, variant: usize) -> usize {
        match self {
            Self::Dense(_) | Self::Fp8 => 1,
            Self::Affine { .. } => Affine::GROUPS[variant % 3],
            Self::Ggml(format) => format.kind().block_values,
            Self::Mlx(mode) => mode.group(),
        }
    }

    /// A random matrix, with `columns` rounded up to whole blocks.
    ///
    /// `variant` picks one of the format's [`variants`](Self::variants).
    ///
    /// # Panics
    /// If `rows` or `columns` is 0.
    pub fn draw(self, shape: (usize, usize), variant: usize, range: WeightRange, seed: u64) -> Weight {
        self.make(shape, variant, Some(range), seed)
    }

    /// With no range, the matrix is blank, which takes next to no time.
    pub(super) fn make(
        self,
        (rows, columns): (usize, usize),
        variant: usize,
        range: Option<WeightRange>,
        seed: u64,
    ) -> Weight {
        let (is_blank, range) = (range.is_none(), range.unwrap_or(WeightRange::Any));
        let (unit, noise) = (self.unit(variant), Noise(seed));
        let (columns, precision) = (columns.next_multiple_of(unit), Precision::ALL[(variant / 3 + 1) % 3]);
        // Each part of the encoding, for one block of one row.
        let block = |noise: Noise| match self {
            Self::Affine { bits } => {
                let levels = (1 << bits) as f32;
                let scale = scale(noise.at(0), 2.0 / levels, precision, range);
                let bias = if noise.at(1).below(8) == 0 {
                    self::scale(noise.at(2), 1.0, precision, range)
                } else {
                    scale * levels * (0.2 * noise.at(2).signed() - 0.5)
                };
                vec![
                    noise.at(3).bytes(unit * bits / 8),
                    precision.encode(&[scale]),
                    precision.encode(&[bias]),
                ]
            }
            _ => (0..)
                .map(|attempt| self.block(noise.at(attempt)))
                .find(|parts| self.is_within(parts, range))
                .unwrap_or_default(),
        };
        let row = |noise: Noise| match self {
            Self::Dense(stored) => {
                let size = |column: usize| {
                    if range == WeightRange::Moderate {
                        0.3
                    } else {
                        scale(noise.at(column).at(0), 1.0, stored, range)
                    }
                };
                vec![stored.encode(&Vec::from_iter(
                    (0..columns).map(|column| size(column) * noise.at(column).signed()),
                ))]
            }
            Self::Fp8 => {
                let is_nan = |code: u8| code & 0x7F == 0x7F && range != WeightRange::Any;
                vec![noise.bytes(columns).into_iter().map(|code| code - u8::from(is_nan(code))).collect()]
            }
            _ => joined((0..columns / unit).map(|index| block(noise.at(index))).collect::<Vec<_>>().iter()),
        };
        let parts = if is_blank {
            row(noise).iter().map(|part| vec![0; rows * part.len()]).collect()
        } else {
            let drawn = Vec::from_iter((0..rows.min(DRAWN_ROWS)).map(|index| row(noise.at(index))));
            joined(drawn.iter().cycle().take(rows))
        };
        let part = |index: usize| guarded(&parts[index]);
        let encoding = match self {
            Self::Affine { bits } => Encoding::Affine(Affine {
                bits,
                group: unit,
                codes: part(0),
                scales: part(1),
                biases: part(2),
                precision,
            }),
            Self::Fp8 => {
                let (tile_rows, tile_columns) = [(128, 128), (3, 24), (1, 8)][variant % 3];
                let tiles = (0..rows.div_ceil(tile_rows))
                    .flat_map(|row| (0..columns.div_ceil(tile_columns)).map(move |column| (row, column)));
                let scales = tiles.map(|(row, column)| {
                    scale(noise.at(row).at(usize::MAX - 1 - column), 1.0 / 256.0, precision, range)
                });
                let scales = guarded(&precision.encode(&Vec::from_iter(scales)));
                Encoding::Fp8(Fp8 {
                    codes: part(0),
                    tile_rows,
                    tile_columns,
                    rows_above: 0,
                    scales,
                    precision,
                })
            }
            _ => self.encoding(part),
        };
        Weight::new("drawn", rows, columns, encoding).expect("the bytes fit the shape")
    }

    /// For the formats that have no settings.
    fn encoding(self, part: impl Fn(usize) -> layerdiff_core::Bytes) -> Encoding {
        match self {
            Self::Dense(stored) => Encoding::Dense(stored, part(0)),
            Self::Ggml(format) => Encoding::Ggml(format, part(0)),
            Self::Mlx(mode) => Encoding::Microscaled(Microscaled { mode, codes: part(0), scales: part(1) }),
            Self::Affine { .. } | Self::Fp8 => unreachable!("{self} has settings"),
        }
    }

    /// Any bytes are a block, so no layout needs to be known here.
    fn block(self, noise: Noise) -> Vec<Vec<u8>> {
        match self {
            Self::Mlx(mode) => vec![noise.at(0).bytes(mode.group() * mode.bits() / 8), noise.at(1).bytes(1)],
            Self::Ggml(format) => vec![noise.bytes(format.kind().block_bytes)],
            _ => unreachable!("{self} has no blocks"),
        }
    }

    fn is_within(self, block: &[Vec<u8>], range: WeightRange) -> bool {
        let sizes = match range {
            WeightRange::Moderate => 2e-4..2.0,
            WeightRange::Finite => 0.0..1e30,
            WeightRange::Any => return true,
        };
        let weight = Weight::new("", 1, self.unit(0), self.encoding(|index| block[index].clone().into()));
        // As bits, NaN is the largest magnitude.
        let largest = dequantize(&weight.expect("it is one block"))
            .fold(0, |most, value| most.max(value.abs().to_bits()));
        sizes.contains(&f32::from_bits(largest))
    }
}

/// Each part of all `pieces`, one after another.
fn joined<'a>(pieces: impl Iterator<Item = &'a Vec<Vec<u8>>>) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    for piece in pieces {
        parts.resize(piece.len(), Vec::new());
        parts.iter_mut().zip(piece).for_each(|(part, bytes)| part.extend(bytes));
    }
    parts
}

/// Of either sign and mostly a little under `size`, but now and then subnormal or zero.
fn scale(noise: Noise, size: f32, precision: Precision, range: WeightRange) -> f32 {
    let (unit, octaves) =
        (noise.at(0).signed(), if range == WeightRange::Moderate { -3.0..0.0 } else { -14.0..12.0 });
    match noise.below(16) {
        0 => 0.0,
        1 | 2 => unit * precision.tiny() as f32,
        _ => (octaves.start + (octaves.end - octaves.start) * unit.abs()).exp2().copysign(unit) * size,
    }
}
