//! Known mistakes, each written once as a wrong variant of an op. The same code plants a fault and recognises one.

use std::sync::OnceLock;

use layerdiff_core::Op;
use layerdiff_model::{Graph, NodeId};
use ndarray::{ArcArray2, Array2, ArrayView1};

use crate::ops::shared::piece::Piece;
use crate::ops::shared::rules::OpRules;

type Guesses = fn(&Site) -> Vec<Guess>;

/// A wrong variant of an op.
#[derive(Debug)]
pub struct Mistake {
    /// The name that reports and `--inject` use.
    pub id: &'static str,
    /// The mistake in words, with `{}` where its value goes.
    pub(crate) text: &'static str,
    /// Whether a guess's value is a number for the report to quote.
    pub(crate) has_value: bool,
    /// The least value that makes sense. A fit that ends below it has only imitated some other mistake.
    pub(crate) min_value: f64,
    /// The guesses to try, of which the first is the one to plant. There are none if it cannot apply.
    pub(crate) guesses: Guesses,
    pub(crate) kind: MistakeKind,
    /// `None` if the mistake cannot be made in this op.
    pub(crate) run: fn(&Site, Guess) -> Option<Array2<f64>>,
}

/// What is free in a mistake, which decides how it is fitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MistakeKind {
    /// Only the guesses are possible.
    Listed,
    /// The value is a real number near a guess.
    Real,
    /// As `Real`, for a factor on the whole result. It is tried in every search, even a shortened one.
    Factor,
    /// As `Real`, in the column of the site's spot alone.
    OneColumn,
    /// In the element at the site's spot alone.
    OneElement,
    /// As `Listed`, for a rounding, which can be reproduced only from exactly the engine's inputs.
    Rounding,
}

/// A choice for the free parts of a mistake.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Guess {
    /// The number that the report quotes, such as an eps.
    pub value: f64,
    /// Picks among forms of the same mistake.
    pub form: usize,
}

/// Another tensor of the same layer, which an op could be fed by mistake.
#[derive(Clone, Debug)]
pub struct Neighbour {
    /// Its tap.
    pub name: String,
    /// Its values over the whole run.
    pub values: ArcArray2<f32>,
}

impl Neighbour {
    /// If node `id` weighs experts that were chosen with a bias, that bias for each of `rows` tokens.
    pub fn router_bias(graph: &Graph, id: NodeId, rows: usize) -> Option<Self> {
        let (Op::ExpertWeights(_), &[_, ids]) = (&graph.nodes[id].op, &graph.nodes[id].inputs[..]) else {
            return None;
        };
        let Op::ChooseExperts(choice) = &graph.nodes[ids].op else { return None };
        let bias = choice.bias.as_ref()?;
        let values = ArcArray2::from_shape_fn((rows, bias.len()), |(_, expert)| bias[expert]);
        Some(Self { name: format!("the bias of {}", graph.nodes[ids].name()), values })
    }
}

/// The place where a mistake is made: a piece of an op, and what else the wrong op could reach from there.
pub(crate) struct Site<'a> {
    /// For a large matmul, this has only some rows of the weights.
    pub piece: Piece<'a>,
    /// The op with all of its weights.
    pub whole: &'a Op,
    /// Where the piece's output starts in that of the whole op.
    pub first_column: usize,
    /// The row and column of the piece's output at which a local mistake is made.
    pub spot: (usize, usize),
    pub neighbours: &'a [Neighbour],
    rules: OpRules<'a>,
    right: OnceLock<Array2<f64>>,
}

impl<'a> Site<'a> {
    /// `rules` are those of the piece's op. The spot starts at an arbitrary place, which is where faults are planted.
    pub fn new(piece: Piece<'a>, rules: OpRules<'a>, neighbours: &'a [Neighbour]) -> Self {
        let spot = (piece.rows.len() / 2, 11);
        Self { whole: piece.op, piece, first_column: 0, spot, neighbours, rules, right: OnceLock::new() }
    }

    /// The right result.
    pub fn right(&self) -> &Array2<f64> {
        self.right.get_or_init(|| self.replay(&self.piece))
    }

    /// The first input.
    pub fn x(&self) -> &Array2<f64> {
        &self.piece.inputs[0]
    }

    /// The spot, moved inside the output if that is narrow.
    pub fn spot(&self) -> (usize, usize) {
        (self.spot.0, self.spot.1.min(self.right().ncols() - 1))
    }

