//! Least squares by the normal equations.

use ndarray::{Array1, Array2, ArrayView1, s};

use crate::stats::fitted::Fitted;

/// The lower triangle `L` of a symmetric matrix `L Lᵀ`.
pub(crate) struct Cholesky(Array2<f64>);

impl Cholesky {
    /// `None` if some unknown is all but a combination of the others.
    pub fn of(mut gram: Array2<f64>) -> Option<Self> {
        const DEPENDENT: f64 = 1e-11;
        for row in 0..gram.nrows() {
            for column in 0..=row {
                let rest = gram[[row, column]]
                    - gram.slice(s![row, ..column]).dot(&gram.slice(s![column, ..column]));
                if column < row {
                    gram[[row, column]] = rest / gram[[column, column]];
                } else {
                    gram[[row, row]] = (rest > DEPENDENT * gram[[row, row]]).then(|| rest.sqrt())?;
                }
            }
        }
        Some(Self(gram))
    }

    /// As [`Self::of`], with a little added to the diagonal. An unknown that the equations leave open then comes out as 0.
    pub fn with_ridge(mut gram: Array2<f64>) -> Option<Self> {
        gram.diag_mut().mapv_inplace(|sum| sum * (1.0 + 1e-10) + 1e-6);
        Self::of(gram)
    }

    fn forward(&self, mut x: Array1<f64>, first: usize) -> Array1<f64> {
        for row in first..x.len() {
            x[row] = (x[row] - self.0.slice(s![row, first..row]).dot(&x.slice(s![first..row])))
                / self.0[[row, row]];
        }
        x
    }

    /// The `x` for which the matrix times `x` is `target`.
    pub fn solve(&self, target: ArrayView1<f64>) -> Array1<f64> {
        let mut x = self.forward(target.to_owned(), 0);
        for row in (0..x.len()).rev() {
            x[row] /= self.0[[row, row]];
            let solved = x[row];
            x.slice_mut(s![..row]).scaled_add(-solved, &self.0.slice(s![row, ..row]));
        }
        x
    }

    /// That solution with its standard errors, if each equation was divided by its scale.
    pub fn fit(&self, target: ArrayView1<f64>) -> Vec<Fitted> {
        let unit = |at: usize| Array1::from_shape_fn(target.len(), |row| f64::from(u8::from(row == at)));
        let fitted = |(at, &value): (usize, &f64)| Fitted {
            value,
            error: self.forward(unit(at), at).pow2().sum().sqrt(),
        };
        self.solve(target).iter().enumerate().map(fitted).collect()
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::Cholesky;

    /// The inverse of this matrix is `[[3, −2], [−2, 4]] / 8`.
    #[test]
    fn a_small_system_has_its_known_solution_and_errors() {
        let fit = Cholesky::of(array![[4.0, 2.0], [2.0, 3.0]]).unwrap().fit(array![8.0, 8.0].view());
        for (fitted, (value, variance)) in fit.iter().zip([(1.0, 0.375), (2.0, 0.5)]) {
            assert!((fitted.value - value).abs() < 1e-12 && (fitted.error.powi(2) - variance).abs() < 1e-12);
        }
        assert!(Cholesky::of(array![[1.0, 2.0], [2.0, 4.0]]).is_none());
    }
}
