//! Matmul kernels for ggml's blocks, written out here: some that round in legitimate ways, and wrong ones.

use layerdiff::Precision::{self, F16, F32};
use layerdiff::ndarray::{Array2, ArrayView1, s};
use layerdiff::{Allow, Encoding, FloatMode, Ggml, Microscaled, OpRun, Rounding, Schedule, Weight};

use crate::healthy::{INPUTS, OUTPUTS, TOKENS, assert_healthy, dot, matmul, random};

const BLOCKS: usize = INPUTS / 32;
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Four-bit codes that are most often near the middle, with a byte for each block of 32.
struct Nibbles {
    codes: Array2<u8>,
    exponents: Array2<u8>,
}

impl Nibbles {
    fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(5);
        let codes = Array2::from_shape_simple_fn((OUTPUTS, INPUTS), || rng.u8(..9) + rng.u8(..8));
        Self { codes, exponents: Array2::from_shape_simple_fn((OUTPUTS, BLOCKS), || rng.u8(119..123)) }
    }

    fn block(&self, row: usize, block: usize) -> ArrayView1<'_, u8> {
        self.codes.slice(s![row, 32 * block..32 * (block + 1)])
    }

    fn scale(&self, row: usize, block: usize) -> f32 {
        (f32::from(self.exponents[[row, block]]) - 127.0).exp2()
    }

    /// Q4_1 gets the minimum that makes it the same matrix as Q4_0.
    fn weight(&self, format: Ggml) -> Weight {
        let mut bytes = Vec::new();
        for ((row, block), &exponent) in self.exponents.indexed_iter() {
            let (scale, codes) = (self.scale(row, block), self.block(row, block));
            bytes.extend(match format {
                Ggml::Q4_0 => F16.encode(&[scale]),
                Ggml::Q4_1 => F16.encode(&[scale, -8.0 * scale]),
                _ => vec![exponent],
            });
            bytes.extend((0..16).map(|j| codes[j] | codes[j + 16] << 4));
        }
        Weight::new("w", OUTPUTS, INPUTS, Encoding::Ggml(format, bytes.into())).unwrap()
    }

    /// scale · (Σ code · x − 8 · sum) over the blocks, where `sum` gives a token's sum of a block's inputs.
    fn product(&self, x: &Array2<f32>, sum: impl Fn(usize, usize) -> f32) -> Array2<f32> {
        Array2::from_shape_fn((TOKENS, OUTPUTS), |(token, row)| {
            let share = |block: usize| {
                let products = dot(inputs(x, token, block), self.block(row, block).mapv(f32::from).view());
                self.scale(row, block) * (products - 8.0 * sum(token, block))
            };
            (0..BLOCKS).map(share).sum()
        })
    }
}

fn inputs(x: &Array2<f32>, token: usize, block: usize) -> ArrayView1<'_, f32> {
    x.slice(s![token, 32 * block..32 * (block + 1)])
}

/// Inputs as Q8_1 holds them, under a scale that `precision` keeps.
fn eight_bit(x: &Array2<f32>, precision: Precision) -> Array2<f32> {
    Array2::from_shape_fn(x.dim(), |(token, column)| {
        let step = inputs(x, token, column / 32).fold(0.0_f32, |largest, x| largest.max(x.abs())) / 127.0;
        (x[[token, column]] / step).round() * precision.round(step)
    })
}

#[test]
fn the_zero_point_taken_out_of_the_sum() {
    let (nibbles, mut x) = (Nibbles::new(), random(TOKENS, INPUTS, 1.0, F32, 3) + 0.5);
    // Where this channel meets a weight of zero, the two terms cancel.
    x.column_mut(70).mapv_inplace(|x| 3000.0 * x);
    let y = nibbles.product(&x, |token, block| inputs(&x, token, block).sum());
    assert_healthy(&matmul(&nibbles.weight(Ggml::Q4_0)), &[&x], &y, F32, None);
}

