//! What keeps a run from passing although no op is wrong, and what a pass says that it covers.

use std::path::Path;

use layerdiff::{Check, Cpu, Diff, DiffReport, HostBackend, Model, Precision, Suite, Trace, Verdict};
use layerdiff_model::{StoredTensor, TensorFile};
use layerdiff_trace::Dtype;

use crate::edited::{Edited, is_layer_output, tensor};

fn llama() -> Edited {
    Edited::open("llama", Precision::F32)
}

fn with_tap(mut trace: Edited, key: &str, values: &[f32]) -> Edited {
    trace.file.tensors.insert(key.to_owned(), tensor(values, values.len() / 13, Precision::F32));
    trace
}

fn ignoring(trace: Edited, pattern: &str) -> Verdict {
    trace.verify_with(|verify| verify.ignore(pattern)).unwrap().verdict
}

#[test]
fn an_unknown_tap_must_be_a_copy_or_be_ignored() {
    let known = llama().values("0/model.layers.1");
    let narrowed = Vec::from_iter(known.iter().map(|&value| Precision::F16.round(value)));
    for copy in [&known, &narrowed] {
        let run = with_tap(llama(), "0/debug.x", copy).run();
        assert_eq!((run.verdict, run.unjudged.len()), (Verdict::Pass, 0));
    }
    let mut other = known.clone();
    *other.last_mut().unwrap() += 1.0;
    let trace = || with_tap(llama(), "0/debug.x", &other);
    assert!(trace().run().reason.unwrap().starts_with("debug.x: this model has no tensor"));
    assert_eq!(
        [ignoring(trace(), "debug.*"), ignoring(trace(), "debug")],
        [Verdict::Pass, Verdict::Inconclusive]
    );
}

#[test]
fn ignoring_hides_no_fault_and_no_nan() {
    assert_eq!(ignoring(llama().change("0/logits", |values| values.reverse()), "*"), Verdict::Fail);
    for (value, verdict) in [
        (f32::NAN, Verdict::Inconclusive),
        (f32::INFINITY, Verdict::Inconclusive),
        (f32::NEG_INFINITY, Verdict::Pass),
    ] {
        assert_eq!(with_tap(llama(), "0/mask", &[value; 13]).run().verdict, Verdict::Inconclusive);
        assert_eq!(ignoring(with_tap(llama(), "0/mask", &[value; 13]), "mask"), verdict);
    }
}

#[test]
fn an_input_after_the_last_output_is_compared() {
    let trace = llama().keep(|tap| is_layer_output(tap) || tap == "model.norm:in");
    assert_eq!(trace.change("0/model.norm:in", |values| values.reverse()).run().verdict, Verdict::Fail);
}

#[test]
fn logits_that_are_far_off_do_not_pass_for_noise() {
    let logits = |error: f32| {
        let trace = Edited::open("llama", Precision::Bf16).keep(|tap| tap == "logits");
        let moved = |values: &mut Vec<f32>| {
            values.iter_mut().enumerate().for_each(|(index, y)| *y *= 1.0 + error * (index as f32).sin())
        };
        trace
            .change("0/logits", moved)
            .verify_with(|verify| verify.allow("fp8-activations".parse().unwrap()))
            .unwrap()
            .runs
            .remove(0)
    };
    assert_eq!(logits(0.0).verdict, Verdict::Pass);
    let run = logits(0.08);
    assert_eq!(run.verdict, Verdict::Inconclusive);
    assert!(run.reason.unwrap().contains("model.layers.1"));
}

#[test]
fn a_last_layer_after_the_final_norm_is_judged_as_that() {
    let mut trace = llama().keep(|tap| is_layer_output(tap) || tap == "model.norm" || tap == "logits");
    for step in 0..4 {
        let normed = trace.file.tensors.remove(&format!("{step}/model.norm")).unwrap();
        trace.file.tensors.insert(format!("{step}/model.layers.1"), normed);
    }
    assert_eq!(trace.run().verdict, Verdict::Pass);
}

