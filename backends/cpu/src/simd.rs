//! Plain loops, compiled once for each SIMD level and chosen at run time, and functions that vectorise in them.
//!
//! A closure gets the wider instructions only if it is inlined, so mark it `#[inline(always)]`.

use std::f64::consts::{LN_2, LOG2_E, TAU};
use std::mem::MaybeUninit;

use ndarray::{Array2, ArrayRef2};
use pulp::{Arch, Simd, WithSimd};

/// Runs `work` with the widest instructions that the processor has.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    Arch::new().dispatch(work)
}

/// Sets each element of `out` from those of `inputs`, which are at least as long.
#[inline(always)]
pub fn fill<T: Copy, U, const N: usize>(out: &mut [U], inputs: [&[T]; N], value: impl Fn([T; N]) -> U) {
    update(
        out,
        inputs,
        #[inline(always)]
        move |out, operands| *out = value(operands),
    );
}

/// Changes each element of `out` by those of `inputs`, which are at least as long.
#[inline(always)]
pub fn update<T: Copy, U, const N: usize>(out: &mut [U], inputs: [&[T]; N], change: impl Fn(&mut U, [T; N])) {
    vectorised(
        #[inline(always)]
        move || {
            // The functions of arrays and iterators are not always inlined.
            let (mut inputs, length) = (inputs, out.len());
            for input in &mut inputs {
                *input = &input[..length];
            }
            for index in 0..length {
                let mut operands = [inputs[0][index]; N];
                for input in 1..N {
                    operands[input] = inputs[input][index];
                }
                change(&mut out[index], operands);
            }
        },
    );
}

/// As `std::array::from_fn`, which is not always inlined.
#[inline(always)]
pub(crate) fn each<T: Copy + Default, const N: usize>(value: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [T::default(); N];
    for (index, each) in all.iter_mut().enumerate() {
        *each = value(index);
    }
    all
}

/// An array with one value for each element of `inputs`, which have one shape.
#[inline(always)]
pub fn map<T: Copy, U: Copy, const N: usize>(
    inputs: [&ArrayRef2<T>; N],
    value: impl Fn([T; N]) -> U,
) -> Array2<U> {
    assert!(inputs.iter().all(|x| x.dim() == inputs[0].dim()), "the inputs have one shape");
    let (shape, inputs, mut out) = (inputs[0].dim(), inputs.map(|x| x.as_standard_layout()), Vec::new());
    extend(&mut out, inputs.each_ref().map(|x| x.as_slice().expect("a standard layout")), value);
    Array2::from_shape_vec(shape, out).expect("one value for each element")
}

/// Appends one value for each element of the first of `inputs`. The others are at least as long.
#[inline(always)]
pub fn extend<T: Copy, U: Copy, const N: usize>(
    out: &mut Vec<U>,
    inputs: [&[T]; N],
    value: impl Fn([T; N]) -> U,
) {
    let count = inputs[0].len();
    out.reserve(count);
    fill(
        &mut out.spare_capacity_mut()[..count],
        inputs,
        #[inline(always)]
        move |operands| MaybeUninit::new(value(operands)),
    );
    // SAFETY: `fill` has written that many values past the end.
    unsafe { out.set_len(out.len() + count) }
}

/// Whether `holds` is true of every value. It does not stop at the first that fails, so that it vectorises.
#[inline(always)]
pub fn all<T: Copy>(values: &[T], holds: impl Fn(T) -> bool) -> bool {
    vectorised(
        #[inline(always)]
        move || {
            let mut all = true;
            for &value in values {
                all &= holds(value);
            }
            all
        },
    )
}

/// Combines `term(value)` of all values, in an order that depends only on their number. Each lane starts at
/// `neutral`.
#[inline(always)]
pub fn reduce<T: Copy, U: Copy>(
    values: &[T],
    neutral: U,
    term: impl Fn(T) -> U,
    combine: impl Fn(U, U) -> U,
) -> U {
    const LANES: usize = 16;
    vectorised(
        #[inline(always)]
        move || {
            let ((runs, rest), mut lanes) = (values.as_chunks::<LANES>(), [neutral; LANES]);
            for run in runs {
                for lane in 0..LANES {
                    lanes[lane] = combine(lanes[lane], term(run[lane]));
                }
            }
            let terms = std::hint::black_box(lanes).into_iter().chain(rest.iter().map(|&value| term(value)));
            terms.fold(neutral, combine)
        },
    )
}

/// `Σ a · b`.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    struct Dot<'a>(&'a [f32], &'a [f32]);
    impl WithSimd for Dot<'_> {
        type Output = f32;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> f32 {
            let ((a, a_rest), (b, b_rest)) = (S::as_simd_f32s(self.0), S::as_simd_f32s(self.1));
            let mut sum = simd.splat_f32s(0.0);
            for (&a, &b) in a.iter().zip(b) {
                sum = simd.mul_add_e_f32s(a, b, sum);
            }
            a_rest.iter().zip(b_rest).fold(simd.reduce_sum_f32s(sum), |sum, (a, b)| sum + a * b)
        }
    }
    Arch::new().dispatch(Dot(a, &b[..a.len()]))
}

