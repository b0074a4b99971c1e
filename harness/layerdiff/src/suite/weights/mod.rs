//! Random weights in every format.

mod whole;

use layerdiff_core::{Affine, Bytes, Encoding, Fp8, Microscaled, Precision, Weight};
use layerdiff_cpu::fast::dequantize;

use super::seed::Seed;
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
    /// How many settings it is drawn in, such as sizes of group or tile times types of scale.
    pub fn variants(self) -> usize {
        match self {
            Self::Dense(_) | Self::Ggml(_) | Self::Mlx(_) => 1,
            Self::GlobalNvfp4 => 2,
            Self::Bnb4 => 4,
            _ => 9,
        }
    }

    /// The variant that published checkpoints have: groups of 64 or 128, or tiles of 128 by 128, with f16 scales.
    pub(crate) fn usual_variant(self) -> usize {
        usize::from(matches!(self, Self::Affine { .. }))
    }

    /// The values in a block, of which a row holds a whole number.
    pub(super) fn block_values(self, variant: usize) -> usize {
        match self {
            Self::Dense(_) | Self::Fp8 => 1,
            Self::Affine { .. } => Affine::GROUPS[variant % 3],
            Self::Ggml(format) => format.kind().block_values,
            Self::Mlx(mode) => mode.group(),
            // GPTQ's last group may be short, and a row of the others is whole groups.
            Self::Gptq { .. } => 32,
            Self::Awq | Self::Packed { .. } | Self::Int8 => whole::GROUPS[variant % 3].unwrap_or(1),
            Self::GlobalNvfp4 => 16,
            Self::Bnb4 => [64, 64, 64, 1][variant % 4],
        }
    }

    /// A random `(rows, columns)` matrix, with the columns rounded up to whole blocks.
    ///
    /// `variant` picks one of the format's [`variants`](Self::variants).
    ///
    /// # Panics
    /// If `rows` or `columns` is 0.
    pub fn draw(self, shape: (usize, usize), variant: usize, range: WeightRange, seed: u64) -> Weight {
        RandomMatrix { format: self, variant, range, seed: Seed(seed) }.draw(shape)
    }
}

/// The bytes of some weights, with a list for each part of their encoding, such as codes, scales and biases.
type Parts = Vec<Vec<u8>>;

/// Draws matrices of one format.
#[derive(Clone, Copy)]
pub(super) struct RandomMatrix {
    pub format: WeightFormat,
    pub variant: usize,
    pub range: WeightRange,
    pub seed: Seed,
}

impl RandomMatrix {
    pub fn draw(self, (rows, columns): (usize, usize)) -> Weight {
        if let Some(weight) = self.whole((rows, columns), false) {
            return weight;
        }
        let drawn = Vec::from_iter((0..rows.min(DRAWN_ROWS)).map(|row| self.row(columns, self.seed.at(row))));
        self.weight((rows, columns), &joined(drawn.iter().cycle().take(rows)))
    }

    /// A matrix of zero bytes, which takes next to no time.
    pub fn blank(self, (rows, columns): (usize, usize)) -> Weight {
        if let Some(weight) = self.whole((rows, columns), true) {
            return weight;
        }
        let block = Self { range: WeightRange::Any, ..self }.row(1, self.seed);
        let blocks = rows * columns.div_ceil(self.format.block_values(self.variant));
        self.encoded((rows, columns), |index| vec![0; blocks * block[index].len()].into(), true)
    }

    /// The type of the scales, for the formats that have a choice.
    fn scale_precision(self) -> Precision {
        Precision::ALL[(self.variant / 3 + 1) % 3]
    }

