//! Asks the ops that read a tensor which of two values they were given.
//!
//! This is the evidence behind every form and every name. An engine whose later tensors follow from the reference's
//! value has undone whatever it did to the recorded one. One whose later tensors follow from the record has not.

use layerdiff_core::Row;
use layerdiff_model::NodeId;
use ndarray::{ArcArray2, ArrayRef2};

use super::distance::{NEAR, SAME, is_finite, normalised};
use super::sample::{Changes, Pass, Sample, overlaid};
use crate::ops;

/// What the next recorded tensor shows. Of several, the one that is listed last counts for most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reader {
    /// It is the same for both values, as a norm's result is for any factor on its input.
    Indifferent,
    /// It is too noisy to tell them apart.
    Unclear,
    /// It follows from neither.
    Wrong,
    /// It follows from the reference's value.
    TookExpected,
    /// It follows from the value as it was recorded.
    TookRecorded,
}

impl Sample<'_> {
    /// What each of the first recorded tensors after node `id` shows, between its `expected` value and the `recorded`
    /// ones. Those may include other nodes' values. The list is empty if nothing after it was recorded.
    pub fn readers(
        &self,
        pass: &Pass,
        id: NodeId,
        expected: &ArcArray2<f32>,
        recorded: &Changes,
    ) -> Vec<Reader> {
        let all = self.replayed_readers(pass, id, expected, recorded);
        all.iter().filter_map(|[got, if_expected, if_recorded]| side(got, if_expected, if_recorded)).collect()
    }

    /// The one of the [readers](Self::readers) that counts for most, where the `recorded` value lacks a bias. The bias counts
    /// as undone if it changes none of them even in f32, as no bias on its keys changes attention.
    pub fn reader_of_bias(
        &self,
        pass: &Pass,
        id: NodeId,
        expected: &ArcArray2<f32>,
        recorded: &Changes,
    ) -> Option<Reader> {
        let all = self.replayed_readers(pass, id, expected, recorded);
        let is_alike = |[got, one, other]: &[ArcArray2<f32>; 3]| {
            // At a sequence's first token, attention does not depend on the queries either.
            let is_later = |row: &Row| row.position > 0 && is_finite(got.row(row.index));
            let [one, other] = normalised([one, other]);
            let change = f64::from(length(&(one - other)));
            self.picked.rows.iter().any(is_later) && change <= SAME
        };
        if !all.is_empty() && all.iter().all(is_alike) {
            return Some(Reader::TookExpected);
        }
        all.iter().filter_map(|[got, if_expected, if_recorded]| side(got, if_expected, if_recorded)).max()
    }

    /// Each reader's record, its replay from the `expected` value, and its replay from the `recorded` ones.
    fn replayed_readers(
        &self,
        pass: &Pass,
        id: NodeId,
        expected: &ArcArray2<f32>,
        recorded: &Changes,
    ) -> Vec<[ArcArray2<f32>; 3]> {
        let is_value = |id: NodeId| !ops::rules(&self.graph.nodes[id].op).is_choice();
        let mut is_reached = vec![false; self.end];
        is_reached[id] = true;
        let first = (id + 1..self.end).find(|&later| {
            let follows = self.graph.nodes[later].inputs.iter().any(|&input| is_reached[input]);
            let is_recorded = pass.recorded.contains_key(&later);
            is_reached[later] = follows && !is_recorded;
            follows && is_recorded && is_value(later)
        });
        let Some(block) = self.graph.blocks.iter().find(|block| first.is_some_and(|at| at < block.nodes.end))
        else {
            return Vec::new();
        };
        let reached = |values: &Changes| {
            let filled = values.iter().map(|(&id, values)| (id, overlaid(&pass.replays[id], values)));
            self.propagate(pass, &mut filled.collect(), block.nodes.end, |_| true)
        };
        let (if_expected, if_recorded) =
            (reached(&Changes::from([(id, expected.clone())])), reached(recorded));
        let all = if_expected.iter().filter(|(reader, _)| is_value(**reader));
        all.filter_map(|(reader, one)| {
            Some([pass.recorded.get(reader)?, one, if_recorded.get(reader)?].map(Clone::clone))
        })
        .collect()
    }
}

/// The root mean square of the rows' lengths.
fn length(values: &ArrayRef2<f32>) -> f32 {
    (values.pow2().sum() / values.nrows() as f32).sqrt()
}

/// Projects `got` on the line from `if_expected` to `if_recorded`, and says at which end it lies beyond doubt.
fn side(got: &ArrayRef2<f32>, if_expected: &ArrayRef2<f32>, if_recorded: &ArrayRef2<f32>) -> Option<Reader> {
    /// The errors of a tensor count as no more than this many independent ones.
    const SOURCES: usize = 400;
    const STANDARD_ERRORS: f32 = 4.0;
    /// A change of this relative size is no more than a norm's eps makes of a factor.
    const NO_CHANGE: f32 = 1e-3;
    let [got, if_expected, if_recorded] = normalised([got, if_expected, if_recorded]);
    let (error, change) = (&got - &if_expected, &if_recorded - &if_expected);
    let share = (&error * &change).sum() / change.pow2().sum();
    let noise = length(&(&error - &change * share)) / length(&change);
    let spread = STANDARD_ERRORS * noise / (got.len().min(SOURCES) as f32).sqrt();
    let explains = |values: &ArrayRef2<f32>| f64::from(length(&(&*got - values))) <= 2.0 * NEAR;
    (!got.is_empty()).then(|| match () {
        () if explains(&if_expected) && share.abs() + spread < 0.5 => Reader::TookExpected,
        () if explains(&if_recorded) && (share - 1.0).abs() + spread < 0.5 => Reader::TookRecorded,
        () if !explains(&if_expected) && !explains(&if_recorded) => Reader::Wrong,
        () if length(&change) < NO_CHANGE => Reader::Indifferent,
        () => Reader::Unclear,
    })
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::{Reader, side};

    #[test]
    fn a_reader_takes_a_side_only_beyond_its_noise() {
        let mut rng = fastrand::Rng::with_seed(1);
        let [y, noise] = [(); 2].map(|()| Array2::from_shape_simple_fn((8, 64), || rng.f32() - 0.5));
        let with =
            |factor: f32, size: f32, other: f32| side(&(&y * factor + &noise * size), &y, &(&y * other));
        assert_eq!(with(1.0, 0.004, 1.01), Some(Reader::TookExpected));
        assert_eq!(with(1.01, 0.004, 1.01), Some(Reader::TookRecorded));
        assert_eq!(with(1.0, 0.05, 1.01), Some(Reader::Unclear));
        assert_eq!(with(1.0, 0.004, 1.0), Some(Reader::Indifferent));
        assert_eq!(with(0.0, 1.0, 0.125), Some(Reader::Wrong));
    }
}
