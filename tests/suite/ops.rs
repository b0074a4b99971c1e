//! The library's op suite, and what only our own backends promise beyond it.

use layerdiff::ndarray::{ArcArray2, array, s};
use layerdiff::{
    Allow, AnyBackend, Attention, Candidate, GeneralAttention, Op, OpRun, Precision, Suite, TrialResult,
    Trials, run_op,
};
use layerdiff_core::{ExpertScore, ExpertWeights};

use crate::case::{samples, steps_at};

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    // With equal bits required, the second layout is a repeat too.
    Suite::default().bit_exact().repeats(1).add_to(trials, backends);
    trials.for_each(backends, "f16_overflow", f16_overflow);
    trials.for_each(backends, "no_chosen_key", no_chosen_key);
    trials.for_each(backends, "longest_head", longest_head);
    trials.for_each(backends, "unknown_expert", unknown_expert);
    for name in ["conv", "gated_delta"] {
        trials.for_each(backends, &format!("rollback::{name}"), move |backend| rollback(backend, name));
    }
}

/// A backend must not clamp an overflow, and the judge must report it.
fn f16_overflow(backend: &mut AnyBackend) -> TrialResult {
    // 65,504 is the largest f16, and 65,520 is halfway to the next power of two.
    let inputs = [array![[2047.0, 1008.0, -300.0]], array![[32.0, 65.0, 300.0]]].map(ArcArray2::from);
    let run =
        OpRun { op: &Op::Mul, schedule: &steps_at([(0, 1)]), inputs: &inputs, precision: Precision::F16 };
    let output = run_op(backend, &run)?;
    assert_eq!(output.row(0).to_vec(), [65_504.0, f32::INFINITY, f32::NEG_INFINITY]);
    let fault = run.judge(&output, Allow::default())?.ok_or("an overflow is a fault")?;
    assert!(fault.causes.iter().any(|cause| cause.id == "f16-overflow"), "{fault:#?}");
    Ok(())
}

/// No indexer leaves a query without keys, so the library's suite does not ask that of a kernel.
fn no_chosen_key(backend: &mut AnyBackend) -> TrialResult {
    let plain = Attention { heads: 1, kv_heads: 1, head_dim: 1, scale: 1.0, window: None, soft_cap: None };
    let op = Op::GeneralAttention(GeneralAttention { chosen_keys: Some(2), ..(&plain).into() });
    let (values, keys) = (array![[3.0], [5.0], [7.0]], array![[-1.0, 1.0], [0.0, 0.0], [-1.0, -1.0]]);
    let inputs = [values.clone(), values.clone(), values, keys].map(ArcArray2::from);
    let run = OpRun { op: &op, schedule: &steps_at([(0, 3)]), inputs: &inputs, precision: Precision::F32 };
    let output = run_op(backend, &run)?;
    assert_eq!(output.column(0).to_vec(), [0.0, 3.0, 0.0]);
    assert_eq!(run.judge(&output, Allow::default())?, None);
    Ok(())
}

/// An id that is no expert's must not get the weight that its slot had a step before.
fn unknown_expert(backend: &mut AnyBackend) -> TrialResult {
    let op =
        Op::ExpertWeights(ExpertWeights { score: ExpertScore::Identity, renormalise: false, factor: 2.0 });
    let inputs =
        [array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], array![[2.0, 0.0], [1.0, 3.0]]].map(ArcArray2::from);
    let schedule = steps_at([(0, 1), (1, 1)]);
    let output =
        run_op(backend, &OpRun { op: &op, schedule: &schedule, inputs: &inputs, precision: Precision::F32 })?;
    assert_eq!(output.row(0).to_vec(), [6.0, 2.0]);
    assert!(output[[1, 1]].is_nan(), "{output}");
    Ok(())
}

/// With the longest head that the GPU backends take, a launch has room for only 64 keys. These values also need two groups.
fn longest_head(backend: &mut AnyBackend) -> TrialResult {
    let plain =
        Attention { heads: 1, kv_heads: 1, head_dim: 1 << 14, scale: 0.03, window: None, soft_cap: None };
    let attention = GeneralAttention { value_dim: 130, ..(&plain).into() };
    let draw = |width: usize| {
        ArcArray2::from_shape_fn((70, width), |(row, column)| {
            ((row * width + column).pow(2) % 1009) as f32 / 512.0 - 1.0
        })
    };
    let inputs = Vec::from_iter(attention.input_widths().into_iter().map(draw));
    let (op, schedule) = (Op::GeneralAttention(attention), steps_at([(0, 69), (69, 1)]));
    let run = OpRun { op: &op, schedule: &schedule, inputs: &inputs, precision: Precision::F32 };
    assert_eq!(run.judge(&run_op(backend, &run)?, Allow::default())?, None);
    Ok(())
}

/// The runner rolls a recurrent state back: drafts of which none, some and all are kept, then a new prompt.
fn rollback(backend: &mut AnyBackend, name: &str) -> TrialResult {
    let schedule = steps_at([(0, 5), (5, 4), (5, 4), (7, 4), (11, 1), (0, 1), (1, 2)]);
    for precision in Precision::ALL {
        let case = samples(name, precision)?.remove(0);
        let run = case.as_run().ok_or("it is one op")?;
        let inputs =
            Vec::from_iter(run.inputs.iter().map(|x| x.slice(s![..schedule.rows(), ..]).to_shared()));
        let run = OpRun { schedule: &schedule, inputs: &inputs, ..run };
        assert_eq!(run.judge(&run_op(&mut *backend, &run)?, Allow::default())?, None, "{case}");
    }
    Ok(())
}
