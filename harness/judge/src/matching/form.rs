//! Finds the form in which a recorded tensor holds a node's replay.

use std::collections::BTreeSet;
use std::f64::consts::LOG2_E;
use std::sync::Arc;

use layerdiff_core::Op;
use layerdiff_model::{Graph, Node, NodeId};
use layerdiff_report::wording::number;
use layerdiff_trace::{Form, Rescaling};
use ndarray::{ArcArray2, Array1, Array2, ArrayRef2, Axis};

use super::distance::{MARGIN, NEAR, distance, normalised};
use super::shift::Shift;
use crate::columns::{order, sequence, sources};
use crate::ops;

/// A fitted factor this near a round or a known one is taken as that one. The rest is a [`Shift`] or a fault.
pub(super) const SNAP: f64 = 0.03;
/// With fewer rows, a factor for each column would fit any tensor.
pub(super) const MIN_ROWS: usize = 4;
/// With fewer values, some form fits by chance.
const MIN_VALUES: usize = 16;

/// A form in terms that hold for every layer.
#[derive(Clone, Debug, Default)]
pub(super) struct FittedForm {
    /// For each of the reference's columns, the engine's.
    pub columns: Option<Arc<[usize]>>,
    scaling: Scaling,
    /// What is left to undo after those two.
    pub shift: Option<Shift>,
}

/// What the engine's values are, in terms of the reference's.
#[derive(Clone, Debug, Default)]
enum Scaling {
    #[default]
    Same,
    /// Times a factor, which `is_known` if the graph has it, as it has attention's scale.
    Times { factor: f64, is_known: bool },
    /// A norm's result before its weight, and with `has_bias`, before its bias too.
    Unweighted { has_bias: bool },
    /// A norm's result before its bias.
    Unbiased,
    /// Each column divided by a number of its own.
    ByColumn(Arc<[f64]>),
}

