//! Holds an engine's log-probabilities against the log-softmax of its logits.
//!
//! A sampler may change the logits on the way, by a temperature, a mask or a penalty. No trace says so, and
//! [`sampler_change`] recognises it from the values.

use std::collections::BTreeSet;

use layerdiff_core::{Precision, Row, Timeline};
use layerdiff_cpu::parallel;
use layerdiff_report::wording::{count, number, numbered};
use layerdiff_report::{Fault, Gap, Observed, WorstElement};
use layerdiff_trace::precision::shown_by;
use layerdiff_trace::{StepTensor, Trace};

use crate::findings::Findings;
use crate::reference_logits::LogitsRow;
use crate::stats::{Z_LIMIT, rms_limit};

/// The roundoff of f32, in which engines sum.
const E: f64 = f32::EPSILON as f64 / 2.0;

/// Engines mask with −∞, or with a number below this.
const MASK: f32 = -9000.0;

/// A tap with a value for each token of the vocabulary, which is read a row at a time.
pub struct VocabularyTap {
    tensors: Vec<(StepTensor, Precision)>,
    width: usize,
}

impl VocabularyTap {
    /// The whole tensors of any of the taps `names` that have `width` columns, and perhaps padding after those.
    pub fn new<'a>(trace: &Trace, names: impl IntoIterator<Item = &'a str>, width: usize) -> Self {
        let mut tensors = Vec::new();
        for name in names {
            let stored = Vec::from_iter(trace.stored(name));
            for tensor in
                trace.tensors(name).into_iter().filter(|it| it.width >= width && !it.values.is_printed())
            {
                let Ok(at) = stored.binary_search_by_key(&tensor.step, |(step, _)| *step) else { continue };
                // A row that is mostly masked does not show its type.
                let shown = shown_by(stored[at].1).unwrap_or(Precision::Bf16);
                tensors.extend(stored[at].1.precision().map(|own| (tensor, own.max(shown))));
            }
        }
        Self { tensors, width }
    }

    /// The rows of the run that it has.
    pub fn rows(&self) -> BTreeSet<usize> {
        self.tensors.iter().flat_map(|(tensor, _)| tensor.rows.clone()).collect()
    }

    /// A row of the run, with the type that its values show.
    pub fn row(&self, row: usize) -> Option<(Vec<f32>, Precision)> {
        let (tensor, precision) = self.tensors.iter().find(|(tensor, _)| tensor.rows.contains(&row))?;
        Some((tensor.row(row).values[..self.width].to_vec(), *precision))
    }
}