/// `Σ a · b` in f64, for use inside [`vectorised`].
#[inline(always)]
pub fn dot_wide<T: Copy + Into<f64>>(a: &[T], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest), mut lanes) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a.iter().zip(b) {
        for lane in 0..8 {
            lanes[lane] += a[lane].into() * b[lane];
        }
    }
    let [s, t, u, v, w, x, y, z] = std::hint::black_box(lanes);
    a_rest
        .iter()
        .zip(b_rest)
        .fold(((s + t) + (u + v)) + ((w + x) + (y + z)), |sum, (&a, b)| sum + a.into() * b)
}

/// Adds `factor · term` of the elements of `inputs` to each of `sums`.
#[inline(always)]
pub fn add_scaled<T: Copy, const N: usize>(
    sums: &mut [f64],
    factor: f64,
    inputs: [&[T]; N],
    term: impl Fn([T; N]) -> f64,
) {
    update(
        sums,
        inputs,
        #[inline(always)]
        move |sum, operands| *sum += factor * term(operands),
    );
}

/// `Σ xⁿ / n!` for `n` below `TERMS`.
#[inline(always)]
fn taylor<const TERMS: usize>(x: f64) -> f64 {
    let mut sum = 1.0;
    for n in (1..TERMS).rev() {
        sum = 1.0 + x * (1.0 / n as f64) * sum;
    }
    sum
}

/// Adding this leaves the nearest whole number in the lowest bits of an f64.
const SHIFT: f64 = 1.5 * (1_u64 << 52) as f64;

/// `eˣ`, good to 12 digits. It is 0 below `e⁻⁷⁰⁰` and infinite above `e⁷⁰⁰`.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let shifted = x * LOG2_E + SHIFT;
    let power = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    let value = taylor::<11>(x - (shifted - SHIFT) * LN_2) * power;
    let value = if x < -700.0 { 0.0 } else { value };
    if x > 700.0 { f64::INFINITY } else { value }
}

/// `eˣ` for `x ≤ 0`, within two ulps. It is 0 where that would be subnormal.
#[inline(always)]
pub fn exp_f32(x: f32) -> f32 {
    const SHIFT: f32 = 1.5 * (1 << 23) as f32;
    // The first part has few enough bits that its multiples are exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (LN_2 - 355.0 / 512.0) as f32];
    const FACTORIALS: [f32; 8] = [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let shifted = x * LOG2_E as f32 + SHIFT;
    let (rest, mut sum) = (x - (shifted - SHIFT) * LN_2_PARTS[0] - (shifted - SHIFT) * LN_2_PARTS[1], 0.0);
    for factorial in FACTORIALS {
        sum = sum * rest + 1.0 / factorial;
    }
    if x < -87.0 { 0.0 } else { sum * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23) }
}

/// `tanh x`, good to 11 digits.
#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    // Near 0 the exponential's form cancels.
    if x.abs() < 0.01 {
        x * (1.0 - x * x * (1.0 / 3.0 - x * x * (2.0 / 15.0)))
    } else {
        1.0 - 2.0 / (exp(2.0 * x) + 1.0)
    }
}

/// The cosine and the sine, off by about as much as `angle` is from its own rounding.
#[inline(always)]
fn cos_sin(angle: f64) -> [f64; 2] {
    let turns = angle * (1.0 / TAU);
    let x = (turns - (turns + SHIFT - SHIFT)) * (TAU / 8.0);
    let (mut cos, mut sin) = (1.0, 1.0);
    for n in (1..7).rev() {
        cos = 1.0 - x * x * (1.0 / f64::from((2 * n - 1) * 2 * n)) * cos;
        sin = 1.0 - x * x * (1.0 / f64::from(2 * n * (2 * n + 1))) * sin;
    }
    sin *= x;
    for _ in 0..3 {
        (cos, sin) = ((cos - sin) * (cos + sin), 2.0 * sin * cos);
    }
    [cos, sin]
}

/// `amplitude` times the cosine, and times the sine, of `position` times each of `frequencies`.
pub fn waves(amplitude: f64, frequencies: &[f64], position: f64) -> [Vec<f64>; 2] {
    let mut waves = [(); 2].map(|()| vec![0.0; frequencies.len()]);
    let [cos, sin] = &mut waves;
    vectorised(
        #[inline(always)]
        move || {
            for ((cos, sin), frequency) in cos.iter_mut().zip(sin).zip(frequencies) {
                let unit = cos_sin(position * frequency);
                (*cos, *sin) = (amplitude * unit[0], amplitude * unit[1]);
            }
        },
    );
    waves
}
