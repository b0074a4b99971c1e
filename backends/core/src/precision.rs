//! The floating-point types that engines compute in.

use std::str::FromStr;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use serde::Serialize;
use strum::{Display, IntoStaticStr};

/// A floating-point type, ordered from finest to coarsest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Precision {
    /// IEEE binary32.
    #[default]
    F32,
    /// IEEE binary16.
    F16,
    /// bfloat16.
    Bf16,
}

impl Precision {
    /// Every precision, finest first.
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    /// The name that flags and reports use.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Bytes in one stored value.
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The largest relative error of one rounding.
    #[inline(always)]
    pub fn unit_roundoff(self) -> f64 {
        match self {
            Self::F32 => 1.0 / 16_777_216.0,
            Self::F16 => 1.0 / 2048.0,
            Self::Bf16 => 1.0 / 256.0,
        }
    }

    /// The smallest normal number.
    #[inline(always)]
    pub fn tiny(self) -> f64 {
        if self == Self::F16 { 1.0 / 16_384.0 } else { f64::from(f32::MIN_POSITIVE) }
    }

    /// Half the distance between the two representable numbers around `value`, subnormals included.
    #[inline(always)]
    pub fn half_ulp(self, value: f64) -> f64 {
        const EXPONENT: u64 = 0x7FF << 52;
        f64::from_bits(value.to_bits() & EXPONENT).max(self.tiny()) * self.unit_roundoff()
    }

    /// The nearest representable number, ties to even. Unlike `half`'s conversions, this vectorises.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        let bits = value.to_bits();
        match self {
            Self::F32 => value,
            Self::F16 => {
                // Adding 2¹³ times the value's binade pushes the bits that f16 lacks out of an f32.
                let shift = f32::from_bits((bits & 0xFF << 23).clamp(113 << 23, 143 << 23) + (13 << 23));
                let rounded = value.abs() + shift - shift;
                (if rounded > 65504.0 { f32::INFINITY } else { rounded }).copysign(value)
            }
            Self::Bf16 if value.is_nan() => f32::from_bits((bits | 1 << 22) & !0xFFFF),
            Self::Bf16 => f32::from_bits((bits + 0x7FFF + (bits >> 16 & 1)) & !0xFFFF),
        }
    }

    /// Widens little-endian values, which need not be aligned, until either slice ends.
    #[inline(always)]
    pub fn decode_into(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::F32 => {
                for (out, value) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *out = f32::from_le_bytes(*value);
                }
            }
            Self::Bf16 => {
                for (out, value) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *out = f32::from_bits(u32::from(u16::from_le_bytes(*value)) << 16);
                }
            }
            Self::F16 => {
                // `half` converts with SIMD, but only from an aligned slice.
                let mut aligned = [0_u16; 256];
                for (out, values) in out.chunks_mut(256).zip(bytes.as_chunks().0.chunks(256)) {
                    let count = out.len().min(values.len());
                    for (bits, value) in aligned.iter_mut().zip(values) {
                        *bits = u16::from_le_bytes(*value);
                    }
                    aligned[..count].reinterpret_cast::<f16>().convert_to_f32_slice(&mut out[..count]);
                }
            }
        }
    }

    /// Widens little-endian values.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.size()];
        self.decode_into(bytes, &mut values);
        values
    }

    /// Rounds values and stores them little-endian.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let values = values.iter();
        match self {
            Self::F32 => Vec::from_iter(values.map(|value| value.to_le_bytes())).into_flattened(),
            Self::F16 => Vec::from_iter(values.map(|&x| f16::from_f32(x).to_le_bytes())).into_flattened(),
            Self::Bf16 => Vec::from_iter(values.map(|&x| bf16::from_f32(x).to_le_bytes())).into_flattened(),
        }
    }
}

impl FromStr for Precision {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|each| each.name() == name).ok_or("use f32, f16 or bf16")
    }
}

#[cfg(test)]
mod tests {
    use super::Precision::{self, Bf16, F16, F32};

    #[test]
    fn half_ulp_follows_the_binade_and_stops_at_subnormals() {
        assert_eq!(Bf16.half_ulp(1.99), 2f64.powi(-8));
        assert_eq!(Bf16.half_ulp(-2.0), 2f64.powi(-7));
        assert_eq!(F16.half_ulp(0.0), 2f64.powi(-25));
        assert_eq!(F32.half_ulp(1e-40), 2f64.powi(-150));
    }

    #[test]
    fn ties_round_to_even() {
        assert_eq!(Bf16.round(257.0), 256.0);
        assert_eq!(Bf16.round(259.0), 260.0);
        assert_eq!(F16.round(2049.0), 2048.0);
        assert_eq!(F16.round(65520.0), f32::INFINITY);
    }

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        let near_ties = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF];
        for value in (0..=0xFFFF).flat_map(|high| near_ties.map(|low| f32::from_bits(high << 16 | low))) {
            for precision in [F16, Bf16] {
                let (ours, theirs) =
                    (precision.round(value), precision.decode(&precision.encode(&[value]))[0]);
                assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{value:e}");
            }
        }
    }

    #[test]
    fn decodes_from_an_odd_address() {
        let values: Vec<f32> = (0..600).map(|i| (i % 200) as f32 - 99.0).collect();
        for precision in Precision::ALL {
            let shifted = [vec![0], precision.encode(&values)].concat();
            assert_eq!(precision.decode(&shifted[1..]), values);
        }
    }
}
