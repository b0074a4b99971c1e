//! Whole models: judged, held against transformers, and through traces.

use layerdiff::{
    AnyBackend, Candidate, Check, Cpu, Model, Op, Precision, Report, TrialResult, Trials, Verdict, Verify,
};

use crate::altered::{Altered, Treatment};
use crate::files::{self, BUILTIN, MLX_MODELS, Outputs, TRANSFORMERS_MODELS, with_trace};

/// Past every window, with single tokens and a step wider than a tile.
const STEPS: &str = "19,1,1,2,9";

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    for name in files::model_names() {
        trials.for_each(backends, &format!("check::{name}"), move |backend| check(backend, name));
    }
    for name in TRANSFORMERS_MODELS {
        trials.for_each(backends, &format!("logits::{name}"), move |backend| logits(backend, name));
    }
    let transformers = TRANSFORMERS_MODELS.into_iter().flat_map(|name| [(name, "f32"), (name, "bf16")]);
    for (name, kind) in transformers.chain(MLX_MODELS.map(|name| (name, "mlx"))) {
        trials.add(&format!("verify::{name}::{kind}"), move || {
            assert_all_judged(&Verify::new(&files::model(name)?).run(&files::fixture_trace(name, kind)?)?);
            Ok(())
        });
    }
    for precision in Precision::ALL {
        trials.add(&format!("record_then_verify::{precision}"), move || round_trip(precision));
    }
    trials.add("partial_backend::one_kernel", one_kernel);
    trials.add("partial_backend::no_kernel", || {
        let report = Check::new(&Model::builtin()).run(Altered(|_: &Op| Treatment::Refuse))?;
        assert_eq!((report.verdict, report.runs[0].judged), (Verdict::Inconclusive, 0), "\n{report}");
        Ok(())
    });
}

#[track_caller]
fn assert_all_judged(report: &Report) {
    report.assert_passed();
    let run = &report.runs[0];
    assert!(run.judged > 0 && run.unjudged.is_empty() && run.filled_in.is_empty(), "\n{report}");
}

fn check(backend: &mut AnyBackend, name: &str) -> TrialResult {
    let model = files::model(name)?;
    for precision in Precision::ALL {
        let mut check = Check::new(&model).activations(precision);
        // The built-in model keeps the default input, which is ten times as long.
        if name != BUILTIN {
            check = check.schedule(files::steps(&model, STEPS)?);
        }
        let report = check.run(&mut *backend)?;
        assert_all_judged(&report);
        assert_eq!(report.runs[0].judged, model.graph().nodes.len() * report.steps.len());
    }
    Ok(())
}

fn logits(backend: &mut AnyBackend, name: &str) -> TrialResult {
    let (model, trace) = (files::model(name)?, files::fixture_trace(name, "f32")?);
    let expected = trace.read("logits", model.graph().vocabulary)?.ok_or("the trace has no logits")?.values;
    let got = Outputs::of(&model, backend, trace.schedule().clone(), Precision::F32)?;
    for (row, (got, expected)) in got.logits().outer_iter().zip(expected.outer_iter()).enumerate() {
        let error = ((&got - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
        assert!(error <= 1e-5, "the logits of token {row} are {error:e} (relative RMS) from transformers'");
    }
    Ok(())
}

fn round_trip(precision: Precision) -> TrialResult {
    let model = Model::builtin();
    let schedule = files::steps(&model, STEPS)?;
    let check = Check::new(&model).schedule(schedule.clone()).activations(precision);
    let verify = |check: &Check| {
        with_trace(check, Cpu, |trace| {
            assert_eq!(trace.schedule(), &schedule);
            Ok(Verify::new(&model).run(trace)?)
        })
    };
    let report = verify(&check)?;
    assert_all_judged(&report);
    assert_eq!(report.runs[0].precision, Some(precision));
    assert_eq!(report.runs[0].judged, model.graph().nodes.len() * schedule.steps.len());

    let report = verify(&check.inject("attention-gqa-modulo@1".parse()?))?;
    let taps = Vec::from_iter(report.runs[0].faults.iter().map(|fault| fault.tap.as_str()));
    assert_eq!(taps, ["model.layers.1.self_attn.o_proj:in"], "\n{report}");
    Ok(())
}

fn one_kernel() -> TrialResult {
    let model = Model::builtin();
    let is_norm = |op: &Op| matches!(op, Op::RmsNorm(_));
    let check = Check::new(&model).schedule(files::steps(&model, STEPS)?);
    let run = |norms| check.run(Altered(|op: &Op| if is_norm(op) { norms } else { Treatment::Refuse }));

    let report = run(Treatment::Run)?;
    report.assert_passed();
    let norms = model.graph().nodes.iter().filter(|node| is_norm(&node.op)).count();
    assert_eq!(report.runs[0].judged, norms * report.steps.len());
    assert_eq!(report.runs[0].filled_in, ["add", "attention", "embed", "matmul", "mul", "rope", "silu"]);
    assert!(report.to_string().contains("run by the reference and not judged"), "\n{report}");

    let report = run(Treatment::Nudge)?;
    assert_eq!(Vec::from_iter(report.runs[0].faults.iter().map(|fault| &*fault.op)), vec!["rms_norm"; norms]);
    Ok(())
}
