//! Numbers as the bytes of a [`Scalar`].

use layerdiff_core::Precision;
use layerdiff_gpu::runner::Scalar;
use layerdiff_trace::Dtype;

/// The precision of a 16-bit or 32-bit float.
pub(super) fn precision_of(scalar: Scalar) -> Option<Precision> {
    scalar.to_string().parse().ok()
}

pub(super) fn is_float(scalar: Scalar) -> bool {
    matches!(scalar, Scalar::F16 | Scalar::Bf16 | Scalar::F32 | Scalar::F64)
}

/// The type of a stored tensor's numbers. Those that have none of their own, such as FP8, count as bytes.
pub(super) fn scalar_of(dtype: Dtype) -> Scalar {
    dtype.to_string().to_lowercase().parse().unwrap_or(Scalar::U8)
}

fn is_signed(scalar: Scalar) -> bool {
    matches!(scalar, Scalar::I8 | Scalar::I16 | Scalar::I32 | Scalar::I64)
}

/// Floats are rounded. An integer type must hold each value.
pub(super) fn encode(scalar: Scalar, values: impl IntoIterator<Item = f64>) -> Result<Vec<u8>, String> {
    let values = values.into_iter();
    if let Some(precision) = precision_of(scalar) {
        return Ok(precision.encode(&Vec::from_iter(values.map(|value| value as f32))));
    } else if scalar == Scalar::F64 {
        return Ok(values.flat_map(f64::to_le_bytes).collect());
    }
    let count = if scalar == Scalar::Bool { 2.0 } else { 256_f64.powi(scalar.bytes() as i32) };
    let range = if is_signed(scalar) { -count / 2.0..count / 2.0 } else { 0.0..count };
    let mut bytes = Vec::new();
    for value in values {
        if !range.contains(&value) {
            return Err(format!("{value} does not fit {scalar}"));
        } else if value.fract() != 0.0 {
            return Err(format!("{value} is no whole number, as {scalar} needs; use floor or ceil"));
        }
        bytes.extend(&(value as i128).to_le_bytes()[..scalar.bytes()]);
    }
    Ok(bytes)
}

pub(super) fn decode(scalar: Scalar, bytes: &[u8]) -> Vec<f64> {
    if let Some(precision) = precision_of(scalar) {
        return precision.decode(bytes).into_iter().map(f64::from).collect();
    }
    let number = |bytes: &[u8]| {
        let is_negative = is_signed(scalar) && bytes[bytes.len() - 1] >= 0x80;
        let mut wide = [if is_negative { 0xFF } else { 0 }; 8];
        wide[..bytes.len()].copy_from_slice(bytes);
        if scalar == Scalar::F64 { f64::from_le_bytes(wide) } else { i64::from_le_bytes(wide) as f64 }
    };
    bytes.chunks_exact(scalar.bytes()).map(number).collect()
}