impl FittedForm {
    /// The form that takes `recorded` near `replay`, if there is one and it does clearly better than none. `hints` are
    /// orders of columns to try before searching.
    pub fn find<'h>(
        graph: &Graph,
        id: NodeId,
        recorded: &ArcArray2<f32>,
        replay: &ArcArray2<f32>,
        hints: impl Iterator<Item = &'h Arc<[usize]>>,
    ) -> Option<Self> {
        let (node, as_recorded) = (&graph.nodes[id], distance(recorded, replay));
        let is_wider = recorded.ncols() > node.width;
        let rows = recorded.outer_iter().filter(|row| !row[0].is_nan()).count();
        if recorded.ncols() < node.width || ops::rules(&node.op).is_choice() || rows * node.width < MIN_VALUES
        {
            return None;
        }
        // No op reads the logits, so none could undo a change in them.
        let is_final = id >= graph.output();
        let with = |columns: Option<Arc<[usize]>>| {
            let columns = columns.filter(|columns| is_wider || !columns.is_sorted());
            let picked = Self { columns, ..Self::default() };
            let values = picked.form(node).undo(recorded);
            let scaling = if is_final { Scaling::Same } else { Scaling::find(graph, id, &values, replay) };
            let fitted = Self { scaling, ..picked };
            let (left, margin) = (distance(&fitted.form(node).undo(recorded), replay), fitted.margin());
            let is_allowed = !is_final || fitted.is_only_cut();
            (is_allowed && left <= 2.0 * NEAR && left * margin < as_recorded).then_some(fitted)
        };
        let fits = |columns: &&Arc<[usize]>| {
            columns.len() == node.width && columns.iter().all(|&column| column < recorded.ncols())
        };
        let unpadded = is_wider.then(|| without_padding(recorded, node.width)).flatten();
        with(is_wider.then(|| (0..node.width).collect()))
            .or_else(|| hints.filter(fits).find_map(|columns| with(Some(columns.clone()))))
            .or_else(|| with(Some(unpadded.clone()?)))
            // Each value of a lone row is near some column of a wider tensor.
            .or_else(|| {
                moved_columns(recorded, replay)
                    .filter(|_| rows > 1 || !is_wider)
                    .find_map(|columns| with(Some(columns.into())))
            })
            .or_else(|| unpadded.map(|columns| Self { columns: Some(columns), ..Self::default() }))
    }

    /// How many times nearer than the plain record a form must come. One with free factors gains a little anywhere.
    fn margin(&self) -> f64 {
        if self.is_usual() { 1.1 } else { MARGIN }
    }

    /// Whether it is made of what engines are known to do, with no factor that was merely fitted.
    pub fn is_usual(&self) -> bool {
        !matches!(self.scaling, Scaling::ByColumn(_) | Scaling::Times { is_known: false, .. })
    }

    /// Whether, apart from its shift, it only moves or leaves out columns.
    pub fn keeps_values(&self) -> bool {
        matches!(self.scaling, Scaling::Same)
    }

    /// Whether, apart from its shift, it only leaves out other columns, which no op has to undo.
    pub fn is_only_cut(&self) -> bool {
        self.keeps_values() && self.columns.as_ref().is_none_or(|it| it.is_sorted())
    }

    /// Whether it leaves a tap as it is.
    pub fn is_empty(&self) -> bool {
        self.columns.is_none() && self.shift.is_none() && self.is_only_cut()
    }

    /// Whether any column has another index than the reference's.
    pub fn moves_columns(&self) -> bool {
        self.columns.iter().any(|columns| !columns.iter().copied().eq(0..columns.len()))
    }

    /// The same columns as the engine has them, with nothing undone.
    pub fn as_recorded(&self, recorded_width: usize) -> Self {
        let columns =
            self.columns.as_deref().filter(|columns| columns.len() < recorded_width).map(|columns| {
                let mut columns = columns.to_vec();
                columns.sort_unstable();
                columns.into()
            });
        Self { columns, ..Self::default() }
    }

    /// What an op that works on each column or head alone passes on of its input's form.
    pub fn passed_on(&self) -> Self {
        let is_uniform = matches!(self.scaling, Scaling::Times { .. });
        let columns = self.columns.as_deref().filter(|columns| !columns.is_sorted()).map(ranks);
        Self { columns, scaling: if is_uniform { self.scaling.clone() } else { Scaling::Same }, shift: None }
    }

    /// Whether the two are one way of writing an engine, in two layers.
    pub fn is_like(&self, other: &Self) -> bool {
        self.columns == other.columns
            && match (&self.scaling, &other.scaling) {
                (Scaling::Same, Scaling::Same) | (Scaling::Unbiased, Scaling::Unbiased) => true,
                (Scaling::Times { factor: a, .. }, Scaling::Times { factor: b, .. }) => {
                    (a / b - 1.0).abs() < SNAP
                }
                (Scaling::Unweighted { has_bias: a }, Scaling::Unweighted { has_bias: b }) => a == b,
                _ => false,
            }
    }

    /// The form for the tap of `node`.
    pub fn form(&self, node: &Node) -> Form {
        let rescaling = self.scaling.rescaling(node);
        let shifted = self.shift.as_ref().map(|shift| shift.after(rescaling.clone(), node.width));
        let rescaling = shifted.or(rescaling).map(Arc::new);
        Form { columns: self.columns.clone().filter(|columns| columns.len() == node.width), rescaling }
    }

    /// What a tap of `recorded_width` columns holds in this form, in words that follow its name.
    pub fn text(&self, graph: &Graph, id: NodeId, recorded_width: usize) -> String {
        let block = graph.blocks.iter().find(|block| block.nodes.contains(&id));
        let mut later = block.into_iter().flat_map(|block| id..block.nodes.end);
        let head = later.find_map(|id| ops::rules(&graph.nodes[id].op).head_width);
        let columns = self.columns.as_deref().unwrap_or_default();
        let place = self.as_recorded(recorded_width).columns;
        let place = place.map(|place| format!("lies in columns {} of {recorded_width}", sequence(&place)));
        let order = (!columns.is_sorted()).then(|| {
            let mut held = Vec::from_iter(0..columns.len());
            held.sort_by_key(|&column| columns[column]);
            format!("has its columns {}", order(&held, head))
        });
        let scaling = match &self.scaling {
            Scaling::Same => None,
            Scaling::Times { factor, .. } => Some(format!("is multiplied by {}", number(*factor))),
            Scaling::Unweighted { has_bias: false } => Some("lacks the norm's weight".to_owned()),
            Scaling::Unweighted { has_bias: true } => Some("lacks the norm's weight and bias".to_owned()),
            Scaling::Unbiased => Some("lacks the norm's bias".to_owned()),
            Scaling::ByColumn(_) => Some("has a factor on each column".to_owned()),
        };
        let shift = self.shift.as_ref().map(Shift::text);
        Vec::from_iter([place, order, scaling, shift].into_iter().flatten()).join(" and ")
    }
}

impl Scaling {
    /// The one that takes `recorded` nearest to `replay`. Free factors must do clearly better than the others.
    fn find(graph: &Graph, id: NodeId, recorded: &ArcArray2<f32>, replay: &ArcArray2<f32>) -> Self {
        let node = &graph.nodes[id];
        let left = |scaling: &Self| {
            let form = Form { columns: None, rescaling: scaling.rescaling(node).map(Arc::new) };
            distance(&form.undo(recorded), replay)
        };
        let [y, x] = normalised([replay, recorded]).map(|values| values.mapv(f64::from));
        let (products, squares) = ((&x * &y).sum_axis(Axis(0)), x.pow2().sum_axis(Axis(0)));
        let mut fixed = vec![Self::Same, Self::times(graph, id, squares.sum() / products.sum())];
        fixed.extend(norm_of(node).map(|(_, bias)| Self::Unweighted { has_bias: bias.is_some() }));
        fixed.extend(norm_of(node).and_then(|(_, bias)| bias).map(|_| Self::Unbiased));
        let scored = fixed.into_iter().map(|scaling| (left(&scaling), scaling));
        let (least, best) = scored.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        let divisors = (products / squares).mapv(|divisor| if divisor.is_finite() { divisor } else { 1.0 });
        let by_column = Self::ByColumn(divisors.into_iter().collect());
        if least > SNAP && y.nrows() >= MIN_ROWS && left(&by_column) * MARGIN < least {
            by_column
        } else {
            best
        }
    }

