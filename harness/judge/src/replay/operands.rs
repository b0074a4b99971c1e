//! An op with its inputs over a whole run, and how that is cut into pieces.

use layerdiff_core::{Allow, Op, Precision, Rounding, Row, Timeline};
use layerdiff_cpu::fast::{apply, rough_product};
use ndarray::{ArcArray2, Array2, s};

use crate::arrays::{finite_rows, narrow_rows, widen_rows};
use crate::ops::{self, Piece};

/// The rows of a piece. They are enough to pay for decoding the weights.
const PIECE_ROWS: usize = 288;

/// Values that are few enough for several arrays of them to stay in the processor's cache.
const CACHED_VALUES: usize = 1 << 13;

/// An op and its inputs over a whole run, in standard layout. A row that is not known holds NaN.
#[derive(Clone)]
pub(crate) struct Operands<'a> {
    pub op: &'a Op,
    pub inputs: Vec<ArcArray2<f32>>,
    /// Values in a row of the output.
    pub width: usize,
    pub timeline: &'a Timeline,
    /// The finest type that any step is held to.
    pub precision: Precision,
    /// The type of each step, where some are coarser than that.
    pub by_step: &'a [Precision],
    pub allow: Allow,
}

impl<'a> Operands<'a> {
    /// The rows whose inputs are all known and finite.
    pub fn replayable(&self) -> Vec<Row> {
        let finite: Vec<Vec<bool>> = self.inputs.iter().map(|x| finite_rows(x)).collect();
        let is_finite = |row: &&Row| finite.iter().all(|x| x[row.index]);
        if !self.op.has_history() {
            return self.timeline.rows.iter().filter(is_finite).copied().collect();
        }
        // Healthy engines mask by adding or multiplying, so one bad key may spoil every query of a step.
        let is_sound =
            |row: &&usize| (0..finite.len()).all(|x| finite[x][**row] || !self.op.looks_back_at(x));
        let sound = self.timeline.histories.iter().map(|history| history.iter().take_while(is_sound).count());
        let sound = Vec::from_iter(sound);
        let is_replayable = |row: &&Row| is_finite(row) && sound.get(row.sequence) >= Some(&row.step_end());
        self.timeline.rows.iter().filter(is_replayable).copied().collect()
    }

    /// The type that a step is held to.
    pub fn precision_in(&self, step: usize) -> Precision {
        self.by_step.get(step).map_or(self.precision, |&own| own.max(self.precision))
    }

    /// The coarsest type of any step.
    pub fn coarsest(&self) -> Precision {
        self.by_step.iter().copied().fold(self.precision, Precision::max)
    }

    /// The declared roundings, and the casts that need no declaring: a 16-bit engine casts an input that was recorded in a
    /// finer type, and it casts its cache when it changes type between steps.
    pub fn with_cast(&self) -> Allow {
        let mut allow = self.allow;
        for (precision, inputs, cache) in [
            (Precision::F16, Rounding::F16Activations, Rounding::F16Cache),
            (Precision::Bf16, Rounding::Bf16Activations, Rounding::Bf16Cache),
        ] {
            let mut rows = self.timeline.rows.iter();
            let Some(last) = rows.rfind(|row| self.precision_in(row.step) == precision) else { continue };
            // An engine may take another path, with other types, for its widest and its narrowest steps.
            let own = || self.timeline.rows.iter().filter(|row| self.precision_in(row.step) == precision);
            let ends = [own().min_by_key(|row| row.step_width), own().max_by_key(|row| row.step_width)];
            let is_finer = |x: &ArcArray2<f32>| {
                let mut values = ends.into_iter().flatten().chain([last]).flat_map(|row| x.row(row.index));
                values.any(|&x| x.is_finite() && precision.round(x) != x)
            };
            if self.inputs.iter().any(is_finer) {
                // An engine that mixes the two 16-bit types is held to bf16, and may cast to f16.
                allow = allow.with(inputs).with(Rounding::F16Activations);
            }
            if rows.any(|earlier| self.precision_in(earlier.step) != precision) {
                allow = allow.with(cache);
            }
        }
        allow
    }

