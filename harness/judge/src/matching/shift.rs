//! Fits a factor near 1, or a missing bias, to what is left between a tap and its replay.

use std::iter::successors;
use std::sync::Arc;

use layerdiff_core::{Matmul, Op};
use layerdiff_model::{Graph, NodeId};
use layerdiff_report::wording::number;
use layerdiff_trace::Rescaling;
use ndarray::{ArcArray2, Array1, ArrayRef2, Axis, aview1};

use super::distance::{NEAR, distance, is_finite, normalised};
use super::form::{MIN_ROWS, SNAP};

/// A part of a form that looks like a common fault, so that it needs more evidence than the others do.
#[derive(Clone, Debug)]
pub(super) enum Shift {
    /// The engine's values are the reference's times this, as when a calibrated scale happens to be near 1.
    Factor(f64),
    /// They lack this much in each column, as when a bias is folded into the next one.
    Offsets(Arc<Array1<f64>>),
}

impl Shift {
    /// The one that takes `recorded` nearest to the `replay` of node `id`, if that is near and a gain.
    pub fn find(
        graph: &Graph,
        id: NodeId,
        recorded: &ArcArray2<f32>,
        replay: &ArcArray2<f32>,
    ) -> Option<Self> {
        /// Whatever is fitted gains a little on any tensor.
        const GAIN: f64 = 1.1;
        (recorded.dim() == replay.dim()).then_some(())?;
        let [y, x] = normalised([replay, recorded]).map(|values| values.mapv(f64::from));
        (y.nrows() >= MIN_ROWS).then_some(())?;
        let factor =
            Some(x.pow2().sum() / (&x * &y).sum()).filter(|factor| (factor - 1.0).abs() < 2.0 * SNAP);
        let offsets =
            missing_bias(graph, id, &(replay - recorded)).map(|offsets| Self::Offsets(offsets.into()));
        let all = factor.map(Self::Factor).into_iter().chain(offsets);
        let scored = all.map(|shift| {
            let mut undone = recorded.clone();
            shift.after(None, replay.ncols()).apply(&mut undone);
            (distance(&undone, replay), shift)
        });
        let (left, best) = scored.min_by(|a, b| a.0.total_cmp(&b.0))?;
        (left <= NEAR && left * GAIN < distance(recorded, replay)).then_some(best)
    }

    /// What undoes the `first` rescaling of a tap with `width` columns, and then this shift.
    pub fn after(&self, first: Option<Rescaling>, width: usize) -> Rescaling {
        let Rescaling { factors, offsets } = first
            .unwrap_or_else(|| Rescaling { factors: Array1::ones(width), offsets: Array1::zeros(width) });
        match self {
            Self::Factor(factor) => Rescaling { factors: factors / *factor, offsets: offsets / *factor },
            Self::Offsets(missing) => Rescaling { factors, offsets: offsets + &**missing },
        }
    }

    /// Words that follow the tap's name.
    pub fn text(&self) -> String {
        match self {
            Self::Factor(factor) => format!("has an extra factor of {}", number(*factor)),
            Self::Offsets(_) => "lacks a bias".to_owned(),
        }
    }
}

/// The bias that explains these `errors` of node `id`, which is its own or, for attention, that of its values.
fn missing_bias(graph: &Graph, id: NodeId, errors: &ArrayRef2<f32>) -> Option<Array1<f64>> {
    /// A fused product may lack its bias in some parts alone. Rounding hides a small bias, so this many columns decide together.
    const COLUMNS: usize = 8;
    let mean_error = || {
        let rows = Vec::from_iter((0..errors.nrows()).filter(|&row| is_finite(errors.row(row))));
        errors.select(Axis(0), &rows).mapv(f64::from).mean_axis(Axis(0))
    };
    let node = &graph.nodes[id];
    if node.op.as_attention().is_some() {
        // The mean has some rounding in it, so each column takes the nearest number in the bias.
        let mut earlier = successors(node.inputs.get(2), |&&id| graph.nodes[id].inputs.first());
        let product = earlier.find(|&&id| graph.nodes[id].op.is_matmul())?;
        let mut bias = bias_of(&graph.nodes[*product].op)?.to_vec();
        bias.sort_by(f64::total_cmp);
        return Some(mean_error()?.mapv(|mean| {
            let around = bias.iter().skip(bias.partition_point(|&x| x < mean).saturating_sub(1)).take(2);
            around.copied().min_by(|a, b| (a - mean).abs().total_cmp(&(b - mean).abs())).unwrap_or(mean)
        }));
    }
    let (mut bias, mean) = (bias_of(&node.op)?, mean_error()?);
    for (mut bias, mean) in
        bias.axis_chunks_iter_mut(Axis(0), COLUMNS).zip(mean.axis_chunks_iter(Axis(0), COLUMNS))
    {
        if 2.0 * bias.dot(&mean) < bias.dot(&bias) {
            bias.fill(0.0);
        }
    }
    Some(bias)
}

fn bias_of(op: &Op) -> Option<Array1<f64>> {
    let Op::Matmul(Matmul { bias: Some(bias), .. }) = op else { return None };
    Some(aview1(bias).mapv(f64::from))
}
