//! Everything that the rest of the judge may ask about an op.

use std::ops::Range;

use layerdiff_core::{Op, Precision, Rounding};
use layerdiff_cpu::simd::map;
use layerdiff_report::Observed;
use ndarray::Array2;

use crate::ops::shared::measurement::WrongOp;
use crate::ops::shared::piece::Piece;
use crate::ops::shared::scale::stored;
use crate::rounding::{Scheme, schemes};
use crate::stats::Expectation;

/// How much work goes into a replay and its scale. An op that has only one way may ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// As `Fast`, with a lower bound of the scale that leaves out its costliest terms. It can only pass an op. It
    /// serves unrecorded ops too, so it must not be above the scale of `Unrecorded` either.
    Screen,
    /// The tuned kernels, which are enough to pass an op.
    Fast,
    /// As `Fast`, with every term that can matter, for an op that was not recorded and so gets no second look.
    Unrecorded,
    /// The plain f64 reference, which confirms a fault. No value may come from tuned code.
    Plain,
}

impl Effort {
    /// The result of `piece`, from the plain reference or from the tuned kernels.
    pub fn replay(self, piece: &Piece) -> Array2<f64> {
        if self == Self::Plain { piece.replay() } else { piece.replay_fast() }
    }
}

/// What each value of an op's output is made from.
#[derive(Clone, Copy)]
pub(crate) enum OutputKind {
    /// It is a weight, so it shows nothing of the engine's arithmetic.
    Lookup,
    /// It is an index, which has no scale. Near a tie, several are right. If any input was not recorded, both
    /// functions take the mean variance of each row of the run, with a column for each input.
    Choice {
        /// What the engine should have chosen, given what it did choose.
        expect: fn(&Piece, &Array2<f64>, Option<&Array2<f32>>) -> Expectation,
        /// What an engine that did not record its choice must have chosen, or NaN where that is open.
        infer: fn(&Piece, Option<&Array2<f32>>) -> Array2<f64>,
    },
    /// It is one input value times a constant. That may be exact, so it shows no more than the input does.
    Scaled,
    /// It is a small whole number, such as the result of a comparison. Every type holds it.
    Whole,
    /// It depends on one value of each input.
    Elementwise,
    /// It depends on many input values, so the noise that it inherits has many sources.
    Mixed,
}

/// Where a small change in an element of an input makes a large one in the result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Edge {
    /// The result jumps where the first input is 0.
    Zero,
    /// It jumps where the first input is a whole number.
    Whole,
    /// It jumps where the two inputs are equal.
    Tie,
    /// It is infinite or undefined where this input reaches this value.
    Pole { input: usize, at: f32 },
    /// As a `Pole` of the first input at 0, except where the second is a whole number that is not negative.
    Power,
}

