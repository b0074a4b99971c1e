//! Finds NaN and infinity in a tensor of any type and shape.

use layerdiff_core::Precision;
use layerdiff_model::StoredTensor;
use safetensors::Dtype;

use crate::tensor::Values;

/// The most alarming of the values that are not finite: NaN or +∞, or else −∞, which masks hold on purpose.
pub(crate) fn worst(values: impl IntoIterator<Item = f32>) -> Option<f32> {
    values.into_iter().filter(|value| !value.is_finite()).min_by_key(|&value| value < 0.0)
}

pub(crate) fn in_values(values: &Values) -> Option<f32> {
    match values {
        Values::Whole(precision, bytes) => {
            worst(bytes.chunks(1 << 16).filter_map(|part| worst(precision.decode(part))))
        }
        // The sum also shows what was not printed.
        Values::Printed { entries, sum } => worst(entries.iter().map(|entry| entry.1).chain([*sum as f32])),
    }
}

pub(crate) fn in_tensor(tensor: &StoredTensor) -> Option<f32> {
    let has_byte = |mask: u8| tensor.bytes.iter().any(|byte| byte & mask == mask).then_some(f32::NAN);
    match tensor.dtype {
        Dtype::C64 => worst(Precision::F32.decode(&tensor.bytes)),
        Dtype::F8_E4M3 => has_byte(0x7F),
        Dtype::F8_E5M2 => has_byte(0x7C),
        _ => in_values(&Values::of(tensor)?),
    }
}