    /// Pieces that cover `rows`, which must be replayable and in order.
    pub fn pieces<'r>(&'r self, rows: &'r [Row]) -> impl Iterator<Item = Piece<'a>> + 'r {
        self.split(rows).into_iter().map(|rows| self.piece(&rows))
    }

    /// Splits `rows` into runs that have one type and see one history, and that are each worth a thread. The runs are in
    /// the order of their first rows, and those of sequences that take turns overlap.
    pub fn split(&self, rows: &[Row]) -> Vec<Vec<Row>> {
        // Each piece of a recurrent op would start again from position 0.
        let most = if self.op.is_recurrent() {
            rows.len().max(1)
        } else {
            (ops::rules(self.op).piece_values / self.width).max(PIECE_ROWS)
        };
        let (mut rows, looks_back) = (rows.to_vec(), self.op.has_history());
        let sequence = |row: &Row| if looks_back { row.sequence } else { 0 };
        rows.sort_by_key(sequence);
        let are_alike = |a: &Row, b: &Row| {
            self.precision_in(a.step) == self.precision_in(b.step) && sequence(a) == sequence(b)
        };
        let runs = rows
            .chunk_by(are_alike)
            .flat_map(|rows| rows.chunks(rows.len().div_ceil(rows.len().div_ceil(most))));
        let mut runs = Vec::from_iter(runs.map(<[Row]>::to_vec));
        runs.sort_by_key(|rows| rows[0].index);
        runs
    }

    /// How many rows of a piece to replay at once, if they need not be together.
    pub fn rows_at_once(&self) -> usize {
        let shares_work = ops::rules(self.op).has_matrix() || self.op.has_history();
        if shares_work { usize::MAX } else { CACHED_VALUES.div_ceil(self.width) }
    }

    /// The piece of `rows`, which must lie in one of the runs that [`Self::split`] gives.
    pub fn piece(&self, rows: &[Row]) -> Piece<'a> {
        let last = rows.last().filter(|_| self.op.has_history());
        let earlier = last.and_then(|last| self.timeline.history_of(last)).unwrap_or_default();
        let history = Vec::from_iter(earlier.iter().map(|&row| self.timeline.rows[row]));
        let inputs = self.inputs.iter().enumerate().map(|(input, values)| {
            widen_rows(values, if self.op.looks_back_at(input) { &history } else { rows })
        });

        let (inputs, noise) = (inputs.collect(), vec![None; self.inputs.len()]);
        Piece {
            op: self.op,
            rows: rows.to_vec(),
            history,
            inputs,
            noise,
            weights: None,
            whole_input: self.inputs.first().cloned(),
            precision: rows.first().map_or(self.precision, |row| self.precision_in(row.step)),
            allow: self.allow,
        }
    }

    /// An output over the whole run, from `compute` on each piece of `rows`. Other rows hold NaN.
    pub fn assemble(&self, rows: &[Row], mut compute: impl FnMut(Piece<'a>) -> Array2<f64>) -> Array2<f32> {
        let mut output = Array2::from_elem((self.timeline.rows.len(), self.width), f32::NAN);
        for piece in self.pieces(rows) {
            let rows = piece.rows.clone();
            narrow_rows(&compute(piece), &rows, &mut output);
        }
        output
    }

    /// For an op that multiplies by matrices, the same to two or three digits, and without any bias.
    pub fn replay_roughly(&self, rows: &[Row]) -> Array2<f32> {
        let mut output = rough_product(self.op, &Vec::from_iter(self.inputs.iter().map(|x| x.view())));
        let mut is_wanted = vec![false; output.nrows()];
        rows.iter().for_each(|row| is_wanted[row.index] = true);
        output
            .outer_iter_mut()
            .zip(is_wanted)
            .filter(|(_, is_wanted)| !is_wanted)
            .for_each(|(mut row, _)| row.fill(f32::NAN));
        output
    }

    /// An output over the whole run from the tuned kernels, without widening the inputs.
    pub fn replay_fast(&self, rows: &[Row]) -> Array2<f32> {
        let is_plain = self.op.as_rope().is_none() || rows.iter().all(Row::is_plain);
        if self.op.has_history() || self.op.depends_on_step() || !is_plain {
            return self.assemble(rows, |piece| piece.replay_fast());
        }
        let mut output = Array2::from_elem((self.timeline.rows.len(), self.width), f32::NAN);
        let reads_position = self.op.reads_position();
        for run in
            rows.chunk_by(|a, b| a.index + 1 == b.index && (!reads_position || a.position + 1 == b.position))
        {
            let (span, tokens) =
                (s![run[0].index..run[0].index + run.len(), ..], run.iter().map(|row| row.token));
            let inputs = Vec::from_iter(self.inputs.iter().map(|x| x.slice(span)));
            apply(self.op, &Vec::from_iter(tokens), run[0].position, &inputs, output.slice_mut(span));
        }
        output
    }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{
        Allow, Attention, Encoding, GatedDelta, GeneralAttention, Matmul, Op, Precision, Schedule, Timeline,
        Weight,
    };
    use ndarray::{ArcArray2, Zip};

    use super::Operands;
    use crate::ops::{Effort, PreparedMatmul};

    /// A screen that were wider than the scale anywhere could pass a wrong op.
    #[test]
    fn no_screen_is_wider_than_its_scale() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..120 {
            let (precision, tokens, size) =
                (Precision::ALL[round % 3], rng.usize(1..70), 4_f32.powi(rng.i32(-3..2)));
            let timeline = Timeline::new(&Schedule::consecutive([&vec![0; tokens][..]]));
            // Repeated tokens make the terms of attention's scale cancel.
            let period = if round % 4 == 0 { 1 } else { tokens };
            let mut random = |rows: usize, columns: usize| {
                let values =
                    ArcArray2::from_shape_simple_fn((rows, columns), || size * (4.0 * rng.f32() - 2.0));
                ArcArray2::from_shape_fn((rows, columns), |(row, column)| {
                    precision.round(values[[row % period, column]])
                })
            };
            let (window, soft_cap) = ((round % 5 == 0).then_some(9), (round % 7 == 0).then_some(5.0));
            let attention = Op::Attention(Attention {
                heads: 4,
                kv_heads: 2,
                head_dim: 16,
                scale: 0.25,
                window,
                soft_cap,
            });
            let general = Op::GeneralAttention(GeneralAttention {
                head_dim: 8,
                chunk: (round % 2 == 0).then_some(20),
                sinks: Some([-3.0, 0.1, 1.0, 7.0].into()),
                slopes: (round % 4 < 2).then(|| [0.7, 0.25, 0.01, 0.0].into()),
                distances: Some(3),
                ..attention.as_attention().unwrap()
            });
            let bytes = precision.encode(random(64, 64).as_slice().unwrap()).into();
            let weight = Weight::new("w", 64, 64, Encoding::Dense(precision, bytes)).unwrap();
            let matmul = Op::Matmul(Matmul { weight, bias: None });
            let (rate, bias) = ([1e-3, 0.05, 1.0, 9.0].into(), [0.5; 4].into());
            let delta = Op::GatedDelta(GatedDelta { key_heads: 2, key_dim: 12, value_dim: 16, rate, bias });
            for (op, widths) in [
                (&attention, &[64, 32, 32][..]),
                (&general, &[32, 16, 32, 12]),
                (&matmul, &[64]),
                (&delta, &[112, 4, 4]),
            ] {
                let inputs = widths.iter().map(|&width| random(tokens, width)).collect();
                let operands = Operands {
                    by_step: &[],
                    op,
                    inputs,
                    width: 64,
                    timeline: &timeline,
                    precision,
                    allow: Allow::default(),
                };
                let piece = operands.piece(&timeline.rows);
                let expect = crate::ops::rules(op).expect;
                let plain = expect(&piece, Effort::Plain);
                let screen = if let Op::Matmul(op) = op {
                    let got = plain.value.mapv(|y| precision.round(y as f32 + 1e-6 * size * size));
                    PreparedMatmul::new(op, &piece, Effort::Screen).expect(0..64, Some(got.view()))
                } else {
                    expect(&piece, Effort::Screen)
                };
                assert!(screen.bias <= plain.bias && screen.shared <= plain.shared);
                Zip::from(&screen.value)
                    .and(&screen.variance)
                    .and(&plain.value)
                    .and(&plain.variance)
                    .for_each(|tuned, bound, y, variance| {
                        assert!(
                            (tuned - y).abs() <= 2.0 * variance.sqrt(),
                            "{round} {}: {tuned:e} {y:e}",
                            op.name()
                        );
                        // Results that differ in their last bits may lie on either side of a power of two, where an ulp doubles.
                        let jump = (precision.half_ulp(*tuned).powi(2)
                            - precision.half_ulp(y * (1.0 - 1e-12)).powi(2))
                        .max(0.0);
                        assert!(
                            *bound <= 1.01 * variance + jump,
                            "{round} {}: {bound} {variance}",
                            op.name()
                        );
                    });
            }
        }
    }
}
