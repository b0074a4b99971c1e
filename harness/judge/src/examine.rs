//! Holds one op's output against its replay.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use layerdiff_core::{Matmul, Op, Row};
use layerdiff_report::Picture;
use ndarray::{ArcArray2, Zip, s};
use rayon::prelude::*;

use crate::belief::Inherited;
use crate::case::{Case, Operands};
use crate::norm_bits::NormBits;
use crate::picture::telling_rows;
use crate::reading::Reading;
use crate::scale::{Effort, Expectation, Projection, expect, replay_fast};
use crate::tally::{Tally, USUAL_RMS};
use crate::{choice, sharpness};

/// Rows that are enough to tell which declared rounding an op did.
const SAMPLE_ROWS: usize = 4;
/// A narrow op needs more rows, so that they have this many values.
const SAMPLE_VALUES: usize = 64;
/// Columns of a matmul that are judged at once.
const TILE_COLUMNS: usize = 256;
/// After unrecorded ops, a row's errors may all stem from this few roundings.
const SOURCES: usize = 16;

/// An op, its inputs and what the engine made of them.
pub(crate) struct Subject<'a> {
    pub operands: Operands<'a>,
    /// The engine's output over the whole run.
    pub got: ArcArray2<f32>,
    /// The rows to judge.
    pub rows: Vec<Row>,
    /// The noise from earlier ops whose outputs were not recorded.
    pub inherited: Option<Inherited>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Sound,
    /// Odd in a way that healthy kernels can be too. It is a fault only if a known mistake explains it.
    Suspect,
    /// A norm whose only oddity is its bits. It is a fault only if a known mistake reproduces them.
    OddBits,
    Wrong,
}

pub(crate) struct Examination {
    pub standing: Standing,
    /// Under the reading that fits best.
    pub tally: Tally,
    /// With the declared roundings taken as noise, if only that passes.
    pub lenient: Option<Box<Self>>,
    /// By step width, as engines pick their kernels by it.
    pub readings: BTreeMap<usize, Reading>,
}