#[test]
fn eight_bit_inputs_with_their_sums_in_f16() {
    let (nibbles, x) = (Nibbles::new(), random(TOKENS, INPUTS, 1.0, F32, 3) + 0.5);
    let product = |summed: &Array2<f32>| {
        nibbles.product(&eight_bit(&x, F16), |token, block| F16.round(inputs(summed, token, block).sum()))
    };
    let declared = Some(Rounding::Int8Activations);
    // On CUDA, ggml sums the original inputs, so their rounding errors meet the codes and not the weights.
    let (y, weight, allow) = (product(&x), nibbles.weight(Ggml::Q4_0), Allow::from_iter(declared));
    assert_eq!(judge(&weight, &x, &y, allow), None);
    // That noise is larger, and here hides an error of 1%.
    assert_eq!(judge(&weight, &x, &(y * 1.02), allow).unwrap(), ["scaled"]);
    // On a CPU it sums the rounded ones.
    assert_healthy(&matmul(&nibbles.weight(Ggml::Q4_1)), &[&x], &product(&eight_bit(&x, F32)), F32, declared);
}

/// The causes of the fault, if `y` is not the product of `weight` and `x`.
fn judge(weight: &Weight, x: &Array2<f32>, y: &Array2<f32>, allow: Allow) -> Option<Vec<String>> {
    let schedule = Schedule::consecutive([&[0; TOKENS][..]]);
    let run = OpRun { op: &matmul(weight), schedule: &schedule, inputs: &[x.to_shared()], precision: F32 };
    let fault = run.judge(&y.to_shared(), allow).unwrap()?;
    Some(fault.causes.into_iter().map(|cause| cause.id).collect())
}

/// The causes that are named if a kernel takes `weight` to hold `value` at each row and column.
fn causes(weight: &Weight, value: impl Fn(usize, usize) -> f32) -> Vec<String> {
    let x = random(TOKENS, INPUTS, 1.0, F32, 3);
    let y = x.dot(&Array2::from_shape_fn((INPUTS, OUTPUTS), |(column, row)| value(row, column)));
    judge(weight, &x, &y, Allow::default()).expect("the kernel is wrong")
}

fn e2m1(code: u8) -> f32 {
    E2M1[usize::from(code % 8)] * if code < 8 { 1.0 } else { -1.0 }
}

#[test]
fn nibbles_in_the_wrong_order_are_named() {
    let nibbles = Nibbles::new();
    let weight = nibbles.weight(Ggml::MXFP4);
    let Encoding::Ggml(_, bytes) = weight.encoding() else { unreachable!() };
    let misread = |place: fn(usize) -> (usize, usize)| {
        causes(&weight, |row, column| {
            let (byte, nibble) = place(column % 32);
            let code = bytes[17 * (row * BLOCKS + column / 32) + 1 + byte] >> (4 * nibble) & 15;
            e2m1(code) * nibbles.scale(row, column / 32)
        })
    };
    assert_eq!(misread(|i| (i / 2, i % 2)), ["dequant-adjacent-nibbles"]);
    assert_eq!(misread(|i| (i % 16, 1 - i / 16)), ["dequant-nibble-order"]);
}

#[test]
fn a_scale_that_is_not_decoded_is_named() {
    let nibbles @ Nibbles { codes, exponents } = &Nibbles::new();
    let packed = Microscaled {
        mode: FloatMode::Mxfp4,
        codes: codes.as_slice().unwrap().chunks(2).map(|pair| pair[0] | pair[1] << 4).collect(),
        scales: exponents.iter().copied().collect(),
    };
    let mlx = Weight::new("w", OUTPUTS, INPUTS, Encoding::Microscaled(packed)).unwrap();
    for weight in [mlx, nibbles.weight(Ggml::MXFP4)] {
        let raw = |row, column| e2m1(codes[[row, column]]) * f32::from(exponents[[row, column / 32]]);
        assert_eq!(causes(&weight, raw), ["dequant-raw-scale"]);
    }
}
