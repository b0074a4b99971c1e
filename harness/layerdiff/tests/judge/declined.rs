//! An op or a step that a backend declines, even as late as when it is run, never counts as the backend's.

use layerdiff::{
    Backend, BackendError, Bench, Bisect, Case, Check, Cpu, Engine, GraphEngine, HostBackend, Input, Model,
    Op, Precision, StepPath, StepRequest, Suite, Verdict, ViewMut, Widths,
};

/// Prepares every op, and runs those that `accepts` takes in a step of a given width.
fn backend(accepts: fn(&Op, usize) -> bool) -> impl Backend {
    HostBackend::new("choosy", &Vec::from_iter(Op::names()), move |op, call| {
        match accepts(op, call.tokens.len()) {
            true => Cpu.run(&Cpu.prepare(op, Precision::F32)?, call),
            false => Err(BackendError::Unsupported),
        }
    })
}

fn engine(model: &Model, accepts: fn(&Op, usize) -> bool) -> GraphEngine<'_, impl Backend> {
    GraphEngine::new(model, backend(accepts), Precision::F32).unwrap()
}

fn check(model: &Model) -> Check<'_> {
    Check::new(model).schedule(
        Input { steps: Some("9,1,3".parse().unwrap()), ..Input::default() }.schedule(model).unwrap(),
    )
}

#[test]
fn the_reference_fills_in_and_every_report_says_so() {
    let (model, lacks_rope) = (Model::builtin(), |op: &Op, _| !matches!(op, Op::Rope(_)));
    let streamed = check(&model).run(backend(lacks_rope)).unwrap();
    let stepped = check(&model).run_engine(&mut engine(&model, lacks_rope)).unwrap();
    for report in [streamed, stepped] {
        report.assert_passed();
        assert_eq!(report.runs[0].filled_in, ["rope"]);
        assert!(!report.runs[0].coverage.ops.contains("rope"), "{report}");
    }
    let widths = Widths { widths: vec![3], ..Widths::default() };
    let report = Bisect::default().width(&mut engine(&model, lacks_rope), widths).unwrap();
    assert_eq!(report.runs[0].unjudged[0], "rope: no kernel, so run by the reference");

    let error = Bench { prefill: 3, ..Bench::default() }.model(&model, backend(lacks_rope)).unwrap_err();
    assert!(error.to_string().contains("rope: no kernel"), "{error}");
}

#[test]
fn an_engine_stops_if_nothing_is_left_to_it_or_it_declines_a_later_step() {
    let model = Model::builtin();
    let error = check(&model).run_engine(&mut engine(&model, |_, _| false)).unwrap_err();
    assert!(error.to_string().contains("none of this model's ops"), "{error}");

    let empty = StepRequest { tokens: &[], start: 0, path: StepPath::Prefill, taps: 0 };
    assert!(engine(&model, |_, _| true).step(&empty).is_err());

    let error = check(&model).run_engine(&mut engine(&model, |_, width| width != 3)).unwrap_err();
    assert!(error.to_string().contains("model.embed_tokens: no kernel"), "{error}");

    let only_prefill = |op: &Op, width| !matches!(op, Op::Attention(_)) || width > 1;
    let error = check(&model).run_engine(&mut engine(&model, only_prefill)).unwrap_err();
    assert!(error.to_string().contains("model.layers.0.self_attn.o_proj:in: no kernel"), "{error}");
}

