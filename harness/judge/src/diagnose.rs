//! Looks for the known mistakes that reproduce a wrong result.

use layerdiff_core::{Allow, Op, Row};
use layerdiff_report::Cause;
use rayon::iter::Either;
use rayon::prelude::*;

use crate::cause::Evidence;
use crate::examine::{Examination, Standing, Subject, around, spread, varied};
use crate::excerpt::Excerpt;
use crate::mistakes::{Mistake, Neighbour, Scene};
use crate::norm_bits::NormBits;
use crate::reading::Reading;
use crate::tally::Tally;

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
    let search =
        Search { subject, examination, neighbours, mistakes, spot: (worst.0, worst.1 - columns.start) };
    let excerpt = Excerpt::new(subject, plain.clone(), reading, &op, columns.clone());
    let Fits { mut fits, local, looks_like_noise } = search.run(&excerpt);
    fits.extend(excerpt.replayed(roundings));

    // If no replay does what the engine declares, a mistake fits only with that taken as noise.
    let is_wrong = examination.standing == Standing::Wrong;
    let has_replays = !Reading::replays(plain.op, plain.allow).is_empty();
    if fits.is_empty() && is_wrong && has_replays && reading != Reading::Allowed {
        fits = search.run(&Excerpt::new(subject, plain, Reading::Allowed, &op, columns.clone())).fits;
    }

    // Wrong weights show best over all rows. If they are only just wrong, a lone element may be all that fails.
    let is_matmul = matches!(op, Op::Matmul(_) | Op::ExpertMatmul(_));
    if fits.is_empty() && is_matmul && (is_wrong || examination.lenient.is_some()) {
        let mut rows = subject.rows.clone();
        rows.retain(|row| examination.readings[&row.step_width] == reading);
        let plain = subject.operands.case(&varied(&rows, 2 * ROWS));
        let causes = Excerpt::new(subject, plain, reading, &op, columns).in_weights(!is_wrong);
        if !causes.is_empty() {
            return Diagnosis { causes, is_by_size: false };
        }
    }
    fits.extend(local);
    let is_by_size = fits.is_empty() && looks_like_noise;
    if is_by_size {
        fits.extend(
            excerpt.by_size(roundings).into_iter().map(|rounding| (0.0, Cause::undeclared(rounding))),
        );
    }
    Diagnosis { causes: best(fits), is_by_size }
}

/// A search through mistakes, of which the local ones are made at `spot`.
struct Search<'a> {
    subject: &'a Subject<'a>,
    examination: &'a Examination,
    neighbours: &'a [Neighbour],
    mistakes: &'a [&'static Mistake],
    spot: (usize, usize),
}

/// The mistakes that fit, each with its score.
struct Fits {
    fits: Vec<(f64, Cause)>,
    /// Those in one element or column, which fit any lone outlier.
    local: Vec<(f64, Cause)>,
    looks_like_noise: bool,
}

impl Search<'_> {
    fn run(&self, excerpt: &Excerpt) -> Fits {
        let Excerpt { case, got, expectation, first_column, .. } = excerpt;
        let bits = NormBits::of(case).filter(|_| self.subject.inherited.is_none());
        let mut evidence =
            Evidence::new(got.clone(), &expectation.value, &expectation.variance, case.precision, bits);
        evidence.needs_bits = self.examination.standing == Standing::OddBits;
        let mut scene = Scene::new(case.clone(), self.neighbours);
        (scene.whole, scene.first_column, scene.spot) = (self.subject.operands.op, *first_column, self.spot);
        // The lazy replay is parallel itself, so it must not start inside the parallel search.
        scene.right();

        let tried = self.mistakes.par_iter().filter(|mistake| !(mistake.can_overfit() && evidence.is_thin()));
        let fitting = tried.filter_map(|mistake| {
            let run = |setting| mistake.run(&scene, setting);
            let fit = evidence.fit(&mistake.guesses(&scene), mistake.has_real_value(), run)?;
            let fit = (fit.score, mistake.cause(&scene, fit.setting));
            Some(if mistake.is_local() { Either::Left(fit) } else { Either::Right(fit) })
        });
        let (local, fits) = fitting.collect();
        Fits { fits, local, looks_like_noise: evidence.looks_like_noise(&expectation.value) }
    }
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