/// The logarithm of the sum of the exponentials of `values`.
fn log_sum_exp(values: &[f32]) -> f64 {
    let largest = f64::from(values.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    largest + values.iter().map(|&x| (f64::from(x) - largest).exp()).sum::<f64>().ln()
}

/// The log-softmax of one row of recorded logits, with its error scale.
struct Expected {
    logits: Vec<f32>,
    largest: f64,
    log_sum: f64,
    /// The types of the logits and of the result.
    types: [Precision; 2],
    /// The variance of what is subtracted from all logits. MLX rounds `log_sum`, and PyTorch the sum and its logarithm.
    shared: f64,
}

impl Expected {
    fn new((logits, given): (Vec<f32>, Precision), precision: Precision) -> Option<Self> {
        let (log_sum, largest) =
            (log_sum_exp(&logits), f64::from(logits.iter().copied().fold(f32::MIN, f32::max)));
        let (terms, h) = (logits.len() as f64, |x| precision.half_ulp(x).powi(2));
        let of_sum =
            E * E * (terms / 2.0 + (terms / 8.0).powi(2) + 64.0) + 2.0 * precision.unit_roundoff().powi(2);
        let shared = h(log_sum) + 2.0 * h(log_sum - largest) + of_sum;
        log_sum.is_finite().then_some(Self { logits, largest, log_sum, types: [given, precision], shared })
    }

    fn value(&self, column: usize) -> f64 {
        f64::from(self.logits[column]) - self.log_sum
    }

    /// The engine may have had the logits before the rounding that the trace shows.
    fn scale(&self, column: usize) -> f64 {
        let (x, [given, own]) = (f64::from(self.logits[column]), self.types);
        let ulps = [
            given.half_ulp(x),
            given.half_ulp(self.largest),
            own.half_ulp(x - self.largest),
            own.half_ulp(x - self.log_sum),
        ];
        (ulps.iter().map(|h| h * h).sum::<f64>() + self.shared).sqrt()
    }

    /// The column of `got` that is furthest from `expected` with its `|z|`, and whether the whole row is within rounding.
    fn compare(&self, got: &[f32], expected: impl Fn(usize) -> (f64, f64)) -> (usize, f64, bool) {
        /// A row's errors may all stem from this few roundings.
        const SOURCES: usize = 16;
        let (mut worst, mut z2) = ((0, 0.0), 0.0);
        for (column, &got) in got.iter().enumerate() {
            let (value, scale) = expected(column);
            let z = match ((f64::from(got) - value) / scale).abs() {
                _ if got == self.types[1].round(value as f32) => 0.0,
                z if z.is_nan() => f64::INFINITY,
                z => z,
            };
            (worst, z2) = (if z > worst.1 { (column, z) } else { worst }, z2 + z * z);
        }
        (worst.0, worst.1, worst.1 <= Z_LIMIT && z2 <= rms_limit(SOURCES).powi(2) * got.len() as f64)
    }

    /// Whether `got` is `factor` times the right row plus `offset`.
    fn fits(&self, got: &[f32], factor: f64, offset: f64) -> bool {
        self.compare(got, |column| (factor * self.value(column) + offset, factor.abs() * self.scale(column)))
            .2
    }

    /// Whether the probabilities of `got` sum to 1. That holds to its own type, however coarse the logits are.
    fn is_normalised(&self, got: &[f32]) -> bool {
        log_sum_exp(got).abs() <= Z_LIMIT * self.shared.sqrt()
    }

    fn is_right(&self, got: &[f32]) -> bool {
        self.fits(got, 1.0, 0.0) && self.is_normalised(got)
    }
}

/// The fault, if the probabilities in some rows of `logprobs` do not sum to 1. That takes no recorded logits.
///
/// An engine may round what it subtracts, so a row in question is given the size of that from the `reference`'s logits.
pub fn unnormalised(
    tap: &str,
    timeline: &Timeline,
    logprobs: &VocabularyTap,
    reference: impl FnOnce(&[usize]) -> Vec<Option<Vec<f32>>>,
) -> Option<Fault> {
    const MAX_ROWS: usize = 32;
    let is_off = |row: usize, logits: Option<Vec<f32>>| {
        let (got, precision) = logprobs.row(row)?;
        // A sampler may drop tokens after it has normalised.
        let is_cut = got.iter().any(|&y| y < MASK) && log_sum_exp(&got) < 0.0;
        let expected = Expected::new((logits.unwrap_or_else(|| got.clone()), precision), precision);
        (!is_cut && !expected.is_some_and(|it| it.is_normalised(&got)))
            .then(|| (row, log_sum_exp(&got), precision))
    };
    let open = parallel::map(logprobs.rows(), |row| Some(is_off(row, None)?.0));
    let open = Vec::from_iter(open.into_iter().flatten().take(MAX_ROWS));
    open.first()?;
    let wrong = open.iter().zip(reference(&open)).filter_map(|(&row, logits)| is_off(row, Some(logits?)));
    let wrong = Vec::from_iter(wrong);
    let (&(first, sum, precision), rows) = (wrong.first()?, wrong.iter().map(|it| timeline.rows[it.0]));
    let text = format!("the probabilities of the first wrong row sum to {}", number(sum.exp()));
    Some(Fault {
        op: "log_softmax".to_owned(),
        step: timeline.rows[first].step,
        sequence: timeline.rows[first].named_sequence(),
        position: timeline.rows[first].position,
        steps: BTreeSet::from_iter(rows.clone().map(|row| row.step)).len(),
        precision,
        pattern: numbered("position", rows.map(|row| row.position).collect()),
        observed: vec![Observed::new("logprobs-formula", text)],
        ..Fault::at(tap)
    })
}

/// Judges the rows of `logprobs` for which the trace has `logits`. `tap` is the engine's name for it.
pub fn judge_logprobs(
    tap: &str,
    timeline: &Timeline,
    logits: &VocabularyTap,
    logprobs: &VocabularyTap,
) -> Findings {
    let pair = |row: usize, source: usize| {
        let (got, precision) = logprobs.row(row)?;
        Some((got, Expected::new(logits.row(source)?, precision)?))
    };
    let judge = |index: usize| {
        let (row, (got, expected)) = (timeline.rows[index], pair(index, index)?);
        let is_right = expected.is_right(&got);
        let change = || {
            let rounding = |column| expected.scale(column).powi(2);
            changed_by_sampler(&expected.logits, &got, rounding, &timeline.rows[..=index]).filter(|change| {
                // An engine may also drop tokens after it has normalised.
                expected.is_normalised(&got) || change.temperature.is_none() && change.kept.is_some()
            })
        };
        Some((row, is_right, (!is_right).then(change).flatten()))
    };
    let rows = Vec::from_iter(logprobs.rows().intersection(&logits.rows()).copied());
    let judged = Vec::from_iter(parallel::map(rows.iter().copied(), judge).into_iter().flatten());
    let steps = BTreeSet::from_iter(judged.iter().map(|(row, ..)| row.step));
    let mut findings = Findings { judged: steps.len(), steps, ..Findings::default() };
    if judged.len() < rows.len() {
        findings.gaps.push(Gap::at(
            tap,
            "the logits that it is computed from are not finite; check the ops before it",
        ));
    }
    findings.gaps.extend(judged.iter().find_map(|(.., change)| Some(change.as_ref()?.gap(tap))));

    let wrong = judged.iter().filter(|(_, is_right, change)| !is_right && change.is_none());
    let wrong = Vec::from_iter(wrong.map(|(row, ..)| *row));
    let Some((first, (got, expected))) =
        wrong.first().and_then(|row| Some((row, pair(row.index, row.index)?)))
    else {
        return findings;
    };
    let (column, ratio, _) =
        expected.compare(&got, |column| (expected.value(column), expected.scale(column)));
    let (step, position) = (first.step, first.position);
    let observed = in_each_row(&wrong, &pair).or_else(|| of_other_rows(&wrong, timeline, &pair));
    findings.faults.push(Fault {
        op: "log_softmax".to_owned(),
        step,
        sequence: first.named_sequence(),
        position,
        steps: wrong.chunk_by(|a, b| a.step == b.step).count(),
        precision: expected.types[0].max(expected.types[1]),
        worst: Some(WorstElement {
            step,
            position,
            column,
            got: got[column],
            expected: expected.value(column),
            ratio,
        }),
        pattern: format!(
            "{} of {}: {}",
            wrong.len(),
            count(judged.len(), "token"),
            numbered("position", wrong.iter().map(|row| row.position).collect())
        ),
        observed: Vec::from_iter(observed),
        ..Fault::at(tap)
    });
    findings
}

/// Gives the engine's values on one row, with what the logits of another row lead to.
type Pair<'a> = &'a dyn Fn(usize, usize) -> Option<(Vec<f32>, Expected)>;

/// What all `wrong` rows are, if that follows from their own logits.
fn in_each_row(wrong: &[Row], pair: Pair) -> Option<Observed> {
    let all = |holds: &dyn Fn(&[f32], &Expected) -> bool| {
        wrong
            .iter()
            .all(|row| pair(row.index, row.index).is_some_and(|(got, expected)| holds(&got, &expected)))
    };
    let are_probabilities = |got: &[f32], expected: &Expected| {
        let (tiny, p) = (expected.types[1].tiny(), |column| expected.value(column).exp());
        expected.compare(got, |column| (p(column), p(column) * expected.scale(column) + tiny)).2
    };
    let first_sum = log_sum_exp(&pair(wrong[0].index, wrong[0].index)?.0).exp();
    let text = if all(&|got, expected| expected.fits(got, 1.0, expected.log_sum)) {
        "they are the logits themselves, which were not normalised".to_owned()
    } else if all(&|got, expected| expected.fits(got, 1.0, log_sum_exp(got))) {
        let sum = number(first_sum);
        format!(
            "a wrong constant is subtracted from each row's logits, so the first wrong row's probabilities sum to {sum}"
        )
    } else if all(&are_probabilities) {
        "they are the probabilities, and not their logarithms".to_owned()
    } else if all(&|got, expected| expected.fits(got, -1.0, 0.0)) {
        "they have the wrong sign".to_owned()
    } else if all(&|got, expected| expected.fits(got, std::f64::consts::LOG2_E, 0.0)) {
        "they are logarithms to base 2".to_owned()
    } else {
        return None;
    };
    Some(Observed::new("logprobs-formula", text))
}

/// Which tokens the `wrong` rows belong to, if each is right for a token nearby or at an end of its step.
fn of_other_rows(wrong: &[Row], timeline: &Timeline, pair: Pair) -> Option<Observed> {
    let (mut sources, mut shift) = (Vec::new(), -1);
    for row in wrong {
        let to_first = row.step_start as isize - row.position as isize;
        let shifts =
            [shift, -1, 1, -2, 2, to_first, to_first + row.own_width as isize - 1, -(row.own_width as isize)];
        let is_source =
            |&source: &usize| pair(row.index, source).is_some_and(|(got, other)| other.is_right(&got));
        let source =
            shifts.into_iter().filter_map(|shift| row.index.checked_add_signed(shift)).find(is_source)?;
        shift = source as isize - row.index as isize;
        sources.push((row.position, timeline.rows[source].position, shift));
    }
    let like = |shift: isize| sources.iter().filter(move |each| each.2 == shift);
    let usual = BTreeSet::from_iter(sources.iter().map(|each| each.2))
        .into_iter()
        .max_by_key(|&it| like(it).count())?;
    let mut text = format!(
        "the rows are those of the token {} {}, at {}",
        count(usual.unsigned_abs(), "row"),
        if usual < 0 { "earlier" } else { "later" },
        numbered("position", like(usual).map(|each| each.0).collect())
    );
    let mut others = sources.iter().filter(|each| each.2 != usual);
    text.extend(
        others
            .by_ref()
            .take(2)
            .map(|(own, source, _)| format!("; position {own} has the row of position {source}")),
    );
    text.extend(others.next().map(|_| "; the other wrong rows are other tokens' too"));
    Some(Observed::new("logprobs-other-rows", text))
}

/// What a sampler did to a row of logits before it took the log-softmax.
#[derive(Clone, Debug)]
pub struct SamplerChange {
    temperature: Option<f64>,
    /// How many tokens a mask has left.
    kept: Option<usize>,
    has_penalty: bool,
}

impl SamplerChange {
    /// Only the user knows whether the change is meant, so the tap `name` is neither right nor wrong.
    pub fn gap(&self, name: &str) -> Gap {
        let changes = [
            self.temperature.map(|temperature| format!("a temperature of {temperature:.3}")),
            self.kept.map(|kept| format!("a mask that leaves {}", count(kept, "token"))),
            self.has_penalty.then(|| "a penalty on earlier tokens".to_owned()),
        ];
        let changes = Vec::from_iter(changes.into_iter().flatten()).join(" and ");
        Gap::at(
            name,
            format!("it follows from the logits after {changes}; record it before the sampler changes them"),
        )
    }
}

/// What a sampler did, if that is all that sets `logprobs` apart from the replayed `logits`. The run has had `rows`.
pub fn sampler_change(logits: &LogitsRow, logprobs: &[f32], rows: &[Row]) -> Option<SamplerChange> {
    let variance =
        |column: usize| logits.variance(column) + Precision::Bf16.half_ulp(logprobs[column].into()).powi(2);
    changed_by_sampler(&logits.values, logprobs, variance, rows)
}

/// Fits a line to `got` over `logits`, on the tokens that are not masked and that `rows` have not had.
fn changed_by_sampler(
    logits: &[f32],
    got: &[f32],
    variance: impl Fn(usize) -> f64,
    rows: &[Row],
) -> Option<SamplerChange> {
    /// A change counts if it removes all but this share of the squared error.
    const LEFT: f64 = 0.1;
    got.iter().all(|&y| y < f32::INFINITY).then_some(())?;
    let kept = Vec::from_iter((0..got.len()).filter(|&column| got[column] > MASK));
    let earlier = BTreeSet::from_iter(rows.iter().map(|row| row.token as usize));
    let (seen, unseen): (Vec<usize>, Vec<usize>) = kept.iter().partition(|column| earlier.contains(column));
    let mean = |of: &dyn Fn(usize) -> f64| {
        unseen.iter().map(|&column| of(column)).sum::<f64>() / unseen.len().max(1) as f64
    };
    let (x_mean, y_mean) = (mean(&|column| logits[column].into()), mean(&|column| got[column].into()));
    let (x, y) =
        (|column: usize| f64::from(logits[column]) - x_mean, |column: usize| f64::from(got[column]) - y_mean);
    let z2 = |slope: f64, column| {
        (y(column) - slope * x(column)).powi(2) / variance(column) / slope.max(1.0).powi(2)
    };
    let fitted = mean(&|column| x(column) * y(column)) / mean(&|column| x(column).powi(2));
    let left = |slope: f64| mean(&|column| (y(column) - slope * x(column)).powi(2));
    let slope = Some(fitted).filter(|&slope| slope > 0.0 && left(slope) < LEFT * left(1.0));
    let z2 = |column| z2(slope.unwrap_or(1.0), column);
    let (usual, limit) = (mean(&z2), Z_LIMIT * Z_LIMIT);
    let fits =
        usual <= rms_limit(unseen.len().max(1)).powi(2) && unseen.iter().all(|&column| z2(column) <= limit);
    let is_masked = logits.iter().filter(|&&x| x > MASK).count() > kept.len();
    // A penalty lowers the tokens that it reaches.
    let moved = Vec::from_iter(seen.into_iter().filter(|&column| !unseen.is_empty() && z2(column) > limit));
    let are_lowered = moved.iter().all(|&column| y(column) < slope.unwrap_or(1.0) * x(column));
    let (has_penalty, temperature) = (!moved.is_empty(), slope.map(f64::recip));
    let change = SamplerChange { temperature, kept: is_masked.then_some(kept.len()), has_penalty };
    (fits && are_lowered && !kept.is_empty() && (slope.is_some() || is_masked || has_penalty))
        .then_some(change)
}
