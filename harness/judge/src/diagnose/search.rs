//! Looks for the known mistakes that reproduce the wrong result of one op.

use layerdiff_core::{Allow, Row};
use layerdiff_cpu::parallel;
use layerdiff_report::Cause;

use crate::diagnose::fitter::{Fit, best_causes};
use crate::diagnose::region::Region;
use crate::ops::{self, Mistake, MistakeKind, Neighbour, tile_around};
use crate::replay::{Assessment, Assumption, Status, spread, varied};
use crate::stats::Tally;

/// Rows on which mistakes are tried. More would cost time and decide nothing else.
const ROWS: usize = 24;

/// The rows on which to try mistakes: a few of the earliest wrong ones, or of all if none is wrong.
pub(crate) fn rows_to_try(assessment: &Assessment) -> Vec<Row> {
    let tally = &assessment.tally;
    let mut rows: Vec<Row> = tally.wrong_rows().iter().map(|sums| sums.row).collect();
    if rows.is_empty() {
        return varied(&Vec::from_iter(tally.rows.iter().map(|sums| sums.row)), ROWS);
    }
    let first = assessment.assumption(&rows[0]);
    rows.retain(|row| assessment.assumption(row) == first);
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

impl Diagnosis {
    /// For causes that reproduce the errors, and not only their size.
    pub fn exact(causes: Vec<Cause>) -> Self {
        Self { causes, is_by_size: false }
    }
}

/// The causes among `mistakes` and `roundings` that fit a single op. `None` if it has no row to try them on.
pub(crate) fn causes(
    assessment: &Assessment,
    neighbours: &[Neighbour],
    mistakes: &[&'static Mistake],
    roundings: Allow,
) -> Option<Diagnosis> {
    let (observed, operands) = (&assessment.observed, &assessment.observed.operands);
    let unrounded = operands.pieces(&rows_to_try(assessment)).next()?;
    let (row, column) = worst_among(&assessment.tally, &unrounded.rows)?;
    // Many mistakes give nothing but zeros at some value, and zeros say nothing about which it was.
    let is_zero = unrounded.rows.iter().all(|row| observed.got.row(row.index).iter().all(|&y| y == 0.0));
    // Misread weights may also be so small that their product is as good as zero.
    let has_no_value = |mistake: &Mistake| mistake.kind == MistakeKind::Listed && !mistake.has_value;
    let can_tell =
        |mistake: &&Mistake| !is_zero || has_no_value(mistake) && operands.op.matrices().is_empty();
    let mistakes = Vec::from_iter(mistakes.iter().copied().filter(can_tell));
    let assumption = assessment.assumption(&unrounded.rows[0]);
    let tile = tile_around(operands.op, column, operands.width);
    // Mistakes in one element or column fit any lone outlier, so they are given apart from the others.
    let try_mistakes = |region: &Region| -> (Vec<Fit>, Vec<Fit>) {
        let mut site = ops::site(region.piece.clone(), neighbours);
        (site.whole, site.first_column, site.spot) =
            (operands.op, tile.1.start, (row, column - tile.1.start));
        // The lazy replay is parallel itself, so it must start here, before the parallel search.
        let fitter = region.fitter(site.right(), assessment.tally.oddity.is_some());
        let fit = |mistake: &&Mistake| fitter.fit(mistake, &site, &|guess| (mistake.run)(&site, guess));
        let (local, general): (Vec<_>, Vec<_>) = mistakes.iter().partition(|mistake| mistake.is_local());
        [general, local].map(|mistakes| parallel::map(mistakes, fit).into_iter().flatten().collect()).into()
    };
    let region = Region::new(observed, &unrounded, assumption, &tile);
    let (mut fits, local) = try_mistakes(&region);
    if is_zero {
        return Some(Diagnosis::exact(best_causes(fits)));
    }
    fits.extend(region.replayed(roundings));

    // If no replay does what the engine declares, a mistake fits only with that taken as noise.
    let is_wrong = assessment.status == Status::Wrong;
    let has_candidates = !Assumption::candidates(unrounded.op, unrounded.allow).is_empty();
    if fits.is_empty() && is_wrong && has_candidates && assumption != Assumption::Noise {
        (fits, _) = try_mistakes(&Region::new(observed, &unrounded, Assumption::Noise, &tile));
    }

    // Wrong weights show best over all rows. If they are only just wrong, a lone element may be all that fails.
    if fits.is_empty() && operands.op.is_matmul() && (is_wrong || assessment.lenient.is_some()) {
        let mut rows = observed.rows.clone();
        rows.retain(|row| assessment.assumption(row) == assumption);
        let unrounded = operands.piece(&varied(&rows, 2 * ROWS));
        let causes = Region::new(observed, &unrounded, assumption, &tile).in_weights(!is_wrong);
        if !causes.is_empty() {
            return Some(Diagnosis::exact(causes));
        }
    }
    fits.extend(local);
    let is_by_size = fits.is_empty() && region.looks_like_noise();
    if is_by_size {
        fits.extend(region.by_size(roundings).into_iter().map(|rounding| (0.0, Cause::undeclared(rounding))));
    }
    Some(Diagnosis { causes: best_causes(fits), is_by_size })
}

/// The worst element of `rows`: its index in them, and its column.
fn worst_among(tally: &Tally, rows: &[Row]) -> Option<(usize, usize)> {
    let index_of = |row: Row| rows.binary_search_by_key(&row.index, |row| row.index).ok();
    let sums = tally.rows.iter().filter_map(|sums| Some((index_of(sums.row)?, sums)));
    sums.max_by(|a, b| a.1.worst.z.total_cmp(&b.1.worst.z)).map(|(index, sums)| (index, sums.worst.column))
}
