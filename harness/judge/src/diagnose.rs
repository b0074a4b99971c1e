//! Looks for the known mistakes that reproduce a wrong result.

use layerdiff_core::Op;
use rayon::iter::Either;
use rayon::prelude::*;

use crate::case::Case;
use crate::cause::Evidence;
use crate::examine::{Examination, Standing, Subject, around, spread, varied};
use crate::finding::Cause;
use crate::mistakes::{Mistake, Neighbour, Scene};
use crate::norm_bits::NormBits;
use crate::rounding::Allow;
use crate::tally::Tally;
use crate::timeline::Row;
use crate::undeclared::Undeclared;

/// Rows on which mistakes are tried. More would cost time and decide nothing else.
const ROWS: usize = NormBits::ROWS;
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
    let reading = examination.readings[&plain.rows[0].step_width];
    let (op, columns) = around(subject.operands.op, worst.1, subject.operands.width);
    let first_column = columns.start;
    let undeclared = Undeclared::new(subject, plain, reading, &op, columns.clone());
    let Undeclared { got, expectation, .. } = &undeclared;

    let case = undeclared.case.clone();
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
    let (local, mut fits): (Vec<_>, Vec<_>) = tried
        .filter_map(|mistake| {
            let run = |setting| mistake.run(&scene, setting);
            let fit = evidence.fit(&mistake.guesses(&scene), mistake.has_real_value(), run)?;
            Some((mistake.is_local(), (fit.score, mistake.cause(&scene, fit.setting))))
        })
        .partition_map(|(is_local, fit)| if is_local { Either::Left(fit) } else { Either::Right(fit) });
    fits.extend(undeclared.replayed(roundings));

    // Wrong weights show best over all rows. If they are only just wrong, a lone element may be all that fails.
    let is_wrong = examination.standing == Standing::Wrong;
    let is_matmul = matches!(op, Op::Matmul(_) | Op::ExpertMatmul(_));
    if fits.is_empty() && is_matmul && (is_wrong || examination.lenient.is_some()) {
        let mut rows = subject.rows.clone();
        rows.retain(|row| examination.readings[&row.step_width] == reading);
        let plain = subject.operands.case(&varied(&rows, 2 * ROWS));
        let causes = Undeclared::new(subject, plain, reading, &op, columns).in_weights(!is_wrong);
        if !causes.is_empty() {
            return Diagnosis { causes, is_by_size: false };
        }
    }
    fits.extend(local);
    let is_by_size = fits.is_empty() && evidence.looks_like_noise(&expectation.value);
    if is_by_size {
        fits.extend(undeclared.by_size(roundings).into_iter().map(|rounding| (0.0, rounding.undeclared())));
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
