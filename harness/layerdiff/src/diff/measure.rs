//! How far one tap is from the trusted run's, token by token.

use layerdiff_cpu::simd::reduce;
use layerdiff_trace::{Distance, KnownRow, Level, StepTensor};
use ndarray::aview1;

use super::align::Pair;

const FEW_VALUES: usize = 16;

/// One tap, in the runs that are compared.
pub(super) struct Sides(pub [Vec<StepTensor>; 2]);

pub(super) struct Measured {
    /// Each token that both hold, with its relative error. A NaN or Inf on one side alone is infinite.
    pub errors: Vec<(Pair, f64)>,
    /// The RMS of each of those tokens in the trusted run.
    pub sizes: Vec<f64>,
    pub level: Level,
    /// Values compared, and values that those tokens have.
    pub compared: usize,
    pub of: usize,
    /// The relative error that printing hides.
    pub resolution: f64,
    /// Whether a token has so few known values that they tell its error only roughly.
    pub is_rough: bool,
}

/// Each column that both rows know, with the trusted value and the other.
pub(super) fn common<'a>(
    [trusted, other]: &'a [KnownRow; 2],
) -> impl Iterator<Item = (usize, f32, f32)> + 'a {
    let fewer = if trusted.columns.is_some() { trusted } else { other };
    fewer.entries().filter_map(|(column, _)| Some((column, trusted.get(column)?, other.get(column)?)))
}

pub(super) fn mean_square(row: &KnownRow) -> f64 {
    let square = |value: f32| if value.is_finite() { f64::from(value).powi(2) } else { 0.0 };
    reduce(&row.values, 0.0, square, |sum, square| sum + square) / row.values.len().max(1) as f64
}

impl Sides {
    /// The latest record of a token on each side. Only a cache holds a token more than once.
    pub fn tensors(&self, pair: Pair) -> Option<[&StepTensor; 2]> {
        let find = |side: usize| {
            let (tensors, row) = (&self.0[side], pair.rows[side]);
            let started = &tensors[..tensors.partition_point(|tensor| tensor.rows.start <= row)];
            started.last().filter(|tensor| tensor.rows.contains(&row))
        };
        Some([find(0)?, find(1)?])
    }

    pub fn rows(&self, pair: Pair) -> Option<[KnownRow; 2]> {
        self.tensors(pair).map(|tensors| [0, 1].map(|side| tensors[side].row(pair.rows[side])))
    }

    /// Whether one side is the other times about √width. With `has_parts`, it may be the width of one of equal parts.
    pub fn differ_by_root_of_width(&self, pairs: &[Pair], has_parts: bool) -> bool {
        let rows = Vec::from_iter(pairs.iter().filter_map(|&pair| self.rows(pair)));
        let add = |[aa, bb, ab]: [f64; 3], (_, a, b): (usize, f32, f32)| {
            let (a, b) = (f64::from(a), f64::from(b));
            [aa + a * a, bb + b * b, ab + a * b]
        };
        let [aa, bb, ab] = rows.iter().flat_map(common).fold([0.0; 3], add);
        let (square, width) = ((aa / bb).max(bb / aa), self.0[0].first().map_or(0, |tensor| tensor.width));
        let part = square.round() as usize;
        let is_root = (0.5..2.0).contains(&(square / width as f64))
            || has_parts && part > 1 && width.is_multiple_of(part);
        // Quantizing one table leaves the two this much alike.
        is_root && ab > 0.9 * (aa * bb).sqrt()
    }

