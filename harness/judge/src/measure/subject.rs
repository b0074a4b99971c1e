//! A wrong output as the measurements see it, and the way from a candidate to a finding.
//!
//! A *candidate* is what the output would be if the op had done one certain thing everywhere. It is screened on a few
//! wrong elements, and then held against the whole output in each [region](Area::regions) that the fault may keep to.

use layerdiff_core::{Op, Row};
use layerdiff_report::Observed;
use ndarray::Array2;

use crate::measure::area::{Area, Element};
use crate::measure::context::{Context, Tensor, bias_of};
use crate::ops::{Replay, WrongOp, z2};
use crate::stats::{Z_LIMIT, rms_limit};

/// A value of a candidate, and its squared scale where that may be wider than the right value's.
pub(super) type Value = (f64, f64);

/// The elements on which a candidate is screened.
const PROBES: usize = 48;

/// Some rows of a wrong output, with all that is known about it.
pub(super) struct Subject<'a> {
    pub wrong: &'a WrongOp<'a>,
    pub context: &'a Context<'a>,
    pub area: Area,
    probes: Vec<Element>,
}

/// A candidate that explains the output.
pub(super) struct Match {
    /// The region in which it holds, or nothing if it holds everywhere.
    pub region: String,
}

impl Match {
    /// The finding, for one that a rounding might give as well.
    pub fn observed(&self, id: &str, text: impl AsRef<str>) -> Observed {
        let comma = if self.region.is_empty() { "" } else { ", " };
        Observed::new(id, format!("{}{comma}{}", self.region, text.as_ref()))
    }

    /// The finding, for one that no rounding and no other checkpoint can give.
    pub fn proven(&self, id: &str, text: impl AsRef<str>) -> Observed {
        Observed { rules_out_rounding: true, ..self.observed(id, text) }
    }
}

impl<'a> Subject<'a> {
    /// `None` if no row is wrong.
    pub fn new(wrong: &'a WrongOp<'a>, context: &'a Context<'a>) -> Option<Self> {
        let of_expert =
            if let Op::ExpertMatmul(experts) = wrong.piece.op { Some(experts[0].rows()) } else { None };
        let area = Area::of(wrong, context.head, context.head.or(of_expert))?;
        Some(Self { wrong, context, probes: area.sample(PROBES), area })
    }

    pub fn op(&self) -> &'a Op {
        self.wrong.piece.op
    }

    pub fn width(&self) -> usize {
        self.wrong.got.ncols()
    }

    pub fn row(&self, row: usize) -> Row {
        self.wrong.piece.rows[row]
    }

    /// The relative error of one rounding in the engine.
    pub fn roundoff(&self) -> f64 {
        self.wrong.piece.precision.unit_roundoff()
    }

    /// The op's bias in a column, or 0.
    pub fn bias(&self, column: usize) -> f64 {
        bias_of(self.op()).map_or(0.0, |bias| bias[column % bias.len()].into())
    }

    /// The tensors of the output's width.
    pub fn alike(&self) -> impl Iterator<Item = &'a Tensor> + use<'a> {
        let width = self.width();
        self.context.tensors.iter().filter(move |tensor| tensor.width() == width)
    }

    /// What an element weighs in a fit. One that is not finite weighs nothing.
    pub fn weight(&self, at: Element) -> f64 {
        let (got, right) = (self.wrong.got[at], self.wrong.right[at]);
        let variance =
            self.wrong.allowed(self.wrong.variance[at], right, got) + (self.roundoff() * got).powi(2);
        if got.is_finite() && variance > 1e-100 { variance.recip() } else { 0.0 }
    }

    /// `y` as a candidate's value that took a rounding or two more than the right one.
    pub fn computed(&self, y: f64) -> Value {
        (y, 2.0 * (self.roundoff() * y).powi(2))
    }

    /// The squared error that a candidate's value leaves, over its squared scale.
    pub fn misfit(&self, at: Element, (y, variance): Value) -> f64 {
        let variance = self.wrong.variance[at].max(variance);
        z2(self.wrong.got[at], y, self.wrong.allowed(variance, self.wrong.right[at], y))
    }

    /// Whether `candidate` leaves no more than rounding in these wrong `elements`. It stops at the first that fails.
    pub fn fits(&self, elements: &[Element], candidate: impl Fn(Element) -> Value) -> bool {
        let (mut before, mut after) = (0.0, 0.0);
        for &at in elements {
            let misfit = self.misfit(at, candidate(at));
            if misfit > Z_LIMIT * Z_LIMIT {
                return false;
            }
            (before, after) = (before + self.misfit(at, (self.wrong.right[at], 0.0)), after + misfit);
        }
        2.0 * after < before && after <= rms_limit(elements.len()).powi(2) * elements.len() as f64
    }

    /// The match, if `candidate` explains the output in some region. It has this many `free` values.
    pub fn explain(&self, free: usize, candidate: impl Fn(Element) -> Value) -> Option<Match> {
        self.fits(&self.probes, &candidate).then_some(())?;
        let (right, all) = (&self.wrong.right, Array2::from_shape_fn(self.wrong.got.dim(), candidate));
        let mut explained = Vec::new();
        for region in &self.area.regions {
            let value = |at: Element| if region.contains(at) { all[at] } else { (right[at], 0.0) };
            let values = Array2::from_shape_fn(all.dim(), |at| value(at).0);
            let replay =
                Replay { values, free, variance: Some(Array2::from_shape_fn(all.dim(), |at| value(at).1)) };
            explained.extend(self.wrong.explains(&replay).map(|misfit| (misfit, region)));
        }
        // A narrow region was chosen by the errors, so it must fit clearly better than a wide one.
        let least = explained.iter().map(|(misfit, _)| *misfit).reduce(f64::min)?;
        let (_, region) = explained.into_iter().find(|(misfit, _)| *misfit <= 1.1 * least + 1e-9)?;
        Some(Match { region: region.words.clone() })
    }
}