/// Has only these `ops`, takes the calls whose width it `accepts`, and multiplies their results by `factor`.
fn narrow(ops: &[&'static str], accepts: fn(usize) -> bool, factor: f32) -> impl Backend + use<> {
    HostBackend::new("narrow", ops, move |op, call| {
        if !accepts(call.tokens.len()) {
            return Err(BackendError::Unsupported);
        }
        let (buffer, layout) = (call.output.buffer, call.output.layout);
        let output = ViewMut { buffer, layout };
        Cpu.run(&Cpu.prepare(op, Precision::F32)?, layerdiff::Call { output, ..call })?;
        (0..layout.rows).flat_map(|row| layout.row(row)).for_each(|index| buffer[index] *= factor);
        Ok(())
    })
}

#[test]
fn only_the_steps_that_the_backend_takes_count() {
    let model = Model::builtin();
    let matmuls = model.graph().nodes.iter().filter(|node| matches!(node.op, Op::Matmul(_))).count();
    let report = check(&model).run(narrow(&["matmul"], |width| width == 1, 1.0)).unwrap();
    report.assert_passed();
    let run = &report.runs[0];
    assert_eq!((run.judged, Vec::from_iter(run.coverage.steps.clone())), (matmuls, vec![1]));
    assert!(report.to_string().lines().next().unwrap().contains("1 of 3 steps, only matmul"), "{report}");
    assert!(
        run.warnings[0].contains(&format!("declined {} of {} calls", 2 * matmuls, 3 * matmuls)),
        "{report}"
    );
    assert!(run.warnings[0].ends_with("3, 9") && !run.filled_in.contains(&"matmul"), "{report}");
    assert!(report.covers("matmul") && !report.covers("mat") && !report.covers("rms_norm"));

    let report = check(&model).run(narrow(&["matmul"], |width| width == 1, 1.01)).unwrap();
    assert_eq!(report.runs[0].faults.len(), matmuls);
    assert!(report.runs[0].faults.iter().all(|fault| (fault.step, fault.steps) == (1, 1)), "{report}");
}

#[test]
fn a_backend_that_declines_every_call_does_not_pass() {
    let model = Model::builtin();
    let report = check(&model).run(narrow(&["rms_norm", "attention"], |_| false, 1.0)).unwrap();
    assert_eq!((report.verdict, report.runs[0].judged), (Verdict::Inconclusive, 0));
    assert!(report.runs[0].reason.as_ref().unwrap().contains("declined every call"), "{report}");
    assert!(report.runs[0].warnings[0].starts_with("attention, rms_norm never ran"), "{report}");
    assert!(!report.covers("rms_norm"));
}

/// The default steps have forks and reused slots, and these have a rollback.
#[test]
fn caches_and_states_stay_right_across_declined_steps() {
    let model =
        Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen3_next")).unwrap();
    let steps = [(0, 9), (9, 1), (10, 4), (12, 1), (13, 3), (16, 1)];
    let rollback =
        layerdiff::Schedule::starting_at(steps.map(|(start, width)| (start, Vec::from_iter(1..=width))));
    let ops = ["attention", "conv", "gated_delta"];
    for check in [Check::new(&model), Check::new(&model).schedule(rollback).activations(Precision::F16)] {
        for accepts in [|width| width == 1, |width| width > 1] as [fn(usize) -> bool; 2] {
            let report = check.run(narrow(&ops, accepts, 1.0)).unwrap();
            report.assert_passed();
            assert!(ops.iter().all(|op| report.covers(op)), "{report}");
            assert_eq!(report.runs[0].warnings.iter().filter(|note| note.contains("declined")).count(), 3);
        }
    }
}

#[test]
fn a_fault_after_a_declined_prefill_is_saved_and_the_suite_finds_it_too() {
    let (model, folder) = (Model::builtin(), tempfile::tempdir().unwrap());
    let decoding = |factor| narrow(&["attention"], |width| width <= 3, factor);
    let mut report = check(&model).run(decoding(1.05)).unwrap();
    report.save_cases(folder.path(), &[]);
    let case = Case::open(report.runs[0].faults[0].case.as_ref().unwrap()).unwrap();
    let suite = Suite::default().only("attention").activations(&[Precision::F32]).repeats(1).fail_fast();
    for (factor, verdict) in [(1.05, Verdict::Fail), (1.0, Verdict::Pass)] {
        assert_eq!(suite.replay(&case, decoding(factor)).unwrap().verdict, verdict);
        assert_eq!(suite.run(decoding(factor)).unwrap().verdict, verdict);
    }
    let only_prefill = narrow(&["attention"], |width| width > 3, 1.0);
    assert_eq!(suite.replay(&case, only_prefill).unwrap().verdict, Verdict::Inconclusive);
}
