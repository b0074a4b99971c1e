//! Measures how far one tap is from the trusted run's, token by token.

use ndarray::aview1;

use super::{Activations, TokenPair};
use crate::step_tensor::tensor_with_row;
use crate::{Distance, KnownRow, Level, StepTensor, Values};

/// A row with fewer values than this tells its error only roughly.
const FEW_VALUES: usize = 16;

/// The tensors of one tap, in the trusted run and in the other.
pub struct TapPair<'a>([&'a [StepTensor]; 2]);

/// The errors of one tap.
#[derive(Clone)]
pub(super) struct TapErrors {
    /// Each token that both runs hold, with its relative error. A NaN or Inf in one run alone makes it infinite.
    pub errors: Vec<(TokenPair, f64)>,
    /// The RMS of each of those tokens in the trusted run.
    pub sizes: Vec<f64>,
    pub level: Level,
    pub values_compared: usize,
    /// All values of those tokens, of which a text dump has few.
    pub values: usize,
    /// The relative error that printing hides.
    pub resolution: f64,
    /// Whether a token has so few known values that they tell its error only roughly.
    pub is_rough: bool,
}

/// Sums over the values of one token that both runs know.
struct TokenSums {
    pair: TokenPair,
    distance: Distance,
    count: usize,
    /// That of all known values of the trusted run.
    mean_square: f64,
}

impl TokenSums {
    /// A difference counts only as far as it passes `slack`, which is what printing may have done.
    fn new(pair: TokenPair, [trusted, other]: &[KnownRow; 2], slack: f64) -> Self {
        let mut sums =
            Self { pair, distance: Distance::default(), count: 0, mean_square: trusted.mean_square() };
        if slack == 0.0 {
            let distance = Distance::between(aview1(&other.values), aview1(&trusted.values));
            if distance.squared_error.is_finite() {
                return Self { distance, count: trusted.values.len(), ..sums };
            }
        }
        // Only rows that are printed, or that hold NaN or infinity, are taken a value at a time.
        for (_, expected, got) in trusted.zip(other) {
            sums.count += 1;
            // Both runs may mask a logit, which is no error.
            if expected.is_finite() && got.is_finite() {
                let beyond = ((f64::from(got) - f64::from(expected)).abs() - slack).max(0.0);
                sums.distance +=
                    Distance { squared_error: beyond.powi(2), squared_size: f64::from(expected).powi(2) };
            } else if expected != got && !(expected.is_nan() && got.is_nan()) {
                sums.distance.squared_error = f64::INFINITY;
            }
        }
        sums
    }

    /// The relative error, if the token's mean square counts as no less than `least`.
    fn error(&self, least: f64) -> f64 {
        let Distance { squared_error, squared_size } = self.distance;
        let squared_size =
            squared_size.max(self.mean_square.max(least) * self.count as f64).max(f64::MIN_POSITIVE);
        let error = Distance { squared_error, squared_size }.relative();
        if squared_error.is_finite() { error.min(f64::MAX) } else { f64::INFINITY }
    }
}