/// Gives pieces that cover at most this many rows with different tokens, each with the engine's output on its rows.
pub(crate) type Sampler<'a> = &'a dyn Fn(usize) -> Vec<(Piece<'a>, Array2<f64>)>;
type Expect<'a> = Box<dyn Fn(&Piece, Effort) -> Expectation + Sync + 'a>;
type OwnCheck<'a> = Box<dyn Fn(Precision, Sampler) -> Option<String> + Sync + 'a>;
type OtherConvention = fn(&Piece, &Array2<f64>, Option<&Array2<f32>>) -> Option<&'static str>;
type Measure<'a> = Box<dyn Fn(&WrongOp) -> Option<Observed> + Sync + 'a>;
type ExplainsBits<'a> = Box<dyn Fn(&Piece, [&Array2<f64>; 3]) -> bool + Sync + 'a>;

/// What the judge knows about one op.
///
/// A wrong value in the first four fields gives wrong verdicts, so [`OpRules::new`] asks every op for them. The others
/// only add speed, a further check or a better description, and start as absent.
pub(crate) struct OpRules<'a> {
    pub output: OutputKind,
    /// The declared roundings that can change its result.
    pub roundings: &'static [Rounding],
    /// The relative error of every result, if the engine holds the op's constants in this type.
    pub constant_bias: Box<dyn Fn(Precision) -> f64 + Sync + 'a>,
    /// Replays a piece, and gives the error scale of each element.
    pub expect: Expect<'a>,

    /// Whether `expect` is cheaper under [`Effort::Screen`].
    pub has_screen: bool,
    /// The columns of one head, by which a fault's pattern is described.
    pub head_width: Option<usize>,
    /// For an op that multiplies by matrices, the same op with only these rows of each, which is cheap to replay.
    pub with_matrix_rows: Option<Box<dyn Fn(Range<usize>) -> Op + Sync + 'a>>,
    /// Whether a row of its output is a set, whose order no later op depends on. The engine's rows are then sorted as the
    /// reference's are: ascending, with negative padding last.
    pub sorts_rows: bool,
    /// Whether every known mistake is tried in every layer, as that costs next to nothing.
    pub is_always_searched: bool,
    /// The values that a piece should have, where the usual number of rows is too few to be efficient.
    pub piece_values: usize,
    /// Before this position, the op only copies values and so rounds nothing.
    pub copies_until: Option<usize>,
    /// Whether its result is exact, as a maximum is. Unlike a plain copy, it is a place where a fault may lie.
    pub rounds_nothing: bool,
    /// An op that has an edge must state it, or the noise of unrecorded inputs may fail a healthy engine.
    pub edge: Option<Edge>,
    /// Looks for an error that no general test shows, and puts it in words. That makes the op suspect. It is given the
    /// finest type of any step, and runs only if the op's inputs were recorded.
    pub own_check: Option<OwnCheck<'a>>,
    /// For an op whose own check compares bits: given `[got, right, replay]`, whether the replay of a mistake has the
    /// engine's bits where the right result does not.
    pub explains_bits: Option<ExplainsBits<'a>>,
    /// Solves for what the op did, once it is proven wrong. The measurements that suit any op are made besides.
    pub measure: Option<Measure<'a>>,
    /// Given a piece, the engine's output and the noise of unrecorded inputs, says if that output passes only by another
    /// convention than the reference's, which is then a gap.
    pub other_convention: Option<OtherConvention>,
}

/// The `constant_bias` of an op whose constants, if it has any, do not all round one way.
pub(crate) const UNBIASED: fn(Precision) -> f64 = |_| 0.0;

impl<'a> OpRules<'a> {
    pub fn new(
        output: OutputKind,
        roundings: &'static [Rounding],
        constant_bias: impl Fn(Precision) -> f64 + Sync + 'a,
        expect: impl Fn(&Piece, Effort) -> Expectation + Sync + 'a,
    ) -> Self {
        Self {
            output,
            roundings,
            constant_bias: Box::new(constant_bias),
            expect: Box::new(expect),
            has_screen: false,
            head_width: None,
            with_matrix_rows: None,
            sorts_rows: false,
            is_always_searched: false,
            piece_values: 0,
            copies_until: None,
            rounds_nothing: false,
            edge: None,
            own_check: None,
            explains_bits: None,
            measure: None,
            other_convention: None,
        }
    }

    /// Those of an op that [rounds nothing](Self::rounds_nothing).
    pub fn exact(output: OutputKind) -> Self {
        Self { rounds_nothing: true, ..Self::new(output, &[], UNBIASED, expect_copy) }
    }

    pub fn is_choice(&self) -> bool {
        matches!(self.output, OutputKind::Choice { .. })
    }

    /// Whether the op multiplies by a matrix, or looks rows up in one.
    pub fn has_matrix(&self) -> bool {
        self.with_matrix_rows.is_some() || matches!(self.output, OutputKind::Lookup)
    }

    /// The known ways of doing `rounding` to this op's operands.
    pub fn schemes(&self, rounding: Rounding) -> Vec<Scheme> {
        let is_affected = self.roundings.contains(&rounding);
        if is_affected { schemes(rounding, self.has_matrix(), self.head_width) } else { Vec::new() }
    }

    /// The result from the tuned kernels, with the matrices rounded if `piece` says so.
    pub fn replay_rounded(&self, piece: &Piece) -> Array2<f64> {
        let is_rounded = piece.weights.is_some_and(|rounded| rounded.is_replayed);
        if is_rounded { (self.expect)(piece, Effort::Fast).value } else { piece.replay_fast() }
    }
}

/// The scale of an op that only copies values, which may be a cast.
pub(crate) fn expect_copy(piece: &Piece, _: Effort) -> Expectation {
    let (value, precision) = (piece.replay(), piece.precision);
    let variance = map([&value], move |[y]| stored(precision, y));
    Expectation::unbiased(value, variance, precision)
}
