//! A case in a few numbers, which can be listed, drawn at random and shrunk.

use std::sync::Arc;

use layerdiff_core::{Activation, Allow, Factors, Op, Precision, Schedule, Stage, Step};
use layerdiff_judge::Settings;
use ndarray::ArcArray2;

use super::format::WeightRange;
use super::noise::Noise;
use super::values::{At, Values};
use crate::Case;
use crate::WeightFormat;

/// What a trial tests. Each says what a recipe's `sizes` are to it.
#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// Columns, rows.
    Embed(WeightFormat),
    /// Inputs, outputs.
    Matmul(WeightFormat),
    /// Inputs, outputs, experts, chosen ones.
    ExpertMatmul(WeightFormat),
    /// A head's length, heads.
    RmsNorm,
    /// A head's length, heads, the rotated length.
    Rope,
    /// A head's length, queries to a KV head, KV heads, the window or 0.
    Attention,
    /// This and the next four: the width.
    Activation(Activation),
    Mul,
    Add,
    Scale,
    SoftCap,
    /// Values to a factor, factors in a row.
    Rescale,
    /// Experts.
    Softmax,
    /// Inputs, outputs.
    Select,
    /// This and the next: experts, chosen ones.
    TopK,
    RouterWeights,
    /// The width, terms.
    WeightedSum,
    /// Channels, taps.
    Conv,
    /// A key's length, a value's length, key heads, value heads to each.
    GatedDelta,
    /// This and the next: inputs, outputs.
    NormMatmul,
    GatedMatmul,
    /// The width.
    Gate,
    /// An op of a model, and the widths of its inputs. It has no sizes.
    Given(Arc<(Op, Vec<usize>)>),
}

/// Everything that a recipe can vary.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Recipe {
    pub sizes: [usize; 4],
    /// Each step's first position and width. Positions count from the end of the cached rows.
    pub steps: Vec<(usize, usize)>,
    /// Rows that are in attention's caches beforehand.
    pub cached: usize,
    /// Picks among the op's settings. 0 is the plainest.
    pub variant: usize,
    pub values: Values,
    pub precision: Precision,
    pub seed: u64,
}

impl Kind {
    /// The nearest recipe that makes a valid case.
    pub fn settle(&self, mut recipe: Recipe) -> Recipe {
        let window = recipe.sizes[3];
        let [a, b, c, d] = recipe.sizes.map(|size| size.max(1));
        let blocks = |format: &WeightFormat| a.next_multiple_of(format.unit(recipe.variant));
        recipe.sizes = match self {
            Self::Embed(format) | Self::Matmul(format) => [blocks(format), b, 1, 1],
            Self::ExpertMatmul(format) => [blocks(format), b, c, d.min(c)],
            Self::Rope => [a.max(2), b, c.min(a).max(2) / 2 * 2, 1],
            Self::Attention => [a, b, c, window],
            Self::TopK | Self::RouterWeights => [a, b.min(a), 1, 1],
            Self::Conv => [a, b.max(2), 1, 1],
            Self::GatedDelta => [a, b, c, d],
            Self::RmsNorm
            | Self::Rescale
            | Self::Select
            | Self::WeightedSum
            | Self::NormMatmul
            | Self::GatedMatmul => [a, b, 1, 1],
            Self::Given(_) => [1; 4],
            _ => [a, 1, 1, 1],
        };
        let (mut end, history) = (0, self.history());
        for (start, width) in &mut recipe.steps {
            *width = (*width).max(1);
            *start = match history {
                History::None => *start,
                History::Cache => end.min(*start),
                History::State => {
                    if *start == 0 {
                        0
                    } else {
                        end
                    }
                }
            };
            end = *start + *width;
        }
        recipe
    }

    pub fn history(&self) -> History {
        match self {
            Self::Attention => History::Cache,
            Self::Conv | Self::GatedDelta => History::State,
            Self::Given(given) if given.0.is_recurrent() => History::State,
            Self::Given(given) if given.0.has_history() => History::Cache,
            _ => History::None,
        }
    }

    /// `recipe` must be settled.
    pub fn case(&self, name: &str, recipe: &Recipe, allow: Allow) -> Case {
        // Past a declared rounding to f16, larger values would overflow by right.
        let is_narrow = recipe.precision == Precision::F16
            || allow.iter().any(|each| {
                each.name().starts_with("f16")
                    || each.name().starts_with("fp8")
                    || each.name().starts_with("int")
            });
        let is_wide = matches!(self, Self::Embed(_)) && recipe.values == Values::Large && !is_narrow;
        let (stages, widths) =
            self.stages(recipe, Some(if is_wide { WeightRange::Finite } else { WeightRange::Moderate }));
        let Stage { op, .. } = &stages[0];
        let (noise, cached) = (Noise(recipe.seed), recipe.cached);

        let mut rows = 0..;
        let token = |row: usize| match op {
            // The last row first, and one of them twice.
            Op::Embed(table) if row > 0 => noise.at(8).at(row.max(2)).below(table.rows()) as u32,
            Op::Embed(table) => table.rows() as u32 - 1,
            // The judge takes equal tokens to have equal errors.
            _ if recipe.values == Values::Repeated => 0,
            _ => row as u32,
        };
        let spans = recipe.steps.iter().map(|&(start, width)| (cached + start, width));
        let spans = (cached > 0).then_some((0, cached)).into_iter().chain(spans);
        let steps = spans
            .map(|(start, width)| Step { start, tokens: rows.by_ref().take(width).map(token).collect() });
        let schedule = Schedule { steps: steps.collect() };

        let (experts, head_dim) = match op {
            Op::ExpertMatmul(experts) => (Some(experts.len()), 1),
            Op::Rescale(Factors::Experts(factors)) => (Some(factors.len()), 1),
            Op::RouterWeights { .. } => (Some(widths[0]), 1),
            Op::RmsNorm(norm) => (None, norm.weight.len()),
            Op::Attention(op) => (None, op.head_dim.max(2)),
            _ => (None, 1),
        };
        let input = |(input, &width): (usize, &usize)| {
            let noise = noise.at(9 + input);
            ArcArray2::from_shape_fn((schedule.rows(), width), |(row, column)| match experts {
                // Different experts, in no order of rank.
                Some(experts) if input == 1 => {
                    ((noise.at(row).below(experts) + experts - column % experts) % experts) as f32
                }
                _ if input == 0 && row < cached => 0.0,
                _ => {
                    let at = At {
                        input,
                        row,
                        column,
                        width,
                        head_dim,
                        is_narrow,
                        noise: noise.at(row).at(column),
                    };
                    recipe.precision.round(recipe.values.value(&at))
                }
            })
        };
        let mut inputs = Vec::from_iter(widths.iter().enumerate().map(input));
        if let Op::RouterWeights { .. } = op {
            // Of experts that a router would not choose, all probabilities may underflow.
            let mut best = layerdiff_cpu::reference::top_k(widths[1], inputs[0].mapv(f64::from).view());
            best.invert_axis(ndarray::Axis(1));
            inputs[1] = ArcArray2::from_shape_fn(best.dim(), |at| best[at] as f32);
        }
        let judged = (0..schedule.rows()).map(|row| row >= cached).collect();
        let settings = Settings { precision: recipe.precision, allow };
        Case { name: name.to_owned(), stages, schedule, inputs, settings, cached, judged, found: None }
    }
}

/// Where a step may start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum History {
    /// Anywhere.
    None,
    /// Where the last one ended, or before.
    Cache,
    /// Where the last one ended, or at 0.
    State,
}
