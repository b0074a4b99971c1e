//! Whether two records of one tensor agree.

use layerdiff_core::Precision;
use layerdiff_trace::Recorded;
use ndarray::Zip;

/// Two records of one tensor that differ by more than a cast.
#[derive(Clone, Debug)]
pub(crate) struct Mismatch {
    pub original: Recorded,
    pub copy: Recorded,
    pub kind: CopyKind,
}

/// What the copy is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyKind {
    /// An op's input.
    Input,
    /// The output of an enclosing module.
    Output,
    /// A KV cache after this step.
    Cache { step: usize },
    /// A convolution's state after this step.
    State { step: usize },
}

/// Whether the rows that both hold are equal, once rounded to the coarser of their types.
pub(crate) fn is_cast(original: &Recorded, copy: &Recorded) -> bool {
    let precision = original.precision.max(copy.precision);
    // A run that mixes the two 16-bit types may have cast through either.
    let same = |&a: &f32, &b: &f32| {
        let agree_in = |precision: Precision| precision.round(a) == precision.round(b);
        agree_in(precision) || agree_in(precision.min(Precision::F16)) || a.is_nan() && b.is_nan()
    };
    let mut shared = (0..copy.present.len()).filter(|&row| original.present[row] && copy.present[row]);
    shared.all(|row| Zip::from(original.values.row(row)).and(copy.values.row(row)).all(same))
}
