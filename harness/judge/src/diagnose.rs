//! Looks for the known mistakes that reproduce a wrong result.

use layerdiff_core::{Matmul, Op};
use ndarray::parallel::prelude::*;
use ndarray::{Array2, s};

use crate::case::Case;
use crate::cause::Evidence;
use crate::examine::{Examination, Standing, Subject, spread, varied};
use crate::finding::Cause;
use crate::mistakes::{Mistake, Neighbour, Scene};
use crate::norm_bits::NormBits;
use crate::reading::Reading;
use crate::rounding::{Allow, Rounding};
use crate::scale::Effort;
use crate::tally::Tally;
use crate::timeline::Row;

/// Rows and matmul columns on which mistakes are tried. More would cost time and decide nothing else.
const ROWS: usize = NormBits::ROWS;
const COLUMNS: usize = 256;
/// The most causes that a fault lists.
const LISTED: usize = 3;

/// The rows on which to try mistakes: wrong ones, early in the run, and the worst.
pub(crate) fn sample(examination: &Examination) -> Vec<Row> {
    let tally = &examination.tally;
    let mut rows: Vec<Row> = tally.wrong_rows().iter().map(|sums| sums.row).collect();
    if rows.is_empty() {
        return varied(&Vec::from_iter(tally.rows.iter().map(|sums| sums.row)), ROWS);
    }
    let reading = |row: &Row| examination.readings[&row.step_width];
    let first = reading(&rows[0]);
    rows.retain(|row| reading(row) == first);
    rows.truncate(4 * ROWS);
    spread(&rows, ROWS)
}

/// What fits a wrong op.
#[derive(Default)]
pub(crate) struct Diagnosis {
    /// Best first.
    pub causes: Vec<Cause>,
    /// Whether they are roundings that match only the size of the errors.
    pub is_by_size: bool,
}