impl<'a> TapPair<'a> {
    /// The tap `name` of both runs.
    pub fn new(runs: [&'a Activations; 2], name: &str) -> Self {
        Self(runs.map(|run| run.tensors(name)))
    }

    /// The tensors that hold a token, if both runs have one.
    pub fn tensors(&self, pair: TokenPair) -> Option<[&'a StepTensor; 2]> {
        Some([tensor_with_row(self.0[0], pair.rows[0])?, tensor_with_row(self.0[1], pair.rows[1])?])
    }

    /// A token's values, if both runs have them.
    pub fn rows(&self, pair: TokenPair) -> Option<[KnownRow; 2]> {
        self.tensors(pair).map(|tensors| [0, 1].map(|side| tensors[side].row(pair.rows[side])))
    }

    /// Whether both runs have a token, and any of its bits differ. Two types are compared by their values.
    pub(super) fn has_other_bits(&self, pair: TokenPair) -> bool {
        let Some(tensors) = self.tensors(pair) else { return false };
        let bytes = |side: usize| {
            let StepTensor { values: Values::Whole(precision, bytes), rows, width, .. } = tensors[side]
            else {
                return None;
            };
            let length = width * precision.size();
            Some((precision, &bytes[(pair.rows[side] - rows.start) * length..][..length]))
        };
        match bytes(0).zip(bytes(1)) {
            Some((first, second)) if first.0 == second.0 => first.1 != second.1,
            _ => self.rows(pair).is_some_and(|[first, second]| first.values != second.values),
        }
    }

    /// Whether one side is the other times about √width. With `has_parts`, it may be the width of one of equal parts.
    pub(super) fn differ_by_root_of_width(&self, pairs: &[TokenPair], has_parts: bool) -> bool {
        let rows = Vec::from_iter(pairs.iter().filter_map(|&pair| self.rows(pair)));
        let add = |[aa, bb, ab]: [f64; 3], (_, a, b): (usize, f32, f32)| {
            let (a, b) = (f64::from(a), f64::from(b));
            [aa + a * a, bb + b * b, ab + a * b]
        };
        let [aa, bb, ab] = rows.iter().flat_map(|[a, b]| a.zip(b)).fold([0.0; 3], add);
        let (square, width) = ((aa / bb).max(bb / aa), self.0[0].first().map_or(0, |tensor| tensor.width));
        let part = square.round() as usize;
        let is_root = (0.5..2.0).contains(&(square / width as f64))
            || has_parts && part > 1 && width.is_multiple_of(part);
        // Quantizing one table leaves the two this much alike.
        is_root && ab > 0.9 * (aa * bb).sqrt()
    }

    /// Fails with the two widths if they differ. Gives nothing if no value is known on both sides.
    pub(super) fn measure(&self, pairs: &[TokenPair]) -> Result<Option<TapErrors>, [usize; 2]> {
        let (mut tokens, mut values, mut slack) = (Vec::new(), 0, 0.0_f64);
        for (pair, [trusted, other]) in pairs.iter().filter_map(|&pair| Some((pair, self.tensors(pair)?))) {
            if trusted.width != other.width {
                return Err([trusted.width, other.width]);
            }
            let own_slack = trusted.resolution() + other.resolution();
            let sums = TokenSums::new(pair, &[trusted.row(pair.rows[0]), other.row(pair.rows[1])], own_slack);
            tokens.extend((sums.count > 0).then_some(sums));
            (values, slack) = (values + trusted.width, slack.max(own_slack));
        }
        let Some(first) = tokens.first() else { return Ok(None) };
        // A few values may all be small by chance, so such a token counts as no smaller than a usual one.
        let is_rough = slack > 0.0 || first.count < FEW_VALUES;
        let squares = || tokens.iter().map(|token| token.mean_square);
        let usual = if is_rough { Level::of(squares()).median.max(slack * slack) } else { 0.0 };
        let mut errors = Vec::from_iter(tokens.iter().map(|token| (token.pair, token.error(usual))));
        if slack > 0.0 {
            self.raise_to_error_of_sums(&mut errors, squares().fold(usual, f64::max).sqrt());
        }
        Ok(Some(TapErrors {
            level: Level::of(errors.iter().map(|token| token.1)),
            errors,
            sizes: squares().map(|square| square.max(usual).sqrt()).collect(),
            values_compared: tokens.iter().map(|token| token.count).sum(),
            values,
            resolution: if slack > 0.0 { slack / usual.sqrt() } else { 0.0 },
            is_rough,
        }))
    }

    /// The mean of one side's values for these tokens. Text gives it only for all tokens of a step.
    fn mean(&self, side: usize, tokens: &[(TokenPair, f64)]) -> Option<f64> {
        let first = self.tensors(tokens[0].0)?[side];
        let rows = || tokens.iter().map(|token| token.0.rows[side]);
        let row_sum = |&(pair, _): &(TokenPair, f64)| {
            let row = self.tensors(pair)?[side].row(pair.rows[side]);
            Some(row.values.into_iter().map(f64::from).sum::<f64>())
        };
        let sum = if first.values.is_printed() {
            rows().eq(first.rows.clone()).then(|| first.sum())
        } else {
            tokens.iter().map(row_sum).sum()
        };
        Some(sum? / (tokens.len() * first.width) as f64)
    }

    /// A printed sum also covers the values that are not printed, and the RMS error is at least the error of the mean.
    fn raise_to_error_of_sums(&self, errors: &mut [(TokenPair, f64)], size: f64) {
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
