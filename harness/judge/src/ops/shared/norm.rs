//! What RMSNorm and LayerNorm have in common.

use ndarray::{Array1, Array2, aview1};

use crate::ops::shared::mistake::{Guess, Site, values};

/// The values that are normalised together.
type Head = Array1<f64>;

/// The sum of `terms`, and the most that one f32 accumulator loses on its way through them. Overflowing it is a fault,
/// and no loss to allow for.
pub(crate) fn serial_sum(terms: impl Iterator<Item = f64>) -> (f64, f64) {
    let (mut exact, mut serial, mut loss) = (0.0, 0.0_f32, 0.0_f64);
    for term in terms {
        (exact, serial) = (exact + term, serial + term as f32);
        let lost = (f64::from(serial) - exact).abs();
        loss = if lost > loss { lost } else { loss };
    }
    (exact, if loss.is_finite() { loss } else { 0.0 })
}

/// The values that engines give a norm's eps.
pub(crate) fn eps_guesses(_: &Site) -> Vec<Guess> {
    values([1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12, 0.0])
}

pub(crate) fn mean(x: &Head) -> f64 {
    x.sum() / x.len() as f64
}

/// What `norm` makes of each head of the site's input, given the head and the `weight`.
pub(crate) fn by_heads(site: &Site, weight: &[f32], norm: impl Fn(&Head, &Head) -> Head) -> Array2<f64> {
    let (mut y, weight) = (site.x().clone(), aview1(weight).mapv(f64::from));
    for mut head in y.exact_chunks_mut((1, weight.len())) {
        let x = head.row(0).to_owned();
        head.assign(&norm(&x, &weight));
    }
    y
}