    /// Times `factor`, or the known or round factor that is nearly that.
    fn times(graph: &Graph, id: NodeId, factor: f64) -> Self {
        let off = |other: &f64| (other / factor - 1.0).abs();
        let known = known_factors(graph, id)
            .filter(|known| off(known) < SNAP)
            .min_by(|a, b| off(a).total_cmp(&off(b)));
        let round = factor.abs().log2().round().exp2().copysign(factor);
        match known {
            _ if !factor.is_normal() || off(&1.0) < SNAP => Self::Same,
            Some(factor) => Self::Times { factor, is_known: true },
            None => Self::Times {
                factor: if off(&round) < SNAP / 10.0 { round } else { factor },
                is_known: false,
            },
        }
    }

    fn rescaling(&self, node: &Node) -> Option<Rescaling> {
        let repeated =
            |values: &[f32]| Array1::from_shape_fn(node.width, |at| values[at % values.len()].into());
        let offsets = Array1::zeros(node.width);
        Some(match self {
            Self::Same => return None,
            Self::Times { factor, .. } => {
                Rescaling { factors: Array1::from_elem(node.width, 1.0 / factor), offsets }
            }
            Self::Unweighted { .. } => {
                let (weight, bias) = norm_of(node)?;
                Rescaling { factors: repeated(weight), offsets: bias.map_or(offsets, repeated) }
            }
            Self::Unbiased => Rescaling { factors: offsets + 1.0, offsets: repeated(norm_of(node)?.1?) },
            Self::ByColumn(divisors) => Rescaling { factors: divisors.iter().copied().collect(), offsets },
        })
    }
}

/// A norm's weight and bias.
fn norm_of(node: &Node) -> Option<(&[f32], Option<&[f32]>)> {
    match &node.op {
        Op::RmsNorm(op) => Some((&op.weight, None)),
        Op::LayerNorm(op) => Some((&op.weight, op.bias.as_deref())),
        _ => None,
    }
}

/// The factors that an engine may move into or out of node `id`: the constants of its block. Attention's scale may be
/// split between queries and keys, and may include the log₂ e of a softmax that uses powers of two.
fn known_factors(graph: &Graph, id: NodeId) -> impl Iterator<Item = f64> {
    let block = graph.blocks.iter().filter(move |block| block.nodes.contains(&id));
    block.flat_map(|block| &graph.nodes[block.nodes.clone()]).flat_map(|node| match &node.op {
        Op::Scale(factor) => vec![*factor, 1.0 / factor],
        op => {
            let scales = op.as_attention().into_iter().flat_map(|op| [op.scale, op.scale * LOG2_E]);
            scales.flat_map(|scale| [scale, scale.sqrt()]).collect()
        }
    })
}

/// The place of each of `columns` among them, in rising order.
fn ranks(columns: &[usize]) -> Arc<[usize]> {
    let mut sorted = columns.to_vec();
    sorted.sort_unstable();
    columns.iter().map(|column| sorted.partition_point(|other| other < column)).collect()
}

/// The columns that are not the same in every row, if there are just `width` of them.
fn without_padding(recorded: &ArrayRef2<f32>, width: usize) -> Option<Arc<[usize]>> {
    let rows = Vec::from_iter(recorded.outer_iter().filter(|row| !row[0].is_nan()));
    let is_used = |&column: &usize| match &rows[..] {
        [only] => only[column].is_normal(),
        _ => rows.iter().any(|row| row[column] != rows[0][column]),
    };
    Some((0..recorded.ncols()).filter(is_used).collect::<Arc<[usize]>>()).filter(|used| used.len() == width)
}

/// Where the columns of `replay` lie in `recorded`: first if they have the same values there, or all one factor more,
/// and then if each has a factor of its own.
fn moved_columns(recorded: &ArrayRef2<f32>, replay: &ArrayRef2<f32>) -> impl Iterator<Item = Vec<usize>> {
    // Padding may be infinite, and only rows that were not recorded are to be left out.
    let [y, x] = normalised([replay, &recorded.mapv(|value| if value.is_infinite() { 0.0 } else { value })]);
    let factor = if x.dim() == y.dim() { (y.pow2().sum() / x.pow2().sum()).sqrt() } else { 1.0 };
    let unit = |values: &Array2<f32>| values / &(values.pow2().sum_axis(Axis(0)).sqrt() + f32::MIN_POSITIVE);
    let found = [false, true].into_iter().filter_map(move |is_by_column| match is_by_column {
        false => sources(y.view(), (&x * factor).view()),
        true => (y.nrows() >= MIN_ROWS).then(|| sources(unit(&y).view(), unit(&x).view())).flatten(),
    });
    // In a few rows a wrong column is near some other one by chance, and that one is then taken twice.
    found.filter(|columns| BTreeSet::from_iter(columns).len() == columns.len())
}