    /// Fails with the two widths if they differ. Gives nothing if no value is known on both sides.
    pub fn measure(&self, pairs: &[Pair]) -> Result<Option<Measured>, [usize; 2]> {
        let (mut tokens, mut of, mut slack) = (Vec::new(), 0, 0.0_f64);
        for (pair, tensors) in pairs.iter().filter_map(|&pair| Some((pair, self.tensors(pair)?))) {
            if tensors[0].width != tensors[1].width {
                return Err(tensors.map(|tensor| tensor.width));
            }
            let rows = [0, 1].map(|side| tensors[side].row(pair.rows[side]));
            let hidden = tensors[0].resolution() + tensors[1].resolution();
            let whole =
                (hidden == 0.0).then(|| Distance::between(aview1(&rows[1].values), aview1(&rows[0].values)));
            let whole = whole.filter(|distance| distance.squared_error.is_finite());
            let (mut distance, mut count) =
                whole.map_or_else(Default::default, |whole| (whole, tensors[0].width));
            // Only rows that are printed, or that hold NaN or infinity, are taken a value at a time.
            for (_, expected, got) in common(&rows).take_while(|_| whole.is_none()) {
                count += 1;
                if expected.is_finite() && got.is_finite() {
                    let beyond = ((f64::from(got) - f64::from(expected)).abs() - hidden).max(0.0);
                    distance +=
                        Distance { squared_error: beyond.powi(2), squared_size: f64::from(expected).powi(2) };
                } else if expected != got && !(expected.is_nan() && got.is_nan()) {
                    distance.squared_error = f64::INFINITY;
                }
            }
            (of, slack) = (of + tensors[0].width, slack.max(hidden));
            if count > 0 {
                tokens.push((pair, distance, mean_square(&rows[0]), count));
            }
        }
        if tokens.is_empty() {
            return Ok(None);
        }
        // A few values may all be small by chance, so such a token counts as no smaller than a usual one.
        let is_few = slack > 0.0 || tokens[0].3 < FEW_VALUES;
        let usual = if is_few {
            Level::of(tokens.iter().map(|token| token.2)).median.max(slack * slack)
        } else {
            0.0
        };
        let relative = |&(pair, distance, own, count): &(Pair, Distance, f64, usize)| {
            let size = distance.squared_size.max(own.max(usual) * count as f64).max(f64::MIN_POSITIVE);
            (
                pair,
                if distance.squared_error.is_finite() {
                    Distance { squared_size: size, ..distance }.relative().min(f64::MAX)
                } else {
                    f64::INFINITY
                },
            )
        };
        let mut errors: Vec<(Pair, f64)> = tokens.iter().map(relative).collect();
        if slack > 0.0 {
            self.add_sums(&mut errors, tokens.iter().map(|token| token.2).fold(usual, f64::max).sqrt());
        }
        Ok(Some(Measured {
            level: Level::of(errors.iter().map(|token| token.1)),
            sizes: tokens.iter().map(|token| token.2.max(usual).sqrt()).collect(),
            compared: tokens.iter().map(|token| token.3).sum(),
            resolution: if slack > 0.0 { slack / usual.sqrt() } else { 0.0 },
            errors,
            of,
            is_rough: is_few,
        }))
    }

    /// The mean of one side's values for these tokens. Text gives it only for all tokens of a step.
    fn mean(&self, side: usize, tokens: &[(Pair, f64)]) -> Option<f64> {
        let first = self.tensors(tokens[0].0)?[side];
        let rows = || tokens.iter().map(|token| token.0.rows[side]);
        let row_sum = |&(pair, _): &(Pair, f64)| {
            Some(
                self.tensors(pair)?[side].row(pair.rows[side]).values.into_iter().map(f64::from).sum::<f64>(),
            )
        };
        let sum = if first.values.is_printed() {
            rows().eq(first.rows.clone()).then(|| first.sum())
        } else {
            tokens.iter().map(row_sum).sum()
        };
        Some(sum? / (tokens.len() * first.width) as f64)
    }

    /// A sum sees the values that are not printed. The RMS error is at least the error of the mean.
    fn add_sums(&self, errors: &mut [(Pair, f64)], size: f64) {
        let printed_steps = |pair| {
            self.tensors(pair)
                .map(|tensors| tensors.map(|tensor| tensor.values.is_printed().then_some(tensor.step)))
        };
        for step in errors.chunk_by_mut(|a, b| printed_steps(a.0) == printed_steps(b.0)) {
            let [Some(expected), Some(got)] = [0, 1].map(|side| self.mean(side, step)) else { continue };
            let least = match (expected.is_finite(), got.is_finite()) {
                // The printers add in f32, one value after another.
                (true, true) => ((got - expected).abs() - 1e-3 * expected.abs()) / size.max(expected.abs()),
                (false, false) => 0.0,
                _ if step.iter().any(|token| token.1.is_infinite()) => 0.0,
                _ => f64::INFINITY,
            };
            if step.iter().all(|token| token.1 < least) {
                step.iter_mut().for_each(|token| token.1 = least);
            }
        }
    }
}