#[test]
fn an_engine_that_did_what_no_replay_does_is_not_blamed() {
    let mut trace = llama().change("0/model.embed_tokens", |values| values[..32].fill(0.5));
    trace.file.metadata.insert("unmodelled".to_owned(), "it was given an image".to_owned());
    let run = trace.run();
    assert_eq!(run.verdict, Verdict::Inconclusive);
    assert!(run.reason.unwrap().contains("it was given an image"));
}

#[test]
fn a_pass_says_in_its_first_line_what_it_covers() {
    let first_line = |report: layerdiff::Report| report.to_string().lines().next().unwrap().to_owned();
    let mut trace = llama().keep(|tap| tap.starts_with("model.layers.0.input_layernorm"));
    trace.file.tensors.retain(|key, _| !key.starts_with("2/model"));
    let line = first_line(trace.verify_with(|verify| verify).unwrap());
    assert!(line.ends_with("layer 0 of 2, 3 of 4 steps, only embed (f32), rms_norm"), "{line}");
    let report = Check::new(&Model::builtin()).drift(false).run(Cpu).unwrap();
    assert!(report.runs[0].coverage.ops.contains("matmul::affine4"));
    assert!(first_line(report).ends_with("all 4 layers, all 19 steps, 8 kinds of op, no GPU"));
}

