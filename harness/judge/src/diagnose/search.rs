//! Looks for the known mistakes that reproduce the wrong result of one op.

use layerdiff_core::{Allow, Row};
use layerdiff_cpu::parallel;
use layerdiff_report::Cause;
use ndarray::Array2;

use crate::diagnose::fitter::{Fitter, best_causes};
use crate::diagnose::region::Region;
use crate::ops::{self, Mistake, Neighbour, tile_around};
use crate::replay::{Assessment, Assumption, ObservedOp, Status, spread, varied};
use crate::stats::Tally;

/// Rows on which mistakes are tried. More would cost time and decide nothing else.
const ROWS: usize = 24;

/// The rows on which to try mistakes: wrong ones, early in the run, and the worst.
pub(crate) fn rows_to_try(assessment: &Assessment) -> Vec<Row> {
    let tally = &assessment.tally;
    let mut rows: Vec<Row> = tally.wrong_rows().iter().map(|sums| sums.row).collect();
    if rows.is_empty() {
        return varied(&Vec::from_iter(tally.rows.iter().map(|sums| sums.row)), ROWS);
    }
    let assumption = |row: &Row| assessment.assumptions[&row.step_width];
    let first = assumption(&rows[0]);
    rows.retain(|row| assumption(row) == first);
    rows.truncate(4 * ROWS);
    spread(&rows, ROWS)
}

/// What fits a wrong op.
#[derive(Default)]
pub(crate) struct Diagnosis {
    /// The causes, with the best first.
    pub causes: Vec<Cause>,
    /// Whether they are roundings that match only the size of the errors.
    pub is_by_size: bool,
}

/// The causes among `mistakes` and `roundings` that fit a single op.
pub(crate) fn causes(
    observed: &ObservedOp,
    assessment: &Assessment,
    neighbours: &[Neighbour],
    mistakes: &[&'static Mistake],
    roundings: Allow,
) -> Diagnosis {
    let rows = rows_to_try(assessment);
    let Some(unrounded) = observed.operands.pieces(&rows).next() else { return Diagnosis::default() };
    let Some(worst) = worst_among(&assessment.tally, &unrounded.rows) else { return Diagnosis::default() };
    let assumption = assessment.assumptions[&unrounded.rows[0].step_width];
    let (op, columns) = tile_around(observed.operands.op, worst.1, observed.operands.width);
    let search =
        Search { observed, assessment, neighbours, mistakes, spot: (worst.0, worst.1 - columns.start) };
    let region = Region::new(observed, unrounded.clone(), assumption, &op, columns.clone());
    let Fits { mut fits, local, looks_like_noise } = search.run(&region);
    fits.extend(region.replayed(roundings));

    // If no replay does what the engine declares, a mistake fits only with that taken as noise.
    let is_wrong = assessment.status == Status::Wrong;
    let has_replays = !Assumption::replays(unrounded.op, unrounded.allow).is_empty();
    if fits.is_empty() && is_wrong && has_replays && assumption != Assumption::Noise {
        fits = search.run(&Region::new(observed, unrounded, Assumption::Noise, &op, columns.clone())).fits;
    }

    // Wrong weights show best over all rows. If they are only just wrong, a lone element may be all that fails.

    if fits.is_empty() && op.is_matmul() && (is_wrong || assessment.lenient.is_some()) {
        let mut rows = observed.rows.clone();
        rows.retain(|row| assessment.assumptions[&row.step_width] == assumption);
        let unrounded = observed.operands.piece(&varied(&rows, 2 * ROWS));
        let causes = Region::new(observed, unrounded, assumption, &op, columns).in_weights(!is_wrong);
        if !causes.is_empty() {
            return Diagnosis { causes, is_by_size: false };
        }
    }
    fits.extend(local);
    let is_by_size = fits.is_empty() && looks_like_noise;
    if is_by_size {
        fits.extend(region.by_size(roundings).into_iter().map(|rounding| (0.0, Cause::undeclared(rounding))));
    }
    Diagnosis { causes: best_causes(fits), is_by_size }
}

/// A search through the known mistakes. Those in one element or column are made at `spot`, a row and a column.
struct Search<'a> {
    observed: &'a ObservedOp<'a>,
    assessment: &'a Assessment,
    neighbours: &'a [Neighbour],
    mistakes: &'a [&'static Mistake],
    spot: (usize, usize),
}

/// The mistakes that fit, each with its score.
struct Fits {
    fits: Vec<(f64, Cause)>,
    /// Those in one element or column. They fit any lone outlier, so they are kept apart from the others.
    local: Vec<(f64, Cause)>,
    looks_like_noise: bool,
}

impl Search<'_> {
    fn run(&self, region: &Region) -> Fits {
        let Region { piece, got, expectation, first_column, .. } = region;
        let explains_bits = ops::rules(piece.op).explains_bits.filter(|_| self.observed.inherited.is_none());
        let explains_bits = explains_bits
            .map(|explains| move |replay: &Array2<f64>| explains(piece, [got, &expectation.value, replay]));
        let mut fitter = Fitter::new(got.clone(), &expectation.value, &expectation.variance, piece.precision);
        fitter.explains_bits = explains_bits.as_ref().map(|explains| explains as _);
        fitter.needs_bits = explains_bits.is_some() && self.assessment.tally.oddity.is_some();
        let mut site = ops::site(piece.clone(), self.neighbours);
        (site.whole, site.first_column, site.spot) = (self.observed.operands.op, *first_column, self.spot);
        // The lazy replay is parallel itself, so it must not start inside the parallel search.
        site.right();

        let fitting = parallel::map(self.mistakes, |mistake| {
            let fit = fitter.fit(mistake, &site, |guess| (mistake.run)(&site, guess))?;
            Some((mistake.is_local(), fit))
        });
        let (mut local, mut fits) = (Vec::new(), Vec::new());
        for (is_local, fit) in fitting.into_iter().flatten() {
            if is_local { local.push(fit) } else { fits.push(fit) }
        }
        Fits { fits, local, looks_like_noise: fitter.looks_like_noise(&expectation.value) }
    }
}

/// The worst element of `rows`: its index in them, and its column.
fn worst_among(tally: &Tally, rows: &[Row]) -> Option<(usize, usize)> {
    let sums = tally
        .rows
        .iter()
        .filter_map(|sums| Some((rows.binary_search_by_key(&sums.row.index, |row| row.index).ok()?, sums)));
    sums.max_by(|a, b| a.1.worst.z.total_cmp(&b.1.worst.z)).map(|(index, sums)| (index, sums.worst.column))
}
