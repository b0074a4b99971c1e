//! Known mistakes, each written once as a wrong variant of an op. The same code plants a fault and
//! recognises one.

mod any_op;
mod attention;
mod dequant;
mod elementwise;
mod experts;
mod matmul;
mod norm;
mod recurrent;
mod rope;

use std::sync::OnceLock;

use layerdiff_core::Op;
use layerdiff_cpu::fast::Rowwise;
use layerdiff_report::Cause;
use ndarray::{ArcArray2, Array2};

use crate::case::Case;
use crate::scale::replay_fast;

/// A wrong variant of an op.
#[derive(Debug)]
pub struct Mistake {
    /// The name that reports and `--inject` use.
    pub id: &'static str,
    /// The mistake in words, with `{}` where its value goes.
    text: &'static str,
    /// The settings to try, of which the first is the one to plant. None, if it cannot apply.
    guesses: fn(&Scene) -> Vec<Setting>,
    kind: Kind,
    /// `None` if the mistake cannot be made in this op.
    run: fn(&Scene, Setting) -> Option<Array2<f64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Only the guesses are possible.
    Listed,
    /// The value is a real number near a guess.
    Real,
    /// As `Real`, in the column of the scene's spot alone.
    OneColumn,
    /// In the element at the scene's spot alone.
    OneElement,
    /// As `Listed`, for a rounding, which can be reproduced only from exactly the engine's inputs.
    Rounding,
}

/// The free parts of a mistake.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Setting {
    /// What the report quotes.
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

/// What a mistake works on.
pub(crate) struct Scene<'a> {
    /// For a large matmul, this has only some rows of the weights.
    pub case: Case<'a>,
    /// The op with all of its weights.
    pub whole: &'a Op,
    /// Where the case's output starts in that of the whole op.
    pub first_column: usize,
    /// The row and column of the case's output at which a local mistake is made.
    pub spot: (usize, usize),
    pub neighbours: &'a [Neighbour],
    right: OnceLock<Array2<f64>>,
}

impl<'a> Scene<'a> {
    pub fn new(case: Case<'a>, neighbours: &'a [Neighbour]) -> Self {
        let spot = (case.rows.len() / 2, 11);
        Self { whole: case.op, case, first_column: 0, spot, neighbours, right: OnceLock::new() }
    }

    /// The right result.
    pub fn right(&self) -> &Array2<f64> {
        self.right.get_or_init(|| replay(&self.case))
    }

    fn x(&self) -> &Array2<f64> {
        &self.case.inputs[0]
    }

    /// The spot, moved inside the output if that is narrow.
    fn spot(&self) -> (usize, usize) {
        (self.spot.0, self.spot.1.min(self.right().ncols() - 1))
    }

    /// The right op on changed inputs.
    fn with_inputs(&self, change: impl FnOnce(&mut [Array2<f64>])) -> Array2<f64> {
        let mut case = self.case.clone();
        change(&mut case.inputs);
        replay(&case)
    }
}

impl Mistake {
    /// Every known mistake, with those that any op can make last.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        let groups = [
            rope::ALL,
            norm::ALL,
            attention::ALL,
            matmul::ALL,
            dequant::ALL,
            elementwise::ALL,
            experts::ALL,
            recurrent::ALL,
            any_op::ALL,
        ];
        groups.into_iter().flatten()
    }

    /// The mistake with this id.
    pub fn named(id: &str) -> Option<&'static Self> {
        Self::all().find(|mistake| mistake.id == id)
    }

    /// The mistake in words, with `N` for its value.
    pub fn description(&self) -> String {
        self.text.replace("{}", "N").replace("{name}", "another tensor")
    }

    const fn fixed(
        id: &'static str,
        text: &'static str,
        run: fn(&Scene, Setting) -> Option<Array2<f64>>,
    ) -> Self {
        Self { id, text, guesses: |_| vec![Setting::default()], kind: Kind::Listed, run }
    }

    pub(crate) fn guesses(&self, scene: &Scene) -> Vec<Setting> {
        (self.guesses)(scene)
    }

    pub(crate) fn run(&self, scene: &Scene, setting: Setting) -> Option<Array2<f64>> {
        (self.run)(scene, setting)
    }

    pub(crate) fn has_real_value(&self) -> bool {
        matches!(self.kind, Kind::Real | Kind::OneColumn | Kind::OneElement)
    }

    /// Whether its free value is enough to fit a few wrong elements by chance.
    pub(crate) fn can_overfit(&self) -> bool {
        matches!(self.kind, Kind::Real | Kind::OneColumn)
    }

    /// Whether it is placed wherever the worst error is, so that it fits any lone outlier.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.kind, Kind::OneColumn | Kind::OneElement)
    }

    pub(crate) fn is_rounding(&self) -> bool {
        self.kind == Kind::Rounding
    }

    const fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn cause(&self, scene: &Scene, setting: Setting) -> Cause {
        // Five significant digits.
        let value = format!("{:.4e}", setting.value).parse().unwrap_or(setting.value);
        let shown = if value != 0.0 && !(1e-3..1e9).contains(&f64::abs(value)) {
            format!("{value:e}")
        } else {
            value.to_string()
        };
        let mut text = self.text.replace("{}", &shown);
        if let Some(neighbour) = scene.neighbours.get(setting.form) {
            text = text.replace("{name}", &neighbour.name);
        }
        Cause { id: self.id.to_owned(), text, value: self.text.contains("{}").then_some(value) }
    }
}

/// One setting for each value.
fn values(values: impl IntoIterator<Item = f64>) -> Vec<Setting> {
    values.into_iter().map(|value| Setting { value, form: 0 }).collect()
}

/// One setting for each form.
fn forms(count: usize) -> Vec<Setting> {
    (0..count).map(|form| Setting { value: 0.0, form }).collect()
}

/// The lengths that a loop over `length` values may leave out at its end: a tile, or what tiles leave over.
fn tails(length: usize) -> Vec<Setting> {
    let tiles = (0..11).map(|power| 1 << power);
    let mut tails: Vec<usize> =
        tiles.flat_map(|tile| [tile, length % tile]).chain([2, 3, length / 2]).collect();
    tails.retain(|tail| (1..length).contains(tail));
    tails.sort_unstable();
    tails.dedup();
    values(tails.into_iter().map(|tail| tail as f64))
}

/// Mistakes in the simple ops are made from the reference's parts, so one that changes nothing must match it exactly.
fn replay(case: &Case) -> Array2<f64> {
    if Rowwise::of(case.op).is_some() { case.replay() } else { replay_fast(case) }
}
