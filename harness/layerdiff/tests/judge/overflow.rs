//! Faults that only large values expose.

use layerdiff::ndarray::{ArcArray2, Array2};
use layerdiff::{Activation, Allow, Op, OpRun, Precision, RmsNorm, Schedule};

fn cause_of(op: &Op, inputs: &[Array2<f32>], output: Array2<f32>, precision: Precision) -> String {
    let inputs: Vec<ArcArray2<f32>> = inputs.iter().map(|input| input.to_shared()).collect();
    let run = OpRun { op, schedule: &Schedule::consecutive([&[1][..]]), inputs: &inputs, precision };
    run.judge(&output.into_shared(), Allow::default()).unwrap().unwrap().causes[0].id.clone()
}

fn row(values: &[f32]) -> Array2<f32> {
    Array2::from_shape_vec((1, values.len()), values.to_vec()).unwrap()
}

#[test]
fn a_product_past_the_range_of_f16() {
    let inputs = [row(&[300.0, -300.0, 2.0]), row(&[300.0, 300.0, 3.0])];
    assert_eq!(
        cause_of(&Op::Mul, &inputs, row(&[f32::INFINITY, f32::NEG_INFINITY, 6.0]), Precision::F16),
        "f16-overflow"
    );
}

#[test]
fn a_sum_of_squares_past_the_range_of_f16() {
    let op = Op::RmsNorm(RmsNorm { weight: [1.5; 32].into(), eps: 1e-5 });
    assert_eq!(
        cause_of(&op, &[row(&[50.0, -60.0].repeat(16))], row(&[0.0; 32]), Precision::F16),
        "norm-f16-overflow"
    );
}

#[test]
fn a_tanh_that_overflows_inside() {
    let (op, inputs) = (Op::Activation(Activation::GeluTanh), [row(&[0.0, 8.0, 12.0, 20.0])]);
    assert_eq!(
        cause_of(&op, &inputs, row(&[0.0, 8.0, f32::NAN, f32::NAN]), Precision::F32),
        "activation-tanh-overflow"
    );
}
