//! The nodes of an engine's own graph, any of which may be a tensor of the model.
//!
//! They have whatever shape the engine gave them. Those that have a row for each token become taps under their own
//! names, so that their values can tell what they are. A wrong guess at a layout matches nothing, and does no harm.

use std::collections::BTreeMap;
use std::ops::Range;

use layerdiff_core::Step;

use crate::Trace;
use crate::import_info::NO_TOKEN_AXIS;
use crate::non_finite::{in_values, worst};
use crate::steps::StepRows;
use crate::tensor::{ConvertedRun, EngineNodes, Tensor, Values};

/// What an axis of a node may count in a step: its tokens, all positions so far as in a cache, or the last token alone.
const COUNTS: [fn(&Extent) -> usize; 3] = [|step| step.tokens, |step| step.slots, |_| 1];

/// The rows of one step's tensors, and the slots of its cache, both with their padding.
struct Extent {
    tokens: usize,
    slots: usize,
}

impl Trace {
    /// The same run with llama.cpp's nodes under their own names, if it was imported under names from a table.
    ///
    /// That table is for the built-in families. In another one, its names may mean other tensors. The model is then the
    /// checkpoint that the GGUF file was converted from, so what the conversion did to the weights is declared too.
    pub fn with_engine_names(&self) -> Option<Self> {
        let ConvertedRun { nodes, weight_types } = self.converted_run.as_deref()?;
        let mut trace = Self::empty(self.path(), self.schedule.clone());
        (trace.metadata, trace.import_info) = (self.metadata.clone(), self.import_info.of_whole_dump());
        trace.add_nodes(nodes);
        for kind in weight_types {
            match kind.as_str() {
                // The converter only repacks the four-bit floats of a checkpoint.
                "F32" | "MXFP4" | "NVFP4" => {}
                "F16" | "BF16" => trace.metadata.allow.push(format!("{}-weights", kind.to_lowercase())),
                _ => {
                    trace.import_info.unmodelled = Some(format!(
                        "llama.cpp's weights were quantized to {kind}; record a GGUF file in f32, f16 or bf16"
                    ));
                }
            }
        }
        Some(trace)
    }

    fn extents(&self) -> Vec<Extent> {
        let (parents, mut padding) = (Vec::from_iter(self.schedule.parents()), Vec::new());
        let extent = |((step, rows), layout): ((&Step, Range<usize>), &StepRows)| {
            // A cache keeps the padding that its sequence's earlier steps had.
            let before = parents.get(rows.start).copied().flatten().map_or(0, |parent| padding[parent]);
            padding.resize(rows.end, before + layout.width() - rows.len());
            Extent { tokens: layout.width(), slots: step.end() + before + layout.width() - rows.len() }
        };
        self.schedule.spans().zip(&self.step_rows).map(extent).collect()
    }

    pub(crate) fn add_nodes(&mut self, nodes: &EngineNodes) {
        let extents = self.extents();
        for (name, node) in nodes {
            let values = node.by_step.values().map(|tensor| &tensor.values);
            let by_token = by_token(&node.by_step, &extents);
            if !node.is_named {
                self.import_info.add_inner(name, node.layer);
                self.import_info.moving_nodes.extend(node.is_move.then(|| name.clone()));
                self.import_info.rowless_nodes.extend(by_token.is_none().then(|| name.clone()));
            } else if by_token.is_none() {
                self.import_info.leave_out(NO_TOKEN_AXIS, name);
            }
            // Only the newest rows of a cache are kept, so the others are looked at here.
            let has_all = by_token
                .iter()
                .flatten()
                .map(|(_, rows)| rows.count())
                .eq(node.by_step.values().map(Tensor::count));
            if !has_all
                && let Some(value) = worst(values.filter_map(in_values)).filter(|&it| it != f32::NEG_INFINITY)
            {
                self.import_info.set_aside("it is not finite", name, Some(value));
            }
            for (step, rows) in by_token.into_iter().flatten() {
                rows.values
                    .stored(&rows.shape)
                    .into_iter()
                    .for_each(|whole| _ = self.insert(step, name, whole));
            }
        }
    }
}

