//! A tensor's values: all of them, or the few that a text dump prints.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Bytes, Precision};
use layerdiff_model::{StoredTensor, dtype_of};
use safetensors::Dtype;

use crate::integers::{INTEGERS, widened_integers};

/// How far a value printed to four decimals may be from the real one.
pub(crate) const PRINTED_RESOLUTION: f64 = 5e-5;

/// What a trace holds of a tensor.
#[derive(Clone, Debug)]
pub enum Values {
    /// Every value, little-endian and row-major.
    Whole(Precision, Bytes),
    /// What a text dump shows.
    Printed {
        /// Row-major indices, in rising order, each with its value to four decimals.
        entries: Vec<(usize, f32)>,
        /// The sum of all values, printed or not.
        sum: f64,
    },
}

impl Values {
    /// A stored tensor's values. Integers and f64 become f32. Other types give nothing.
    pub(crate) fn of(tensor: &StoredTensor) -> Option<Self> {
        let bytes = &tensor.bytes;
        let narrowed: Vec<f32> = match tensor.dtype {
            Dtype::F64 => bytes.as_chunks().0.iter().map(|&v| f64::from_le_bytes(v) as f32).collect(),
            dtype if INTEGERS.contains(&dtype) => {
                widened_integers(tensor).iter().map(|&v| v as f32).collect()
            }
            _ => return Some(Self::Whole(tensor.precision()?, bytes.clone())),
        };
        Some(Self::Whole(Precision::F32, Precision::F32.encode(&narrowed).into()))
    }

    /// The values as a tensor of this shape, if they are whole.
    pub(crate) fn stored(&self, shape: &[usize]) -> Option<StoredTensor> {
        let Self::Whole(precision, bytes) = self else { return None };
        Some(StoredTensor { dtype: dtype_of(*precision), shape: shape.to_vec(), bytes: bytes.clone() })
    }

    /// The type that they are stored in. Text has none.
    pub fn precision(&self) -> Option<Precision> {
        if let Self::Whole(precision, _) = self { Some(*precision) } else { None }
    }

    /// Whether only a few values are known.
    pub fn is_printed(&self) -> bool {
        matches!(self, Self::Printed { .. })
    }

    /// The value at a row-major index, if it is known.
    pub fn get(&self, index: usize) -> Option<f32> {
        match self {
            Self::Whole(precision, bytes) => {
                precision.decode(bytes.chunks(precision.size()).nth(index)?).first().copied()
            }
            Self::Printed { entries, .. } => {
                entries.binary_search_by_key(&index, |entry| entry.0).ok().map(|found| entries[found].1)
            }
        }
    }

    /// Reads the values as `[_, first, second, inner]`, and gives them as `[_, second, first, inner]`.
    pub(crate) fn swapped(&self, first: usize, second: usize, inner: usize) -> Self {
        self.moved(inner, |run| {
            let (outer, within) = (run / (first * second), run % (first * second));
            outer * first * second + within % second * first + within / second
        })
    }

    /// Reads the values as runs of `inner`, and gives each run the place that `moved` has for it.
    pub(crate) fn moved(&self, inner: usize, moved: impl Fn(usize) -> usize) -> Self {
        match self {
            Self::Whole(precision, bytes) => {
                let (mut out, length) = (vec![0; bytes.len()], inner * precision.size());
                for (run, values) in bytes.chunks(length).enumerate() {
                    out[moved(run) * length..][..length].copy_from_slice(values);
                }
                Self::Whole(*precision, out.into())
            }
            Self::Printed { entries, sum } => {
                let entries =
                    entries.iter().map(|&(at, value)| (moved(at / inner) * inner + at % inner, value));
                let mut entries = Vec::from_iter(entries);
                entries.sort_by_key(|entry| entry.0);
                Self::Printed { entries, sum: *sum }
            }
        }
    }
}

/// Values with a shape that holds exactly as many.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// Outermost axis first.
    pub shape: Vec<usize>,
    pub values: Values,
}

impl Tensor {
    pub fn f32(shape: Vec<usize>, bytes: Bytes) -> Self {
        Self { shape, values: Values::Whole(Precision::F32, bytes) }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The same values as `[rows, width]`.
    pub fn with_rows(self, rows: usize) -> Self {
        Self { shape: vec![rows, self.count() / rows], ..self }
    }
}

/// A node of an engine's own graph, with its output in each step as the engine shaped it.
#[derive(Clone, Debug, Default)]
pub(crate) struct EngineNode {
    /// The layer that it lies in, if its name tells.
    pub layer: Option<usize>,
    /// Whether it stands under a name of ours, such as `logits`.
    pub is_named: bool,
    /// Whether it only moves or casts the values of another node.
    pub is_move: bool,
    pub by_step: BTreeMap<usize, Tensor>,
}

/// By name.
pub(crate) type EngineNodes = BTreeMap<String, EngineNode>;

/// A run of llama.cpp, as it is read for a checkpoint that its GGUF file was converted from.
#[derive(Debug, Default)]
pub(crate) struct ConvertedRun {
    /// All nodes, under the engine's own names.
    pub nodes: EngineNodes,
    /// ggml's names for the types of the weights.
    pub weight_types: BTreeSet<String>,
}

pub(crate) fn without_batch(shape: &[usize]) -> &[usize] {
    match shape {
        [1, rest @ ..] if rest.len() >= 2 => rest,
        _ => shape,
    }
}

/// The values in a shape that a file claims, if there are some and their bytes can be counted.
pub(crate) fn checked_count(shape: &[usize]) -> Option<usize> {
    let count = shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length))?;
    (1..=usize::MAX / 16).contains(&count).then_some(count)
}

/// The indices along an axis that llama.cpp prints: the first and the last `edge`.
pub fn printed_indices(length: usize, edge: usize) -> impl Iterator<Item = usize> + Clone {
    (0..edge.min(length)).chain(length.saturating_sub(edge).max(edge)..length)
}

#[cfg(test)]
mod tests {
    use super::{Precision, Values, printed_indices};

    #[test]
    fn swapping_transposes_whole_and_printed_values_alike() {
        let values = Vec::from_iter((0..12).map(|value| value as f32));
        let whole = Values::Whole(Precision::F16, Precision::F16.encode(&values).into());
        let printed = Values::Printed { entries: values.into_iter().enumerate().collect(), sum: 66.0 };
        for values in [whole, printed] {
            let swapped = values.swapped(2, 3, 2);
            let got = Vec::from_iter((0..12).map(|index| swapped.get(index).unwrap() as usize));
            assert_eq!(got, [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]);
        }
    }

    #[test]
    fn short_axes_are_printed_whole() {
        assert!(printed_indices(2, 3).eq(0..2));
        assert!(printed_indices(5, 3).eq(0..5));
        assert!(printed_indices(9, 3).eq([0, 1, 2, 6, 7, 8]));
    }
}