    /// Another op on the same inputs, as a mistake gives it.
    pub fn as_op(&self, op: Op) -> Option<Array2<f64>> {
        Some(self.piece.replay_as(&op))
    }

    /// The right op on changed inputs.
    pub fn with_inputs(&self, change: impl FnOnce(&mut [Array2<f64>])) -> Array2<f64> {
        let mut piece = self.piece.clone();
        change(&mut piece.inputs);
        self.replay(&piece)
    }

    /// The right op, if `value` gives each slot of the second input from the right values of that token's slots.
    pub fn with_slots(&self, value: fn(ArrayView1<f64>, usize) -> f64) -> Array2<f64> {
        let right = &self.piece.inputs[1];
        let wrong = Array2::from_shape_fn(right.dim(), |(row, slot)| value(right.row(row), slot));
        self.with_inputs(|inputs| inputs[1] = wrong)
    }

    /// Mistakes in the simple ops are made from the reference's parts, so one that changes nothing must match it exactly.
    fn replay(&self, piece: &Piece) -> Array2<f64> {
        let is_costly = self.rules.has_matrix() || piece.op.has_history();
        if is_costly { self.rules.replay_rounded(piece) } else { piece.replay() }
    }
}

impl Mistake {
    /// The mistake in words, with `N` for its value.
    pub fn description(&self) -> String {
        self.text.replace("{}", "N").replace("{name}", "another tensor")
    }

    /// A mistake with no free parts. It applies to no op until it is told what it [gives](Self::gives).
    pub(crate) const fn new(id: &'static str, text: &'static str) -> Self {
        let (kind, min_value) = (MistakeKind::Listed, f64::NEG_INFINITY);
        Self { id, text, has_value: false, min_value, guesses: |_| forms(1), kind, run: |_, _| None }
    }

    /// The wrong op's result for one guess, or `None` if the mistake cannot be made at that site.
    pub(crate) const fn gives(self, run: fn(&Site, Guess) -> Option<Array2<f64>>) -> Self {
        Self { run, ..self }
    }

    /// It has several forms, and no number to quote.
    pub(crate) const fn with_forms(self, guesses: Guesses) -> Self {
        Self { guesses, ..self }
    }

    /// It has a value, which is one of `guesses`.
    pub(crate) const fn with_values(self, guesses: Guesses) -> Self {
        Self { guesses, has_value: true, ..self }
    }

    /// It has a value, which is a real number near one of `guesses`.
    pub(crate) const fn fitted_from(self, guesses: Guesses) -> Self {
        self.with_values(guesses).of_kind(MistakeKind::Real)
    }

    pub(crate) const fn at_least(self, min_value: f64) -> Self {
        Self { min_value, ..self }
    }

    pub(crate) fn has_real_value(&self) -> bool {
        !matches!(self.kind, MistakeKind::Listed | MistakeKind::Rounding)
    }

    /// Whether its free value is enough to fit a few wrong elements by chance.
    pub(crate) fn can_overfit(&self) -> bool {
        matches!(self.kind, MistakeKind::Real | MistakeKind::Factor | MistakeKind::OneColumn)
    }

    /// Whether it is placed wherever the worst error is, so that it fits any lone outlier.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.kind, MistakeKind::OneColumn | MistakeKind::OneElement)
    }

    pub(crate) const fn of_kind(self, kind: MistakeKind) -> Self {
        Self { kind, ..self }
    }
}

/// One guess for each value.
pub(crate) fn values(values: impl IntoIterator<Item = f64>) -> Vec<Guess> {
    values.into_iter().map(|value| Guess { value, form: 0 }).collect()
}

/// One guess for each form.
pub(crate) fn forms(count: usize) -> Vec<Guess> {
    (0..count).map(|form| Guess { value: 0.0, form }).collect()
}

/// The lengths that a loop over `length` values may leave out at its end: a tile, or what tiles leave over.
pub(crate) fn tails(length: usize) -> Vec<Guess> {
    let tiles = (0..11).map(|power| 1 << power);
    let mut tails: Vec<usize> =
        tiles.flat_map(|tile| [tile, length % tile]).chain([2, 3, length / 2]).collect();
    tails.retain(|tail| (1..length).contains(tail));
    tails.sort_unstable();
    tails.dedup();
    values(tails.into_iter().map(|tail| tail as f64))
}