/// Each step's tensor as `[rows, width]`, if one axis counts the tokens in every step and the others stay as they are.
fn by_token(by_step: &BTreeMap<usize, Tensor>, steps: &[Extent]) -> Option<Vec<(usize, Tensor)>> {
    let first = &by_step.values().next()?.shape;
    let counts = |axis: usize, count: fn(&Extent) -> usize| {
        by_step.iter().all(|(&step, tensor)| {
            let mut expected = first.clone();
            steps.get(step).is_some_and(|step| {
                expected[axis] = count(step);
                tensor.shape == expected
            })
        })
    };
    // The last axis holds columns. With as many heads as tokens, the heads are taken to come first, as attention has them.
    let axes = (0..first.len().checked_sub(1)?).rev();
    let is_one_row = first.iter().rev().skip(1).all(|&length| length == 1);
    let mut kinds = COUNTS[..if is_one_row { 3 } else { 2 }].iter();
    let axis = kinds.find_map(|&count| axes.clone().find(|&axis| counts(axis, count)))?;
    let newest = |(&step, tensor): (&usize, &Tensor)| {
        let (before, length) = (tensor.shape[..axis].iter().product(), tensor.shape[axis]);
        let (rows, width) = (length.min(steps[step].tokens), tensor.count() / length);
        let values = match before == 1 || length == 1 {
            true => tensor.values.clone(),
            false => tensor.values.swapped(before, length, width / before),
        };
        let Values::Whole(precision, bytes) = values else { return None };
        let values = Values::Whole(precision, bytes.slice((length - rows) * width * precision.size()..));
        Some((step, Tensor { shape: vec![rows, width], values }))
    };
    by_step.iter().map(newest).collect()
}

#[cfg(test)]
mod tests {
    use layerdiff_core::Precision;

    use super::{Extent, Tensor, by_token};

    /// The rows of steps of two tokens and one, whose tensors count up from 0 in these shapes.
    fn rows(shapes: [&[usize]; 2]) -> Option<Vec<Vec<f32>>> {
        let counting = |shape: &[usize]| {
            let values = Vec::from_iter((0..shape.iter().product()).map(|value: usize| value as f32));
            Tensor::f32(shape.to_vec(), Precision::F32.encode(&values).into())
        };
        let by_step = shapes.into_iter().map(counting).enumerate().collect();
        let found = by_token(&by_step, &[Extent { tokens: 2, slots: 2 }, Extent { tokens: 1, slots: 3 }])?;
        let values = |tensor: &Tensor| (0..tensor.count()).filter_map(|at| tensor.values.get(at)).collect();
        Some(found.iter().map(|(_, tensor)| values(tensor)).collect())
    }

    #[test]
    fn the_steps_together_show_the_axis_of_the_tokens() {
        assert_eq!(rows([&[1, 2, 2, 1], &[1, 1, 2, 1]]).unwrap()[0], [0.0, 1.0, 2.0, 3.0]);
        assert_eq!(rows([&[1, 2, 2, 1], &[1, 2, 1, 1]]).unwrap()[0], [0.0, 2.0, 1.0, 3.0]);
    }

    #[test]
    fn a_cache_gives_its_newest_rows() {
        assert_eq!(rows([&[1, 2, 2, 1], &[1, 2, 3, 1]]).unwrap()[1], [2.0, 5.0]);
    }

    #[test]
    fn scores_and_constants_have_no_rows() {
        assert_eq!(rows([&[1, 4, 2, 2], &[1, 4, 1, 3]]), None);
        assert_eq!(rows([&[1, 4, 8], &[1, 4, 8]]), None);
        assert_eq!(rows([&[], &[]]), None);
    }
}
