//! What our own matmuls must get right beyond the op suite. All values are small integers, so every sum is exact.

use layerdiff::ndarray::{ArcArray2, Array2, array, s};
use layerdiff::{AnyBackend, Backend, Candidate, Op, OpRun, Precision, TrialResult, Trials, Weight, run_op};
use layerdiff_core::{Encoding, Matmul};

use crate::case::steps_at;
use crate::files::Outcome;

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    trials.for_each(backends, "matmul::several_tiles", several_tiles);
    trials.for_each(backends, "matmul::weights_past_f16", weights_past_f16);
    trials.for_each(backends, "matmul::weights_past_bf16", weights_past_bf16);
    trials.for_each(backends, "matmul::stacked_experts", |backend| stacked_experts(backend));
}

/// Values of −1, 0 and 1 with no short period.
fn signs(shape: (usize, usize), seed: usize) -> Array2<f32> {
    Array2::from_shape_fn(shape, |(row, column)| {
        ((row * shape.1 + column + seed).pow(2) % 1009 % 3) as f32 - 1.0
    })
}

fn stored(values: &Array2<f32>) -> Outcome<Weight> {
    let bytes = Precision::Bf16.encode(&Vec::from_iter(values.iter().copied()));
    Ok(Weight::new("w", values.nrows(), values.ncols(), Encoding::Dense(Precision::Bf16, bytes.into()))?)
}

fn run(
    backend: impl Backend,
    op: &Op,
    inputs: &[Array2<f32>],
    precision: Precision,
) -> Outcome<ArcArray2<f32>> {
    let (schedule, inputs) =
        (steps_at([(0, inputs[0].nrows())]), Vec::from_iter(inputs.iter().map(|x| x.to_shared())));
    Ok(run_op(backend, &OpRun { op, schedule: &schedule, inputs: &inputs, precision })?)
}

/// More than one tile of the tensor cores' kernel in both directions, and more steps than it has stages.
fn several_tiles(backend: &mut AnyBackend) -> TrialResult {
    let (w, x, bias) = (signs((161, 203), 1), signs((141, 203), 2), signs((1, 161), 3));
    let op = Op::Matmul(Matmul { weight: stored(&w)?, bias: Some(bias.iter().copied().collect()) });
    for precision in [Precision::F16, Precision::Bf16] {
        assert_eq!(run(&mut *backend, &op, std::slice::from_ref(&x), precision)?, x.dot(&w.t()) + &bias);
    }
    Ok(())
}

/// f16 cannot hold a weight of 2²⁰, but it holds these results.
fn weights_past_f16(backend: &mut AnyBackend) -> TrialResult {
    let (mut w, x) = (signs((35, 24), 1) * 1024.0, signs((11, 24), 2) / 1024.0);
    w[[3, 17]] = 1_048_576.0;
    let op = Op::Matmul(Matmul { weight: stored(&w)?, bias: None });
    assert_eq!(run(backend, &op, std::slice::from_ref(&x), Precision::F16)?, x.dot(&w.t()));
    Ok(())
}

/// bf16 would round a weight of 257 to 256, and every result to 0.
fn weights_past_bf16(backend: &mut AnyBackend) -> TrialResult {
    let bytes = Precision::F16.encode(&[257.0, -256.0].repeat(32 * 4));
    let weight = Weight::new("w", 32, 8, Encoding::Dense(Precision::F16, bytes.into()))?;
    let got =
        run(backend, &Op::Matmul(Matmul { weight, bias: None }), &[Array2::ones((9, 8))], Precision::Bf16)?;
    assert_eq!(got, Array2::from_elem((9, 32), 4.0));
    Ok(())
}

/// Under a binding limit of 8 KiB, parts of the stack end inside experts. An id that is no expert's gives NaN.
pub fn stacked_experts(backend: impl Backend) -> TrialResult {
    const OUTPUTS: usize = 37;
    let (w, x) = (signs((5 * OUTPUTS, 75), 1), signs((4, 3 * 75), 2));
    let ids = array![[4.0, 0.0, 1.0], [2.0, 5.0, 3.0], [-1.0, 1.5, f32::NAN], [-0.0, 4e9, 4.0]];
    let op = Op::ExpertMatmul(stored(&w)?.row_chunks(OUTPUTS).into());
    let got = run(backend, &op, &[x.clone(), ids.clone()], Precision::F32)?;
    for ((token, slot), &id) in ids.indexed_iter() {
        let got = got.slice(s![token, slot * OUTPUTS..(slot + 1) * OUTPUTS]);
        match (0..5).find(|&expert| expert as f32 == id) {
            Some(expert) => {
                let matrix = w.slice(s![expert * OUTPUTS..(expert + 1) * OUTPUTS, ..]);
                assert_eq!(got, matrix.dot(&x.slice(s![token, slot * 75..(slot + 1) * 75])), "expert {id}");
            }
            None => assert!(got.iter().all(|value| value.is_nan()), "expert {id} gives {got}"),
        }
    }
    Ok(())
}
