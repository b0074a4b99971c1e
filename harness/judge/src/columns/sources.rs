//! Finds the column of one array that each column of another copies.

use layerdiff_cpu::parallel;
use ndarray::{ArrayView1, ArrayView2, Axis};

/// The most multiply-adds that a search may take.
const MAX_WORK: usize = 1 << 34;
/// Columns that are looked for first. If most of them are missing, the arrays have nothing to do with each other.
const PROBES: usize = 5;
/// A probe counts as found within this squared relative distance.
const FOUND: f32 = 0.04;
/// Squared distances that differ by less than this, relative to the column, are equal to within f32's rounding.
const TIE: f32 = 1e-5;

/// For each column of `got`, the nearest column of `pool`. Both have the same rows, and only finite values.
///
/// Of columns that are equally near, it takes the one after the last that it took. It gives `None` if most columns of
/// `got` are not in `pool`, which it finds out quickly, or if the arrays are too wide to search. Otherwise a source may
/// still be far from its column, so the caller has to check the result.
pub(crate) fn sources(got: ArrayView2<f32>, pool: ArrayView2<f32>) -> Option<Vec<usize>> {
    const AT_ONCE: usize = 128;
    if got.is_empty() || pool.is_empty() || got.len().saturating_mul(pool.ncols()) > MAX_WORK {
        return None;
    }
    let sizes = pool.pow2().sum_axis(Axis(0));
    let distances = |columns: ArrayView2<f32>| {
        let own = columns.pow2().sum_axis(Axis(0));
        (columns.t().dot(&pool) * -2.0 + &sizes + own.view().insert_axis(Axis(1)), own)
    };
    let least = |row: ArrayView1<f32>| row.fold(f32::INFINITY, |least, &each| least.min(each));

    let probes = Vec::from_iter((0..PROBES).map(|probe| (2 * probe + 1) * got.ncols() / (2 * PROBES)));
    let (apart, own) = distances(got.select(Axis(1), &probes).view());
    let found = apart.outer_iter().zip(own).filter(|(row, own)| least(*row) <= FOUND * own).count();
    if 2 * found < PROBES {
        return None;
    }
    let ties = parallel::map(got.axis_chunks_iter(Axis(1), AT_ONCE), |columns| {
        let (apart, own) = distances(columns);
        Vec::from_iter(apart.outer_iter().zip(own).map(|(row, own)| {
            let limit = least(row) + TIE * own;
            Vec::from_iter((0..row.len()).filter(|&source| row[source] <= limit))
        }))
    });
    let mut next = 0;
    let pick = |nearest: Vec<usize>| {
        let source = *nearest.iter().find(|&&source| source >= next).or(nearest.first())?;
        next = source + 1;
        Some(source)
    };
    ties.into_iter().flatten().map(pick).collect()
}

#[cfg(test)]
mod tests {
    use ndarray::{Array2, Axis};

    use super::sources;

    #[test]
    fn shuffled_noisy_columns_are_found_and_unrelated_ones_are_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut order = Vec::from_iter(0..300);
        rng.shuffle(&mut order);
        let [pool, other] = [(); 2].map(|()| Array2::from_shape_simple_fn((12, 300), || rng.f32() - 0.5));
        let got = pool.select(Axis(1), &order[..200]).mapv(|x| x + 0.004 * rng.f32());
        assert_eq!(sources(got.view(), pool.view()).unwrap(), order[..200]);
        assert_eq!(sources(other.view(), pool.view()), None);
    }

    #[test]
    fn equal_columns_keep_their_order() {
        let pool = Array2::from_shape_fn((3, 8), |(row, column)| (row + column % 2) as f32);
        assert_eq!(sources(pool.view(), pool.view()).unwrap(), Vec::from_iter(0..8));
    }
}
