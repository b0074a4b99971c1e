//! An op that a backend declines, even as late as when it is run, never counts as the backend's.

use layerdiff::{
    Backend, BackendError, Bench, Bisect, Check, Cpu, Engine, GraphEngine, HostBackend, Input, Model, Op,
    Precision, StepPath, StepRequest, Widths,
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
