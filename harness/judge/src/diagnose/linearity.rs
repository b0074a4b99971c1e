//! Tells wrong weights from rounded inputs, whose errors can be of the same size.
//!
//! If a matrix is off by `D`, a token's error is `D x`, so the errors of two tokens point in directions as alike as
//! their inputs do. Each token's inputs are rounded on their own, so the errors from that point anywhere.

use ndarray::{Array1, Array2, s};

use crate::ops::Piece;

/// Inputs whose cosine is larger than this may round alike.
const MAX_COSINE: f64 = 0.99;
/// Fewer pairs of tokens than this give no reliable standard error.
const MIN_PAIRS: usize = 20;

/// The share of a matmul's squared error that is a linear function of its input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinearShare {
    pub share: f64,
    pub standard_error: f64,
}

impl LinearShare {
    /// Fits the cosine between two tokens' `errors` as a multiple of that between their inputs.
    ///
    /// `None` if the op is no matmul, or has too few tokens.
    pub fn of(piece: &Piece, errors: &Array2<f64>) -> Option<Self> {
        let weight = piece.op.matrices().first().filter(|_| piece.op.is_matmul())?;
        let only_one = Array2::zeros((errors.nrows(), 1));
        // A second input says which matrix each part of the output comes from.
        let ids = piece.inputs.get(1).unwrap_or(&only_one);
        let unit = |values: &Array2<f64>, (row, slot): (usize, usize), width: usize| {
            let first = slot * width % values.ncols();
            let part = values.slice(s![row, first..first + width]);
            &part / part.dot(&part).sqrt()
        };
        let (mut earlier, mut pairs) = (Vec::<(f64, Array1<f64>, Array1<f64>)>::new(), Vec::new());
        for (place, &id) in ids.indexed_iter() {
            let x = unit(&piece.inputs[0], place, weight.columns());
            let error = unit(errors, place, errors.ncols() / ids.ncols());
            let same_matrix = earlier.iter().filter(|(other, _, _)| *other == id);
            pairs.extend(
                same_matrix.map(|(_, other_x, other_error)| (x.dot(other_x), error.dot(other_error))),
            );
            earlier.push((id, x, error));
        }
        pairs.retain(|(inputs, errors)| inputs.abs() < MAX_COSINE && errors.is_finite());
        let total: f64 = pairs.iter().map(|(inputs, _)| inputs * inputs).sum();
        let share = pairs.iter().map(|(inputs, errors)| inputs * errors).sum::<f64>() / total;
        let left: f64 = pairs.iter().map(|(inputs, errors)| (errors - share * inputs).powi(2)).sum();
        (pairs.len() >= MIN_PAIRS && share.is_finite())
            .then(|| Self { share, standard_error: (left / (pairs.len() - 1) as f64 / total).sqrt() })
    }
}
