//! Compares one op's output with its replay, and says whether it is right, suspect or wrong.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Matmul, Op, Row};
use layerdiff_cpu::parallel;
use ndarray::{ArcArray2, Array2, s};

use crate::arrays::{flat_mut, standard};
use crate::ops::{self, Effort, OutputKind, Piece, PreparedMatmul, TILE_COLUMNS, tile_around};
use crate::replay::assumption::Assumption;
use crate::replay::estimate::Sampling;
use crate::replay::inherited::InheritedNoise;
use crate::replay::operands::Operands;
use crate::replay::span::UnrecordedSpan;
use crate::stats::{Expectation, Tally, USUAL_RMS, without_factor};

/// After unrecorded ops, a row's errors may all stem from this few roundings.
const SOURCES: usize = 16;
/// An op with fewer columns than this counts as narrow.
const NARROW: usize = 64;

/// Which rows of every op are held against the plain reference, even if the tuned replay passes them.
///
/// The judge replays with the tuned kernels and decoders of the cpu backend. For an engine that runs those too, that
/// compares them with themselves, and only the plain reference can show a bug in them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlainRows {
    /// None of those. The reference only confirms what the tuned replay fails.
    OnlyFailures,
    /// A row or two, and of a matrix product a few columns, which differ from op to op. That costs next to nothing.
    Sample,
    /// All of them, which is slow for large ops.
    All,
}

/// An op with its inputs and the engine's output, which is all that is needed to judge it.
#[derive(Clone)]
pub(crate) struct ObservedOp<'a> {
    pub operands: Operands<'a>,
    /// The engine's output over the whole run, in standard layout.
    pub got: ArcArray2<f32>,
    /// The rows to judge.
    pub rows: Vec<Row>,
    /// The noise from earlier ops whose outputs were not recorded.
    pub inherited: Option<InheritedNoise>,
    /// Those ops, if they are nodes of a graph. A fault may lie in any of them.
    pub span: Option<UnrecordedSpan<'a>>,
}

/// What the statistics say of an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Right,
    /// It is odd in a way that healthy kernels can be too. It is a fault only if a known mistake explains it.
    Suspect,
    Wrong,
}

/// The assumption for each step width, as engines pick their kernels by it.
type Assumptions = BTreeMap<usize, Assumption>;

/// How an op's output compares with its replay.
pub(crate) struct Assessment<'a> {
    pub observed: ObservedOp<'a>,
    pub status: Status,
    pub tally: Tally,
    /// The assumptions that fit best, under which `tally` was made.
    assumptions: Assumptions,
    /// The assessment with the declared roundings taken as noise, if only that one passes.
    pub lenient: Option<Box<Self>>,
}

impl Assessment<'_> {
    /// The assumption under which `row` was judged.
    pub fn assumption(&self, row: &Row) -> Assumption {
        self.assumptions[&row.step_width]
    }
}

impl<'a> ObservedOp<'a> {
    /// For an op whose inputs are known exactly. It judges the rows that are `present` and can be replayed.
    pub fn new(operands: Operands<'a>, got: &ArcArray2<f32>, present: impl Fn(&Row) -> bool) -> Self {
        let rows = operands.replayable().into_iter().filter(present).collect();
        let mut got = standard(got);
        if ops::rules(operands.op).sorts_rows {
            let order = |a: &f32, b: &f32| (*a < 0.0).cmp(&(*b < 0.0)).then(a.total_cmp(b));
            got.outer_iter_mut().for_each(|row| flat_mut(row).sort_by(order));
        }
        Self { operands, got, rows, inherited: None, span: None }
    }