/// The causes among `mistakes` and `roundings` that fit a single op.
pub(crate) fn causes(
    subject: &Subject,
    examination: &Examination,
    neighbours: &[Neighbour],
    mistakes: &[&'static Mistake],
    roundings: Allow,
) -> Diagnosis {
    let rows = sample(examination);
    let Some(plain) = subject.operands.cases(&rows).next() else { return Diagnosis::default() };
    let Some(worst) = worst_among(&examination.tally, &plain.rows) else { return Diagnosis::default() };
    let (op, first_column) = around(subject.operands.op, worst.1);
    let plain = Case { op: &op, ..plain };
    let case = examination.readings[&plain.rows[0].step_width].apply(plain.clone());

    let expectation = subject.expect(&case, first_column, Effort::Plain);
    let got =
        case.rows_of(&subject.got).slice_move(s![.., first_column..first_column + expectation.value.ncols()]);
    let bits = NormBits::of(&case).filter(|_| subject.inherited.is_none());
    let mut evidence =
        Evidence::new(got.clone(), &expectation.value, &expectation.variance, case.precision, bits);
    evidence.needs_bits = examination.standing == Standing::OddBits;
    let mut scene = Scene::new(case, neighbours);
    (scene.whole, scene.first_column, scene.spot) =
        (subject.operands.op, first_column, (worst.0, worst.1 - first_column));
    // The lazy replay is parallel itself, so it must not start inside the parallel search.
    scene.right();

    let tried = mistakes.into_par_iter().filter(|mistake| !(mistake.can_overfit() && evidence.is_thin()));
    let mut fits: Vec<(f64, Cause)> = tried
        .filter_map(|mistake| {
            let run = |setting| mistake.run(&scene, setting);
            let fit = evidence.fit(&mistake.guesses(&scene), mistake.has_real_value(), run)?;
            Some((fit.score, mistake.cause(&scene, fit.setting)))
        })
        .collect();
    let undeclared =
        Undeclared { subject, plain: &plain, first_column, got: &got, right: &expectation.value };
    fits.extend(undeclared.replayed(roundings));
    let is_by_size = fits.is_empty() && evidence.looks_like_noise(&expectation.value);
    if is_by_size {
        fits.extend(undeclared.allowed(roundings));
    }
    Diagnosis { causes: best(fits), is_by_size }
}

/// Those that fit about as well as the best does.
pub(crate) fn best(mut fits: Vec<(f64, Cause)>) -> Vec<Cause> {
    let limit = 1.1 * fits.iter().map(|(score, _)| *score).fold(f64::INFINITY, f64::min) + 1e-3;
    fits.retain(|(score, _)| *score <= limit);
    // A mistake says more if it fits with nothing to adjust, and if it is particular to its op.
    fits.sort_by_key(|(_, cause)| {
        (cause.value.is_some(), Mistake::all().position(|mistake| mistake.id == cause.id))
    });
    let mut causes: Vec<Cause> = Vec::new();
    for (_, cause) in fits {
        if causes.len() < LISTED && causes.iter().all(|listed| listed.id != cause.id) {
            causes.push(cause);
        }
    }
    causes
}

/// The worst element of `rows`: its index in them, and its column.
fn worst_among(tally: &Tally, rows: &[Row]) -> Option<(usize, usize)> {
    let sums = tally
        .rows
        .iter()
        .filter_map(|sums| Some((rows.binary_search_by_key(&sums.row.index, |row| row.index).ok()?, sums)));
    sums.max_by(|a, b| a.1.worst.z.total_cmp(&b.1.worst.z)).map(|(index, sums)| (index, sums.worst.column))
}

/// For a matmul, the part that gives the columns around `column`, and the first of those.
fn around(op: &Op, column: usize) -> (Op, usize) {
    let Op::Matmul(Matmul { weight, bias }) = op else { return (op.clone(), 0) };
    let count = COLUMNS.min(weight.rows());
    let first = column.saturating_sub(count / 2).min(weight.rows() - count);
    let bias = bias.as_ref().map(|bias| bias[first..first + count].into());
    (Op::Matmul(Matmul { weight: weight.block(first, count), bias }), first)
}

/// Tries roundings that the engine could have declared.
struct Undeclared<'a> {
    subject: &'a Subject<'a>,
    plain: &'a Case<'a>,
    first_column: usize,
    got: &'a Array2<f64>,
    right: &'a Array2<f64>,
}

impl Undeclared<'_> {
    fn replayed(&self, roundings: Allow) -> Vec<(f64, Cause)> {
        let fit = |reading: Reading| {
            let Reading::Replayed(rounding, _) = reading else { return None };
            let case = reading.apply(self.plain.clone());
            // The scale of the declared op would be wide enough to hide a poor fit.
            let case = Case { allow: self.plain.allow, ..case };
            let replay = self.subject.expect(&case, self.first_column, Effort::Plain);
            let evidence =
                Evidence::new(self.got.clone(), self.right, &replay.variance, case.precision, None);
            Some((evidence.score(&replay.value)?, rounding.undeclared()))
        };
        Reading::replays(self.plain.op, roundings).into_iter().filter_map(fit).collect()
    }

    /// The mild roundings whose noise is as large as the errors, and not much larger.
    fn allowed(&self, roundings: Allow) -> Vec<(f64, Cause)> {
        let is_matched = |rounding: &Rounding| {
            let case = Reading::Allowed
                .apply(Case { allow: self.plain.allow.with(*rounding), ..self.plain.clone() });
            let replay = self.subject.expect(&case, self.first_column, Effort::Plain);
            let z2 = (self.got - &replay.value).pow2() / &replay.variance;
            z2.iter().all(|&z2| z2 < 25.0) && z2.mean().is_some_and(|mean| (0.01..1.0).contains(&mean))
        };
        // The noise of the coarser ones would match half of all bugs.
        let mild = roundings.iter().filter(|&rounding| rounding <= Rounding::Int8Activations);
        let matched = mild.filter(|rounding| rounding.affects(self.plain.op)).filter(is_matched);
        matched.map(|rounding| (0.0, rounding.undeclared())).collect()
    }
}