#[test]
fn a_backend_that_ran_nothing_does_not_pass() {
    let backend = |ops: &[&'static str]| HostBackend::new("mine", ops, |_, _| Ok(()));
    let model = Model::builtin();
    let check = Check::new(&model).drift(false);
    assert!(check.run(backend(&["rmsnorm"])).unwrap_err().to_string().contains("there is no op \"rmsnorm\""));
    assert!(Suite::default().run(backend(&["rmsnorm"])).is_err());
    assert_eq!(check.run(backend(&[])).unwrap().verdict, Verdict::Inconclusive);
}

fn diff(trusted: Edited, other: Edited, twin: Option<Edited>) -> DiffReport {
    let open = |file: TensorFile| Trace::from_tensors(Path::new("edited"), file).unwrap();
    let (trusted, twin) = (open(trusted.file), twin.map(|twin| open(twin.file)));
    twin.iter().fold(Diff::new(&trusted), Diff::twin).run(&open(other.file)).unwrap()
}

#[test]
fn diff_passes_only_what_reaches_the_end_of_a_run() {
    let verdict = |other: Edited| diff(llama(), other, None).verdict;
    let first_layer = || llama().keep(|tap| tap.starts_with("model.layers.0"));
    assert_eq!(verdict(first_layer()), Verdict::Pass);
    assert_eq!(verdict(with_tap(first_layer(), "0/blk.1.out", &[1.0; 26])), Verdict::Inconclusive);
    assert_eq!(verdict(llama().keep(|tap| tap == "model.embed_tokens")), Verdict::Inconclusive);
    assert_eq!(verdict(with_tap(llama(), "0/scratch", &[f32::NAN; 13])), Verdict::Inconclusive);
    assert_eq!(verdict(with_tap(llama(), "0/logits", &[1.0; 13 * 500])), Verdict::Inconclusive);
    let dead =
        || (0..4).fold(llama(), |trace, step| trace.change(&format!("{step}/logits"), |all| all.fill(0.0)));
    assert_eq!(diff(dead(), dead(), None).verdict, Verdict::Inconclusive);
}

#[test]
fn diff_blames_a_jump_that_no_weights_can_explain() {
    let tap = "model.layers.0.post_attention_layernorm:in";
    let moved = llama().change(&format!("0/{tap}"), |values| values.iter_mut().for_each(|y| *y *= 1.29));
    assert_eq!(diff(llama(), moved, None).runs[0].faults[0].tap, tap);
}

#[test]
fn diff_holds_each_token_against_the_same_token_of_the_twin() {
    let off = |errors: &[(usize, f32)]| {
        Edited::open("llama", Precision::Bf16).change("0/model.layers.1", |values| {
            let width = values.len() / 13;
            errors.iter().for_each(|&(row, by)| {
                values[row * width..][..width].iter_mut().for_each(|y| *y *= 1.0 + by)
            });
        })
    };
    let report = diff(llama(), off(&[(2, 0.62), (7, 0.79)]), Some(off(&[(2, 0.03), (7, 0.08), (9, 0.2)])));
    assert_eq!(report.runs[0].faults[0].position, 2, "{report}");
}

#[test]
fn diff_compares_the_chosen_experts() {
    let open = || Edited::open("qwen3_moe", Precision::F32);
    assert_eq!(diff(open(), open(), None).verdict, Verdict::Pass);
    let (mut other, key) = (open(), "0/model.layers.1.mlp.gate.topk_ids");
    let ids = other.file.tensors.get_mut(key).unwrap();
    let mut bytes = ids.bytes.to_vec();
    // Every token gets the experts of the next.
    bytes.rotate_left(ids.bytes.len() / 13);
    ids.bytes = bytes.into();
    assert_eq!(diff(open(), other, None).runs[0].faults[0].tap, key[2..]);
}

#[test]
fn nan_in_a_row_that_only_one_run_has_does_not_pass() {
    let mut trusted = llama();
    trusted.file.tensors.retain(|key, _| key.starts_with("0/"));
    let other = llama().change("2/logits", |values| values.fill(f32::NAN));
    assert_eq!(diff(trusted, other, None).verdict, Verdict::Inconclusive);
}

#[test]
fn nan_shows_in_any_type_and_under_any_key() {
    let nan = tensor(&[f32::NAN; 26], 2, Precision::F32);
    let complex = StoredTensor { dtype: Dtype::C64, shape: vec![13], ..nan.clone() };
    let fp8 = StoredTensor { dtype: Dtype::F8_E4M3, shape: vec![13], bytes: vec![0xFF; 13].into() };
    for (key, stored) in
        [("0/freqs", complex), ("0/scratch", fp8), ("0/x.k_cache", nan.clone()), ("stray", nan)]
    {
        let trace = || {
            let mut trace = llama();
            trace.file.tensors.insert(key.to_owned(), stored.clone());
            trace
        };
        assert_eq!(
            [ignoring(trace(), "*"), diff(llama(), trace(), None).verdict],
            [Verdict::Inconclusive; 2],
            "{key}"
        );
    }
}

#[test]
fn diff_takes_only_a_multiple_of_the_embedding_for_gemmas_scale() {
    let embedding = |change: fn(&mut Vec<f32>)| {
        let key = |step| format!("{step}/model.embed_tokens");
        diff(llama(), (0..4).fold(llama(), |trace, step| trace.change(&key(step), change)), None).verdict
    };
    assert_eq!(embedding(|values| values.iter_mut().for_each(|x| *x *= 32_f32.sqrt())), Verdict::Pass);
    assert_ne!(embedding(|values| values.iter_mut().for_each(|x| *x *= -32_f32.sqrt())), Verdict::Pass);
    assert_ne!(embedding(|values| values.iter_mut().for_each(|x| *x /= 2.0)), Verdict::Pass);
}

/// `trace` with another name for each tap of the steps after the first, apart from the embedding.
fn with_later_steps_renamed(mut trace: Edited) -> Edited {
    let is_kept = |key: &str| key.starts_with("0/") || key.ends_with("tokens") || key.ends_with("positions");
    let renamed =
        |(key, tensor): (String, _)| (if is_kept(&key) { key } else { format!("{key}_decode") }, tensor);
    trace.file.tensors = trace.file.tensors.into_iter().map(renamed).collect();
    trace
}

#[test]
fn a_step_counts_only_if_more_than_its_embedding_was_judged() {
    let prefill = || {
        let mut trace = with_later_steps_renamed(llama());
        trace.file.tensors.retain(|key, _| !key.ends_with("_decode"));
        trace
    };
    assert_eq!(prefill().run().coverage.steps, [0].into());
    let report = diff(llama(), prefill(), None);
    assert_eq!((report.verdict, &report.runs[0].coverage.steps), (Verdict::Pass, &[0].into()));
}

#[test]
fn diff_does_not_pass_steps_that_both_runs_have_and_that_it_cannot_pair() {
    let reason = |other: Edited| diff(llama(), other, None).runs.remove(0).reason.unwrap();
    let renamed = with_later_steps_renamed(llama().keep(|tap| is_layer_output(tap) || tap == "logits"));
    assert!(reason(renamed).contains("in step 1 both runs go on"));
    let mut moved = llama();
    moved.file.tensors.retain(|key, _| key.starts_with("0/") || key.starts_with("1/"));
    let positions =
        StoredTensor { dtype: Dtype::I32, shape: vec![1], bytes: 20_i32.to_le_bytes().to_vec().into() };
    moved.file.tensors.insert("1/positions".to_owned(), positions);
    assert!(reason(moved).contains("A goes on at position 13 and B at position 20"));
}

#[test]
fn diff_needs_the_ids_to_compare_the_weights_of_experts() {
    let open = || Edited::open("qwen3_moe", Precision::F32);
    let report = diff(open(), open().keep(|tap| is_layer_output(tap) || tap.ends_with("topk_weights")), None);
    assert!(report.runs[0].reason.as_ref().unwrap().contains("record topk_ids in both"), "{report}");
}

#[test]
fn diff_reads_the_precision_off_the_inputs_of_layers() {
    let inputs = Edited::open("llama", Precision::Bf16).keep(|tap| tap.ends_with("input_layernorm:in"));
    assert_eq!(diff(llama(), inputs, None).verdict, Verdict::Pass);
}

#[test]
fn diff_does_not_pass_one_token_that_is_far_off() {
    let bf16 = |is_kept: fn(&str) -> bool| Edited::open("llama", Precision::Bf16).keep(is_kept);
    let off =
        |trace: Edited, key: &str, by: f32| trace.change(key, |all| all.iter_mut().for_each(|y| *y *= by));
    let layers = || off(bf16(is_layer_output), "1/model.layers.1", 1.22);
    assert_ne!(diff(llama(), layers(), None).verdict, Verdict::Pass);
    assert_ne!(diff(llama(), layers(), Some(bf16(is_layer_output))).verdict, Verdict::Pass);
    let logits = || bf16(|tap| tap == "logits");
    assert_eq!(diff(llama(), logits(), None).verdict, Verdict::Pass);
    assert_ne!(diff(llama(), off(logits(), "1/logits", 1.08), None).verdict, Verdict::Pass);
}

#[test]
fn diff_allows_for_the_error_that_a_layer_leaves_when_it_cancels_large_values() {
    // The first token of SmolLM2-360M is 40 times smaller after its last layer, and 21% off there in bf16.
    let verdict = |size_before: f32| {
        let [trusted, other] = [(Precision::F32, 1.0), (Precision::Bf16, 1.25)].map(|(precision, off)| {
            let scale = |by: f32| move |all: &mut Vec<f32>| all[..32].iter_mut().for_each(|y| *y *= by);
            let trace = Edited::open("llama", precision).keep(is_layer_output);
            trace.change("0/model.layers.0", scale(size_before)).change("0/model.layers.1", scale(off))
        });
        diff(trusted, other, None).verdict
    };
    assert_eq!([verdict(64.0), verdict(1.0)], [Verdict::Pass, Verdict::Inconclusive]);
}

#[test]
fn diff_does_not_let_one_noisy_token_hide_another_that_jumps() {
    let off = |row: usize, by: f32| {
        move |all: &mut Vec<f32>| all[32 * row..][..32].iter_mut().for_each(|y| *y *= by)
    };
    let noisy = || {
        let trace = Edited::open("llama", Precision::Bf16).keep(is_layer_output);
        trace.change("0/model.layers.0", off(3, 1.09)).change("0/model.layers.1", off(3, 1.12))
    };
    assert_eq!(diff(llama(), noisy(), None).verdict, Verdict::Pass);
    assert_eq!(
        diff(llama(), noisy().change("0/model.layers.1", off(8, 1.15)), None).verdict,
        Verdict::Inconclusive
    );
}

#[test]
fn diff_expects_other_experts_once_a_run_shows_coarse_rounding() {
    let open = || Edited::open("qwen3_moe", Precision::F32).keep(|tap| tap.ends_with(".mlp"));
    let rounded = open().change("0/model.layers.0.mlp", |all| {
        all.iter_mut().for_each(|y| *y = Precision::Bf16.round(*y) * 1.0001);
    });
    let rerouted = rounded.change("0/model.layers.1.mlp", |all| all[..32].iter_mut().for_each(|y| *y *= 1.6));
    assert_eq!(diff(open(), rerouted, None).verdict, Verdict::Inconclusive);
}
