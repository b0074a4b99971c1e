//! Token ids, positions and the ids of experts, in any of the types that they come in.

use layerdiff_model::StoredTensor;
use safetensors::Dtype;

use crate::TraceProblem;

pub(crate) const INTEGERS: [Dtype; 4] = [Dtype::I64, Dtype::U64, Dtype::I32, Dtype::U32];

/// Empty for any type but [`INTEGERS`]. An unsigned value with its top bit set comes out negative.
pub(crate) fn widened_integers(tensor: &StoredTensor) -> Vec<i64> {
    let bytes = &tensor.bytes;
    match tensor.dtype {
        Dtype::I64 | Dtype::U64 => bytes.as_chunks().0.iter().map(|&v| i64::from_le_bytes(v)).collect(),
        Dtype::I32 | Dtype::U32 => {
            bytes.as_chunks().0.iter().map(|&v| i32::from_le_bytes(v).into()).collect()
        }
        _ => Vec::new(),
    }
}

pub(crate) fn integers(key: &str, tensor: &StoredTensor) -> Result<Vec<u32>, TraceProblem> {
    let values: Option<Vec<u32>> = widened_integers(tensor).into_iter().map(|v| v.try_into().ok()).collect();
    let is_list = tensor.shape.iter().rev().skip(1).all(|&length| length == 1);
    values.filter(|values| is_list && !values.is_empty()).ok_or_else(|| TraceProblem::NotIntegers {
        key: key.to_owned(),
        found: format!("{} of shape {:?}", tensor.dtype, tensor.shape),
    })
}
