//! Runs that mix types, or that were saved in another type than they were computed in.

use layerdiff::{Error, Precision, Verdict};
use layerdiff_model::StoredTensor;

use crate::edited::{Edited, causes, taps, tensor};

fn saved_as(mut trace: Edited, precision: Precision, is_picked: impl Fn(&str) -> bool) -> Edited {
    for (_, stored) in trace.file.tensors.iter_mut().filter(|(key, _)| is_picked(key)) {
        if let Some(own) = stored.precision() {
            *stored = StoredTensor {
                shape: stored.shape.clone(),
                ..tensor(&own.decode(&stored.bytes), 1, precision)
            };
        }
    }
    trace
}

#[test]
fn a_run_passes_in_any_type_that_it_is_saved_in_and_a_fault_still_shows() {
    let tap = "model.layers.1.mlp.up_proj";
    for family in ["llama", "qwen3_next"] {
        for (own, saved) in
            [Precision::F32, Precision::Bf16].into_iter().flat_map(|own| Precision::ALL.map(|it| (own, it)))
        {
            let run = saved_as(Edited::open(family, own), saved, |_| true).run();
            assert_eq!(run.verdict, Verdict::Pass, "{family} in {own} saved as {saved}: {run:#?}");
            assert_eq!(run.precision, Some(own.max(saved)));
            if family == "llama" {
                let wrong = Edited::open(family, own).change(&format!("0/{tap}"), |all| all[5] *= -1.0);
                assert_eq!(taps(&saved_as(wrong, saved, |_| true).run())[0], tap);
            }
        }
    }
}

/// The prefill of one run and the later steps of another, for the ops that look at no earlier token.
fn spliced(prefill: Precision, later: Precision) -> Edited {
    let is_kept =
        |tap: &str| tap == "model.layers.0.input_layernorm" || tap == "model.layers.0.self_attn.q_proj";
    let open = |precision| Edited::open("llama", precision).keep(is_kept);
    let mut trace = open(later);
    trace
        .file
        .tensors
        .extend(open(prefill).file.tensors.into_iter().filter(|(key, _)| key.starts_with("0/")));
    saved_as(trace, Precision::F32, |_| true)
}

#[test]
fn each_step_is_held_to_its_own_type() {
    for (prefill, later, fine_step) in
        [(Precision::F32, Precision::Bf16, 0), (Precision::Bf16, Precision::F32, 3)]
    {
        let run = spliced(prefill, later).run();
        assert_eq!((run.verdict, run.coverage.precisions.len()), (Verdict::Pass, 2), "{run:#?}");
        // This is far below what bf16 rounding does.
        let nudge = |values: &mut Vec<f32>| values.iter_mut().for_each(|y| *y *= 1.0003);
        let run = spliced(prefill, later)
            .change(&format!("{fine_step}/model.layers.0.self_attn.q_proj"), nudge)
            .run();
        assert_eq!((run.faults[0].step, run.faults[0].precision), (fine_step, Precision::F32));
    }
}

#[test]
fn a_coarse_type_in_every_layer_is_meant_and_in_one_layer_is_a_fault() {
    let rounded = |ending: &'static str| {
        let trace = Edited::open("llama", Precision::F32)
            .keep(|tap| tap.contains("input_layernorm") || tap.ends_with("q_proj"));
        saved_as(saved_as(trace, Precision::F16, |key| key.ends_with(ending)), Precision::F32, |_| true).run()
    };
    assert_eq!(rounded("q_proj").verdict, Verdict::Pass);
    let run = rounded("1.self_attn.q_proj");
    assert!(taps(&run) == ["model.layers.1.self_attn.q_proj"] && !causes(&run).is_empty(), "{run:#?}");
}

#[test]
fn a_trace_cannot_bear_out_a_finer_type_than_it_holds() {
    let result =
        Edited::open("llama", Precision::Bf16).verify_with(|verify| verify.activations(Precision::F32));
    assert!(matches!(result, Err(Error::CoarserThanStated { .. })));
}