impl Subject<'_> {
    pub fn examine(&self) -> Examination {
        let replays = Reading::replays(self.operands.op, self.operands.allow);
        let mut readings = self.best_readings(&replays);
        // The few values of a narrow op may favour any reading by chance. So one under which all rows pass comes first.
        if !replays.is_empty() && self.operands.width < SAMPLE_VALUES && self.inherited.is_none() {
            let passes = |reading: &Reading| !self.tally(|_| *reading, Effort::Fast).fails();
            if self.tally(|row| readings[&row.step_width], Effort::Fast).fails()
                && let Some(better) = [Reading::Exact].into_iter().chain(replays.iter().copied()).find(passes)
            {
                readings.values_mut().for_each(|reading| *reading = better);
            }
        }
        let best = |row: &Row| readings[&row.step_width];
        let has_screen = match self.operands.op {
            Op::Matmul(_) | Op::Attention(_) => self.inherited.is_none(),
            op => matches!(op, Op::GatedDelta(_)),
        };
        let is_noisy =
            |tally: &Tally| self.is_sampled() && tally.steady_rms().is_some_and(|rms| rms > USUAL_RMS);
        let screened = has_screen.then(|| self.tally(best, Effort::Screen));
        let screened = screened.filter(|tally| tally.is_clean() && !is_noisy(tally));
        let mut tally = screened.unwrap_or_else(|| self.tally(best, Effort::Fast));
        let mut lenient = None;
        if tally.fails() && !replays.is_empty() {
            let tally = self.tally(|_| Reading::Allowed, Effort::Fast);
            let standing = if tally.slope().is_some() { Standing::Suspect } else { Standing::Sound };
            let readings = readings.keys().map(|&width| (width, Reading::Allowed)).collect();
            lenient =
                (!tally.fails()).then(|| Box::new(Examination { standing, tally, lenient: None, readings }));
        }
        if lenient.is_none() && (tally.fails() || tally.has_gaps) {
            tally = self.tally(best, Effort::Plain);
        }
        let standing = if tally.fails() && lenient.is_none() {
            Standing::Wrong
        } else if tally.fails() || tally.slope().is_some() || is_noisy(&tally) {
            Standing::Suspect
        } else if let Some(change) = sharpness::change(self) {
            tally.score_change = Some(change);
            Standing::Suspect
        } else if let Some(share) = self.odd_bits() {
            tally.odd_bits = Some(share);
            Standing::OddBits
        } else {
            Standing::Sound
        };
        Examination { standing, tally, lenient, readings }
    }

    /// The replay of `case`, whose columns start at `first_column` of the output.
    pub fn expect(&self, case: &Case, first_column: usize, effort: Effort) -> Expectation {
        if let Op::TopK(_) = case.op {
            let noise = self.inherited.as_ref().map(Inherited::variance);
            return choice::expect(case, &case.rows_of(&self.got), noise);
        }
        let mut expectation = expect(case, effort);
        if let Some(inherited) = &self.inherited {
            inherited.add_to(&mut expectation, &case.rows, first_column);
        }
        expectation
    }

    pub fn picture(&self, examination: &Examination) -> Picture {
        let mut picture = Picture { width: self.operands.width, ..Picture::default() };
        let reading = |row: &Row| examination.readings[&row.step_width];
        for rows in telling_rows(&examination.tally).chunk_by(|a, b| reading(a) == reading(b)) {
            for case in self.operands.cases(rows).map(|case| reading(&rows[0]).apply(case)) {
                crate::picture::add_judged(
                    &mut picture,
                    &case.rows,
                    &self.got,
                    &self.expect(&case, 0, Effort::Fast),
                );
            }
        }
        picture
    }

    fn is_sampled(&self) -> bool {
        self.inherited.as_ref().is_some_and(|inherited| inherited.is_sampled)
    }

    fn tally(&self, reading: impl Fn(&Row) -> Reading + Sync, effort: Effort) -> Tally {
        let (operands, width) = (&self.operands, self.operands.width);
        let sources = if self.is_sampled() { SOURCES } else { width };
        let of_piece = |rows: &[Row]| {
            let mut tally = Tally::new(width, sources);
            for rows in rows.chunks(operands.rows_at_once()) {
                let case = reading(&rows[0]).apply(operands.case(rows));
                match operands.op {
                    Op::Matmul(op) => tally.extend(self.tally_tiles(op, &case, sources, effort)),
                    _ => tally.add(rows, &self.got, &self.expect(&case, 0, effort)),
                }
            }
            tally
        };
        let alike = self.rows.chunk_by(|a, b| reading(a) == reading(b));
        let pieces: Vec<&[Row]> = alike.flat_map(|rows| operands.pieces(rows)).collect();
        let mut tally = Tally::new(width, sources);
        // Sums are joined in a fixed order, so that no verdict depends on the threads.
        pieces
            .into_par_iter()
            .map(of_piece)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|piece| tally.extend(piece));
        tally
    }

    /// Takes a matmul a few columns at a time, so that they are judged while they are in the processor's cache.
    fn tally_tiles(&self, op: &Matmul, case: &Case, sources: usize, effort: Effort) -> Tally {
        let projection = Projection::new(op, case, effort);
        let of_tile = |first: usize| {
            let columns = first..op.weight.rows().min(first + TILE_COLUMNS);
            let got = self.got.slice(s![.., columns.clone()]);
            let mut expectation = projection.expect(columns, Some(got));
            self.inherited.iter().for_each(|inherited| inherited.add_to(&mut expectation, &case.rows, first));
            let mut tally = Tally::new(got.ncols(), sources);
            tally.add(&case.rows, &got, &expectation);
            tally
        };
        let tiles: Vec<Tally> =
            (0..op.weight.rows()).into_par_iter().step_by(TILE_COLUMNS).map(of_tile).collect();
        let joined = tiles.into_iter().reduce(|mut tally, tile| {
            tally.widen(tile);
            tally
        });
        joined.expect("a matrix has rows")
    }

    fn best_readings(&self, replays: &[Reading]) -> BTreeMap<usize, Reading> {
        let mut by_width = BTreeMap::<usize, Vec<Row>>::new();
        for row in &self.rows {
            by_width.entry(row.step_width).or_default().push(*row);
        }
        let best = |rows: &[Row]| {
            if self.inherited.is_some() {
                // Rounding an input that is only known roughly does not reproduce the engine's rounding.
                return Reading::Allowed;
            }
            // One scale for a whole step can round all rows but an outlier's to zero. It takes both kinds to tell.
            let count = SAMPLE_ROWS.max(SAMPLE_VALUES / self.operands.width.max(1));
            let (earlier, last) = rows.split_at(rows.len().saturating_sub(count));
            let has_values = |row: &&Row| self.got.row(row.index).iter().any(|&y| y != 0.0);
            let outlier =
                earlier.iter().rfind(has_values).filter(|_| !last.iter().any(|row| has_values(&row)));
            let sample = Vec::from_iter(outlier.into_iter().chain(last).copied());
            let Some(case) = replays.first().and_then(|_| self.operands.cases(&sample).next()) else {
                return Reading::Exact;
            };
            let (op, columns) = around(case.op, self.operands.width / 2, self.operands.width);
            let got = case.rows_of(&self.got).slice_move(s![.., columns]);
            let distance = |reading: Reading| {
                let replay = replay_fast(&Case { op: &op, ..reading.apply(case.clone()) });
                // A wrong factor would drown out the rounding, and then fit under no reading. But a factor also makes
                // any reading fit a few values.
                let factor = (&got * &replay).sum() / replay.pow2().sum();
                let factor = if factor.is_finite() && got.len() >= SAMPLE_VALUES / 2 { factor } else { 1.0 };
                Zip::from(&got).and(&replay).fold(0.0, |sum, got, y| sum + (got - factor * y).powi(2))
            };
            let all = [Reading::Exact].into_iter().chain(replays.iter().copied());
            let ranked = all.map(|reading| (distance(reading), reading));
            ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(Reading::Exact, |(_, reading)| reading)
        };
        by_width.iter().map(|(&width, rows)| (width, best(rows))).collect()
    }

    /// The share of a 16-bit norm's results that differ, if its bits match none of the usual orders of rounding.
    fn odd_bits(&self) -> Option<f64> {
        let share = |case: Case| NormBits::of(&case)?.odd_share(&case.rows_of(&self.got), &case.replay());
        let is_norm = matches!(self.operands.op, Op::RmsNorm(_)) && self.inherited.is_none();
        self.operands.cases(&is_norm.then(|| varied(&self.rows, NormBits::ROWS))?).find_map(share)
    }
}

/// For a matmul, the part that gives the columns around `column`, and those. Other ops keep all `width` of theirs.
pub(crate) fn around(op: &Op, column: usize, width: usize) -> (Op, Range<usize>) {
    let Op::Matmul(Matmul { weight, bias }) = op else { return (op.clone(), 0..width) };
    let count = TILE_COLUMNS.min(width);
    let first = column.saturating_sub(count / 2).min(width - count);
    let bias = bias.as_ref().map(|bias| bias[first..first + count].into());
    (Op::Matmul(Matmul { weight: weight.block(first, count), bias }), first..first + count)
}

/// At most `count` of `rows`, evenly spaced, and each with a token of its own.
pub(crate) fn varied(rows: &[Row], count: usize) -> Vec<Row> {
    let mut seen = BTreeSet::new();
    spread(&Vec::from_iter(rows.iter().filter(|row| seen.insert(row.token)).copied()), count)
}

/// At most `count` of `rows`, evenly spaced from the first on.
pub(crate) fn spread(rows: &[Row], count: usize) -> Vec<Row> {
    rows.iter().step_by(rows.len().div_ceil(count).max(1)).copied().collect()
}
