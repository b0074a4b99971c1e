//! ggml's ternary formats: 256 values of −1, 0 or 1, then one f16 scale.

use super::{f16_at, unpack};

/// Three runs of bytes. A byte is a fraction of 256, and its first digits in base 3 are the codes.
#[inline(always)]
pub fn tq1_0(block: &[u8; 54], out: &mut [f32; 256]) {
    let scale = f16_at(block, 52);
    digits::<32>(&block[..32], scale, &mut out[..160]);
    digits::<16>(&block[32..48], scale, &mut out[160..240]);
    digits::<4>(&block[48..52], scale, &mut out[240..]);
}

#[inline(always)]
fn digits<const RUN: usize>(run: &[u8], scale: f32, out: &mut [f32]) {
    for (out, power) in out.as_chunks_mut::<RUN>().0.iter_mut().zip([1, 3, 9, 27, 81]) {
        for i in 0..RUN {
            let digit = (i32::from(run[i].wrapping_mul(power)) * 3) >> 8;
            out[i] = scale * (digit as f32 - 1.0);
        }
    }
}

#[inline(always)]
pub fn tq2_0(block: &[u8; 66], out: &mut [f32; 256]) {
    let (scale, codes) = (f16_at(block, 64), unpack::<256, 2, 32>(block));
    for i in 0..256 {
        out[i] = scale * (f32::from(codes[i]) - 1.0);
    }
}