    /// Decides whether the op is right, suspect or wrong, with as little effort as that takes.
    ///
    /// It picks the declared rounding that fits best, and tallies the errors against the tuned replay. If that fails, it
    /// takes the declared roundings as noise instead. If that fails too, it tallies against the plain reference, which
    /// decides.
    pub fn assess(self, plain: PlainRows) -> Assessment<'a> {
        let candidates = Assumption::candidates(self.operands.op, self.operands.allow);
        let mut assumptions = self.assumptions(|rows| self.nearest_assumption(rows, &candidates));
        let mut effort = if plain == PlainRows::All { Effort::Plain } else { Effort::Fast };
        let screened = if effort == Effort::Fast { self.screen(&assumptions) } else { None };
        let mut tally = screened.unwrap_or_else(|| self.tally(&self.rows, &assumptions, effort));
        if plain == PlainRows::Sample && !tally.fails() && self.plain_sample_fails(&assumptions) {
            effort = Effort::Plain;
            tally = self.tally(&self.rows, &assumptions, effort);
        }
        // The few values of a narrow op may fit the wrong assumption best by chance, so any that passes will do.
        if tally.fails() && !candidates.is_empty() && self.operands.width < NARROW && self.inherited.is_none()
        {
            assumptions = self.passing_assumptions(&assumptions, &candidates, effort);
            tally = self.tally(&self.rows, &assumptions, effort);
        }
        let lenient =
            (tally.fails() && !candidates.is_empty()).then(|| self.with_roundings_as_noise(effort)).flatten();
        // Tuned code may pass an op, but only the plain reference fails one.
        if effort != Effort::Plain && lenient.is_none() && (tally.fails() || tally.has_non_finite_replay) {
            tally = self.tally(&self.rows, &assumptions, Effort::Plain);
        }
        let status = if tally.fails() && lenient.is_none() {
            Status::Wrong
        } else if tally.fails() || tally.slope().is_some() || self.is_noisy(&tally) {
            Status::Suspect
        } else {
            tally.oddity = self.own_check();
            if tally.oddity.is_some() { Status::Suspect } else { Status::Right }
        };
        Assessment { observed: self, status, tally, assumptions, lenient }
    }

    /// The assessment of an op whose inputs were only [screened](Sampling::Screen), if that shows it to be right.
    pub fn assess_screened(self, sampling: Sampling, plain: PlainRows) -> Option<Assessment<'a>> {
        let Some(inherited) = &self.inherited else {
            return Some(self.assess(plain)).filter(|assessment| assessment.status == Status::Right);
        };
        if inherited.has_met_edge || plain == PlainRows::All || self.other_convention().is_some() {
            return None;
        }
        let assumptions = self.assumptions(|_| Assumption::Noise);
        let tally = self.tally(&self.rows, &assumptions, Effort::Screen);
        let may_be_searched = self.span.as_ref().is_none_or(|span| span.is_searched_if_suspect(&tally));
        let is_right = tally.is_clean()
            && tally.is_within(sampling.share_of_limits())
            && !(self.is_noisy(&tally) && may_be_searched);
        is_right.then(|| Assessment {
            observed: self,
            status: Status::Right,
            tally,
            assumptions,
            lenient: None,
        })
    }

    /// For each step width, the first assumption under which its rows pass, and else the `nearest`.
    fn passing_assumptions(
        &self,
        nearest: &Assumptions,
        candidates: &[Assumption],
        effort: Effort,
    ) -> Assumptions {
        self.assumptions(|rows| {
            let nearest = nearest[&rows[0].step_width];
            let passes = |&each: &Assumption| !self.tally(rows, &self.assumptions(|_| each), effort).fails();
            let mut all = [nearest, Assumption::Unrounded].into_iter().chain(candidates.iter().copied());
            all.find(passes).unwrap_or(nearest)
        })
    }

    /// The assessment in which the declared roundings widen the scale and are not replayed, if the op passes that.
    fn with_roundings_as_noise(&self, effort: Effort) -> Option<Box<Assessment<'a>>> {
        let assumptions = self.assumptions(|_| Assumption::Noise);
        let tally = self.tally(&self.rows, &assumptions, effort);
        let status = if tally.slope().is_some() { Status::Suspect } else { Status::Right };
        (!tally.fails()).then(|| {
            Box::new(Assessment { observed: self.clone(), status, tally, assumptions, lenient: None })
        })
    }

    /// The replay and scale of `piece`, whose columns start at `first_column` of the output.
    pub fn expect(&self, piece: &Piece, first_column: usize, effort: Effort) -> Expectation {
        let rules = ops::rules(piece.op);
        if let OutputKind::Choice { expect, .. } = rules.output {
            let noise = self.inherited.as_ref().map(|inherited| &inherited.variance);
            return expect(piece, &piece.rows_of(&self.got), noise);
        }
        let mut expectation = (rules.expect)(piece, effort);
        if let Some(inherited) = &self.inherited {
            inherited.add_to(&mut expectation, &piece.rows, first_column);
        }
        expectation
    }

    /// Why the output passes only by another convention than the reference's, if it does.
    pub fn other_convention(&self) -> Option<&'static str> {
        let check = ops::rules(self.operands.op).other_convention?;
        let noise = self.inherited.as_ref().map(|inherited| &inherited.variance);
        self.operands.pieces(&self.rows).find_map(|piece| check(&piece, &piece.rows_of(&self.got), noise))
    }

    /// The assumption that `choose` gives for the rows of each step width.
    pub fn assumptions(&self, choose: impl Fn(&[Row]) -> Assumption) -> Assumptions {
        let mut by_width = BTreeMap::<usize, Vec<Row>>::new();
        self.rows.iter().for_each(|row| by_width.entry(row.step_width).or_default().push(*row));
        by_width.iter().map(|(&width, rows)| (width, choose(rows))).collect()
    }

    /// Whether the plain reference fails a row of the narrowest or of the widest steps, which run different kernels.
    pub fn plain_sample_fails(&self, assumptions: &Assumptions) -> bool {
        const COLUMNS: usize = 8;
        /// A recurrent op is replayed from position 0 on, so only its rows before this position are cheap.
        const RECURRENT_POSITIONS: usize = 8;
        let (op, with_rows) = (self.operands.op, ops::rules(self.operands.op).with_matrix_rows);
        let fails = |(&step_width, assumption): (&usize, &Assumption)| {
            let is_cheap = |row: &&Row| !op.is_recurrent() || row.position < RECURRENT_POSITIONS;
            let rows =
                Vec::from_iter(self.rows.iter().filter(|row| row.step_width == step_width).filter(is_cheap));
            // The bits of a result pick the sample, so that it differs from layer to layer and is the same in every run.
            let bits = u64::from(self.got[[rows.last()?.index, 0]].to_bits());
            let random = (bits.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize;
            let row = *rows[random % rows.len()];
            let (piece, mut columns) =
                (assumption.apply(self.operands.piece(&[row])), Vec::from_iter(0..self.operands.width));
            let part = with_rows.as_ref().map(|with_rows| {
                // The results of its matrices lie side by side in the output.
                let length = op.matrices()[0].rows();
                let first = (random / rows.len() % length).min(length.saturating_sub(COLUMNS));
                let chosen = first..length.min(first + COLUMNS);
                columns = (0..self.operands.width)
                    .step_by(length)
                    .flat_map(|start| start + first..start + chosen.end)
                    .collect();
                with_rows(chosen)
            });
            let expectation =
                self.expect(&Piece { op: part.as_ref().unwrap_or(op), ..piece }, 0, Effort::Plain);
            let got = Array2::from_shape_fn((1, columns.len()), |(_, at)| self.got[[row.index, columns[at]]]);
            let tally = Tally::of(&[Row { index: 0, ..row }], &got, &expectation, columns.len());
            Some(tally.fails() || tally.has_non_finite_replay)
        };
        let ends = assumptions.iter().take(1).chain(assumptions.iter().skip(1).last());
        self.inherited.is_none() && ends.filter_map(fails).any(|fails| fails)
    }

    /// The tally against a lower bound of the scale, if the op has one and that is enough to pass it.
    fn screen(&self, assumptions: &Assumptions) -> Option<Tally> {
        // After unrecorded ops a screen seldom passes. It is still worth trying where the whole scale is quadratic.
        let is_worth_it = self.inherited.is_none() || self.operands.op.is_recurrent();
        let has_screen = ops::rules(self.operands.op).has_screen && is_worth_it;
        let tally = has_screen.then(|| self.tally(&self.rows, assumptions, Effort::Screen))?;
        (tally.is_clean() && !self.is_noisy(&tally)).then_some(tally)
    }

    /// What the op's own check finds, if it has one.
    fn own_check(&self) -> Option<String> {
        let check = ops::rules(self.operands.op).own_check.filter(|_| self.inherited.is_none())?;
        check(self.operands.precision, &|count| {
            let rows = varied(&self.rows, count);
            let pieces = self.operands.pieces(&rows).map(|piece| (piece.rows_of(&self.got), piece));
            pieces.map(|(got, piece)| (Assumption::Noise.apply(piece), got)).collect()
        })
    }

    /// Whether the inherited noise is only estimated from the perturbed copies.
    fn is_sampled(&self) -> bool {
        self.inherited.as_ref().is_some_and(|inherited| inherited.is_sampled)
    }

    /// Whether errors that pass are still larger than healthy engines have them after unrecorded ops.
    ///
    /// The scales of element-wise ops have no slack, so a span of only those is as noisy as any recorded op.
    fn is_noisy(&self, tally: &Tally) -> bool {
        let has_slack = self.span.as_ref().is_none_or(UnrecordedSpan::mixes_values);
        self.is_sampled() && has_slack && tally.steady_rms().is_some_and(|rms| rms > USUAL_RMS)
    }

    /// Replays `rows` in parallel, and sums their errors.
    fn tally(&self, rows: &[Row], assumptions: &Assumptions, effort: Effort) -> Tally {
        let (operands, width) = (&self.operands, self.operands.width);
        let assumption = |row: &Row| assumptions[&row.step_width];
        let sources = if self.is_sampled() { SOURCES } else { width };
        let of_piece = |rows: Vec<Row>| {
            let mut tally = Tally::new(width, sources);
            for rows in rows.chunks(operands.rows_at_once()) {
                let piece = assumption(&rows[0]).apply(operands.piece(rows));
                match operands.op {
                    Op::Matmul(op) => tally = tally.append(self.tally_tiles(op, &piece, sources, effort)),
                    _ => tally.add(rows, &self.got, &self.expect(&piece, 0, effort)),
                }
            }
            tally
        };
        let alike = rows.chunk_by(|a, b| assumption(a) == assumption(b));
        let pieces: Vec<Vec<Row>> = alike.flat_map(|rows| operands.split(rows)).collect();
        // Sums are joined in a fixed order, so that no verdict depends on the threads.
        let mut all =
            parallel::map(pieces, of_piece).into_iter().fold(Tally::new(width, sources), Tally::append);
        all.rows.sort_by_key(|sums| sums.row.index);
        all
    }

    /// Takes a matmul a few columns at a time, so that they are judged while they are in the processor's cache.
    fn tally_tiles(&self, op: &Matmul, piece: &Piece, sources: usize, effort: Effort) -> Tally {
        let prepared = PreparedMatmul::new(op, piece, effort);
        let of_tile = |first: usize| {
            let columns = first..op.weight.rows().min(first + TILE_COLUMNS);
            let got = self.got.slice(s![.., columns.clone()]);
            let mut expectation = prepared.expect(columns, self.inherited.is_none().then_some(got));
            if let Some(inherited) = &self.inherited {
                inherited.add_to(&mut expectation, &piece.rows, first);
            }
            Tally::of(&piece.rows, &got, &expectation, sources)
        };
        let tiles = parallel::map((0..op.weight.rows()).step_by(TILE_COLUMNS), of_tile);
        tiles.into_iter().reduce(Tally::widen).expect("a matrix has rows")
    }

    /// The assumption whose replay is nearest to the engine's output on a few of `rows`.
    fn nearest_assumption(&self, rows: &[Row], candidates: &[Assumption]) -> Assumption {
        const SAMPLE_ROWS: usize = 4;
        if self.inherited.is_some() {
            // Rounding an input that is only known roughly does not reproduce the engine's rounding.
            return Assumption::Noise;
        }
        // One scale for a whole step can round all rows but an outlier's to zero. It takes both kinds to tell.
        let (earlier, last) = rows.split_at(rows.len().saturating_sub(SAMPLE_ROWS));
        let has_values = |row: &&Row| self.got.row(row.index).iter().any(|&y| y != 0.0);
        let outlier = earlier.iter().rfind(has_values).filter(|_| !last.iter().any(|row| has_values(&row)));
        let sample = Vec::from_iter(outlier.into_iter().chain(last).copied());
        let Some(piece) = candidates.first().and_then(|_| self.operands.pieces(&sample).next()) else {
            return Assumption::Unrounded;
        };
        let (op, columns) = tile_around(piece.op, self.operands.width / 2, self.operands.width);
        let (got, rules) = (piece.rows_of(&self.got).slice_move(s![.., columns]), ops::rules(&op));
        let distance = |assumption: Assumption| {
            let replay = rules.replay_rounded(&Piece { op: &op, ..assumption.apply(piece.clone()) });
            // A wrong factor on the result would drown out the rounding, so the best factor is taken out.
            without_factor(&got, &replay).pow2().sum()
        };
        let ranked = [Assumption::Unrounded].iter().chain(candidates).map(|&each| (distance(each), each));
        ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(Assumption::Unrounded, |(_, nearest)| nearest)
    }
}

