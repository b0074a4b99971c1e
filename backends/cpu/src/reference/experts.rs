//! A mixture of experts. An id that is no expert's gives NaN.

use std::collections::BTreeMap;

use layerdiff_core::{Weight, expert_index};
use ndarray::{Array1, Array2, ArrayRef2, ArrayView1, ArrayView2, Axis, s};

/// The indices of the `count` largest logits of each row, the largest first.
pub fn top_k(count: usize, logits: ArrayView2<f64>) -> Array2<f64> {
    let mut ids = Array2::zeros((logits.nrows(), count));
    for (mut ids, logits) in ids.outer_iter_mut().zip(logits.outer_iter()) {
        let mut order = Vec::from_iter(0..logits.len());
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        ids.iter_mut().zip(order).for_each(|(id, expert)| *id = expert as f64);
    }
    ids
}

/// The ids of all experts in their order, for each row of `logits`.
pub fn every_expert(logits: ArrayView2<f64>) -> Array2<f64> {
    Array2::from_shape_fn(logits.dim(), |(_, expert)| expert as f64)
}

/// `gate(logits)[ids]`, over its sum if `renormalise`. The models' gate is the softmax.
pub fn router_weights(
    renormalise: bool,
    logits: ArrayView2<f64>,
    ids: ArrayView2<f64>,
    gate: impl Fn(ArrayView1<f64>) -> Array1<f64>,
) -> Array2<f64> {
    let mut weights = ids.to_owned();
    for (mut weights, logits) in weights.outer_iter_mut().zip(logits.outer_iter()) {
        let all = gate(logits);
        weights.mapv_inplace(|id| expert_index(id, all.len()).map_or(f64::NAN, |expert| all[expert]));
        if renormalise {
            let total = weights.sum();
            weights /= total;
        }
    }
    weights
}

/// `project(experts[id], x)` for each of a row's `ids`, side by side. Only the chosen experts are read.
pub fn expert_matmul(
    experts: &[Weight],
    x: ArrayView2<f64>,
    ids: ArrayView2<f64>,
    project: impl Fn(&Weight, ArrayView2<f64>) -> Array2<f64>,
) -> Array2<f64> {
    let mut y = Array2::from_elem((ids.nrows(), ids.ncols() * experts[0].rows()), f64::NAN);
    for work in assignments(experts, ids) {
        work.scatter(&project(work.weight, work.gather(x).view()), &mut y);
    }
    y
}

/// `Σ weights[i] · x[i]`.
pub fn weighted_sum(x: ArrayView2<f64>, weights: ArrayView2<f64>) -> Array2<f64> {
    let width = x.ncols() / weights.ncols();
    let terms = x.axis_chunks_iter(Axis(1), width).zip(weights.axis_chunks_iter(Axis(1), 1));
    terms.fold(Array2::zeros((x.nrows(), width)), |sum, (x, weight)| sum + &x * &weight)
}

/// The tokens that chose one expert.
pub struct Assignment<'a> {
    /// The expert's matrix.
    pub weight: &'a Weight,
    /// The row and the column of each id that names it.
    places: Vec<(usize, usize)>,
}

/// One for each expert that `ids` names.
pub fn assignments<'a>(experts: &'a [Weight], ids: ArrayView2<f64>) -> Vec<Assignment<'a>> {
    let mut places = BTreeMap::<usize, Vec<_>>::new();
    for (place, &id) in ids.indexed_iter() {
        if let Some(expert) = expert_index(id, experts.len()) {
            places.entry(expert).or_default().push(place);
        }
    }
    places.into_iter().map(|(expert, places)| Assignment { weight: &experts[expert], places }).collect()
}

impl Assignment<'_> {
    /// The expert's inputs, one row for each of its tokens.
    pub fn gather<T: Copy + Default>(&self, x: ArrayView2<T>) -> Array2<T> {
        let width = self.weight.columns();
        let mut inputs = Array2::default((self.places.len(), width));
        for (mut input, &(row, slot)) in inputs.outer_iter_mut().zip(&self.places) {
            let first = slot * width % x.ncols();
            input.assign(&x.slice(s![row, first..first + width]));
        }
        inputs
    }

    /// Puts the expert's `results` in their places in `y`.
    pub fn scatter<T: Copy>(&self, results: &Array2<T>, y: &mut ArrayRef2<T>) {
        for (result, &(row, slot)) in results.outer_iter().zip(&self.places) {
            y.slice_mut(s![row, slot * result.len()..(slot + 1) * result.len()]).assign(&result);
        }
    }
}