    fn row(self, columns: usize, seed: Seed) -> Parts {
        let block_values = self.format.block_values(self.variant);
        let blocks = |block: &dyn Fn(Seed) -> Parts| {
            let all = Vec::from_iter((0..columns.div_ceil(block_values)).map(|index| block(seed.at(index))));
            joined(all.iter())
        };
        // Any bytes are a block of these formats, so we draw until its values are in range, and need no layout.
        let any_bytes = |block: &dyn Fn(Seed) -> Parts| {
            blocks(&|seed| {
                let mut attempts = (0..).map(|attempt| block(seed.at(attempt)));
                attempts.find(|parts| self.is_in_range(parts)).expect("the attempts never end")
            })
        };
        match self.format {
            WeightFormat::Dense(stored) => {
                let value = |seed: Seed| match self.range {
                    WeightRange::Moderate => 0.3 * seed.signed(),
                    _ => self.scale(seed.at(0), 1.0, stored) * seed.signed(),
                };
                vec![stored.encode(&Vec::from_iter((0..columns).map(|column| value(seed.at(column)))))]
            }
            WeightFormat::Affine { bits } => blocks(&|seed| {
                let (levels, precision) = ((1 << bits) as f32, self.scale_precision());
                let scale = self.scale(seed.at(0), 2.0 / levels, precision);
                let bias = if seed.at(1).below(8) == 0 {
                    self.scale(seed.at(2), 1.0, precision)
                } else {
                    scale * levels * (0.2 * seed.at(2).signed() - 0.5)
                };
                let codes = seed.at(3).bytes(block_values * bits / 8);
                vec![codes, precision.encode(&[scale]), precision.encode(&[bias])]
            }),
            WeightFormat::Ggml(format) => any_bytes(&|seed| vec![seed.bytes(format.kind().block_bytes)]),
            WeightFormat::Mlx(mode) => {
                any_bytes(&|seed| vec![seed.at(0).bytes(block_values * mode.bits() / 8), seed.at(1).bytes(1)])
            }
            WeightFormat::Fp8 => {
                let is_nan = |code: u8| code & 0x7F == 0x7F && self.range != WeightRange::Any;
                vec![seed.bytes(columns).into_iter().map(|code| code - u8::from(is_nan(code))).collect()]
            }
            _ => unreachable!("the other formats are drawn whole"),
        }
    }

    /// The matrix that has these bytes.
    fn weight(self, shape: (usize, usize), parts: &Parts) -> Weight {
        self.encoded(shape, |index| guarded(&parts[index]), false)
    }

    /// `part` gives each part of the encoding. FP8's scales belong to no single row, so they are drawn here.
    fn encoded(
        self,
        (rows, columns): (usize, usize),
        part: impl Fn(usize) -> Bytes,
        is_blank: bool,
    ) -> Weight {
        let (group, precision) = (self.format.block_values(self.variant), self.scale_precision());
        let codes = part(0);
        let encoding = match self.format {
            WeightFormat::Dense(stored) => Encoding::Dense(stored, codes),
            WeightFormat::Affine { bits } => {
                Encoding::Affine(Affine { bits, group, codes, scales: part(1), biases: part(2), precision })
            }
            WeightFormat::Ggml(format) => Encoding::Ggml(format, codes),
            WeightFormat::Mlx(mode) => Encoding::Microscaled(Microscaled { mode, codes, scales: part(1) }),
            WeightFormat::Fp8 => {
                let (tile_rows, tile_columns) = [(128, 128), (3, 24), (1, 8)][self.variant % 3];
                let seeds = (0..rows.div_ceil(tile_rows)).flat_map(|row| {
                    (0..columns.div_ceil(tile_columns))
                        .map(move |column| self.seed.at(row).at(usize::MAX - 1 - column))
                });
                let scales = if is_blank {
                    let tiles = rows.div_ceil(tile_rows) * columns.div_ceil(tile_columns);
                    vec![0; tiles * precision.encode(&[0.0]).len()].into()
                } else {
                    let scales = Vec::from_iter(seeds.map(|seed| self.scale(seed, 1.0 / 256.0, precision)));
                    guarded(&precision.encode(&scales))
                };
                Encoding::Fp8(Fp8 { codes, tile_rows, tile_columns, rows_above: 0, scales, precision })
            }
            _ => unreachable!("the other formats are drawn whole"),
        };
        Weight::new("drawn", rows, columns.next_multiple_of(group), encoding)
            .expect("the bytes fit the shape")
    }

    fn is_in_range(self, block: &Parts) -> bool {
        let sizes = match self.range {
            WeightRange::Moderate => 2e-4..2.0,
            WeightRange::Finite => 0.0..1e30,
            WeightRange::Any => return true,
        };
        // As bits, NaN is the largest magnitude.
        let largest =
            dequantize(&self.weight((1, 1), block)).fold(0, |max, value| max.max(value.abs().to_bits()));
        sizes.contains(&f32::from_bits(largest))
    }

    /// A scale of either sign that is mostly a little under `size`, but now and then subnormal or zero.
    fn scale(self, seed: Seed, size: f32, precision: Precision) -> f32 {
        let octaves = if self.range == WeightRange::Moderate { -3.0..0.0 } else { -14.0..12.0 };
        let unit = seed.at(0).signed();
        match seed.below(16) {
            0 => 0.0,
            1 | 2 => unit * precision.tiny() as f32,
            _ => (octaves.start + (octaves.end - octaves.start) * unit.abs()).exp2().copysign(unit) * size,
        }
    }
}

/// Each part of all `pieces`, one after another.
fn joined<'a>(pieces: impl Iterator<Item = &'a Parts>) -> Parts {
    let mut parts = Vec::new();
    for piece in pieces {
        parts.resize(piece.len(), Vec::new());
        parts.iter_mut().zip(piece).for_each(|(part, bytes)| part.extend(bytes));
    }
    parts
}