/// At most `count` of `rows`, evenly spaced, and each with a token of its own.
pub(crate) fn varied(rows: &[Row], count: usize) -> Vec<Row> {
    let mut seen = BTreeSet::new();
    spread(&Vec::from_iter(rows.iter().filter(|row| seen.insert(row.token)).copied()), count)
}

/// At most `count` of `all`, evenly spaced from the first on.
pub(crate) fn spread<T: Clone>(all: &[T], count: usize) -> Vec<T> {
    all.iter().step_by(all.len().div_ceil(count.max(1)).max(1)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Allow, Encoding, Matmul, Op, Precision, Schedule, Timeline, Weight};
    use ndarray::ArcArray2;

    use super::{Assumption, ObservedOp, Operands};

    /// A sample that failed right results would only cost time, so no verdict would show it.
    #[test]
    fn the_plain_sample_passes_right_results_and_sees_either_kind_of_step() {
        let (mut rng, precision) = (fastrand::Rng::with_seed(1), Precision::F32);
        let timeline = Timeline::new(&Schedule::consecutive([&[1, 2, 3, 4, 5][..], &[6], &[7]]));
        for round in 0..20 {
            let mut random = |rows| ArcArray2::from_shape_simple_fn((rows, 32), || 2.0 * rng.f32() - 1.0);
            let (x, rows) = (random(7), 1 + 2 * round);
            let experts = [(); 3].map(|()| {
                let bytes = precision.encode(random(rows).as_slice().unwrap()).into();
                Weight::new("w", rows, 32, Encoding::Dense(precision, bytes)).unwrap()
            });
            let ids = ArcArray2::from_shape_fn((7, 2), |(row, slot)| ((row + slot) % 3) as f32);
            let bias = Some((0..rows).map(|row| row as f32 / 8.0).collect());
            for (op, inputs, width) in [
                (Op::Matmul(Matmul { weight: experts[0].clone(), bias }), vec![x.clone()], rows),
                (Op::ExpertMatmul(experts.into()), vec![x.clone(), ids], 2 * rows),
                (Op::Mul, vec![x.clone(), x], 32),
            ] {
                let (op, timeline, allow) = (&op, &timeline, Allow::default());
                let operands = Operands { op, inputs, width, timeline, precision, by_step: &[], allow };
                let right = operands.replay_fast(&timeline.rows);
                for wrong_width in [None, Some(1), Some(5)] {
                    let mut got = right.to_shared();
                    for row in timeline.rows.iter().filter(|row| Some(row.step_width) == wrong_width) {
                        got.row_mut(row.index).mapv_inplace(|y| y + 0.01);
                    }
                    let observed = ObservedOp::new(operands.clone(), &got, |_| true);
                    let fails = observed.plain_sample_fails(&observed.assumptions(|_| Assumption::Unrounded));
                    assert_eq!(fails, wrong_width.is_some(), "{round} {}", op.name());
                }
            }
        }
    }
}
