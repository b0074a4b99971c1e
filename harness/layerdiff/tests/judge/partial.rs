//! Traces that lack taps, rows or whole layers, and traces of something else.

use layerdiff::{Check, Cpu, Input, Model, Precision, Trace, Verdict, Verify};
use layerdiff_model::TensorFile;

use crate::edited::{Edited, causes, is_layer_output, taps, tensor};

const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

#[test]
fn any_subset_of_a_healthy_trace_passes() {
    let mut rng = fastrand::Rng::with_seed(7);
    for family in FAMILIES {
        for precision in [Precision::F32, Precision::Bf16] {
            let open = || Edited::open(family, precision);
            let mut subsets = vec![open().keep(is_layer_output), open().keep(|tap| tap == "logits")];
            subsets.push(open().keep(|tap| tap.starts_with("model.layers.1")));
            for share in [0.1, 0.3, 0.6] {
                // Each step keeps other taps.
                let mut trace = open();
                trace.file.tensors.retain(|key, _| !key.contains('.') || rng.f64() < share);
                subsets.push(trace);
            }
            for trace in subsets {
                let run = trace.run();
                assert_eq!(
                    (run.verdict, run.unjudged.len()),
                    (Verdict::Pass, 0),
                    "{family} {precision}: {run:#?}"
                );
            }
        }
    }
}

#[test]
fn a_single_row_is_the_last_tokens() {
    let last_row = |values: &mut Vec<f32>| drop(values.drain(..values.len() / 13 * 12));
    let trace = || {
        Edited::open("llama", Precision::F32).keep(|tap| tap != "lm_head" && !tap.starts_with("model.norm"))
    };
    assert_eq!(trace().change("0/logits", last_row).run().verdict, Verdict::Pass);
    let run = trace().change("0/logits", |values| values.truncate(values.len() / 13)).run();
    assert_eq!((taps(&run), run.faults[0].position), (vec!["logits"], 12));
}

/// A trace of the built-in model with a planted fault.
fn recorded(injection: Option<&str>, precision: Precision) -> Edited {
    let (model, file) = (Model::builtin(), tempfile::NamedTempFile::new().unwrap());
    let schedule =
        Input { steps: Some("19,1,1,5".parse().unwrap()), ..Input::default() }.schedule(&model).unwrap();
    let check = Check::new(&model).schedule(schedule).activations(precision);
    injection
        .iter()
        .fold(check, |check, fault| check.inject(fault.parse().unwrap()))
        .record(Cpu, file.path())
        .unwrap();
    Edited { file: TensorFile::open(file.path()).unwrap(), model }
}

#[test]
fn layer_outputs_alone_give_the_layer_the_cause_and_the_taps_to_add() {
    for precision in Precision::ALL {
        let run = recorded(Some("attention-gqa-modulo@2"), precision).keep(is_layer_output).run();
        assert_eq!((taps(&run), causes(&run)), (vec!["model.layers.2"], vec!["attention-gqa-modulo"]));
        assert!(run.faults[0].missing_taps.iter().any(|tap| tap == "model.layers.2.self_attn.o_proj:in"));
    }
}

#[test]
fn logits_alone_ask_for_layer_outputs() {
    let run = recorded(Some("rope-reversed@2"), Precision::F16).keep(|tap| tap == "logits").run();
    assert_eq!(taps(&run), ["logits"]);
    assert!((0..4).all(|layer| run.faults[0].missing_taps.contains(&format!("model.layers.{layer}"))));
}

#[test]
fn taps_that_read_a_faulty_unrecorded_tensor_are_not_blamed() {
    let run = recorded(Some("residual-dropped@1"), Precision::F32).keep(|tap| tap.ends_with("q_proj")).run();
    assert_eq!(taps(&run), ["model.layers.2.self_attn.q_proj"]);
    assert_eq!(run.unjudged, ["model.layers.3.self_attn.q_proj"]);
}

#[test]
fn rounding_that_the_taps_hide_is_named_and_can_be_stated() {
    let hidden = || {
        let mut trace = recorded(None, Precision::Bf16).keep(is_layer_output);
        for key in Vec::from_iter(trace.file.tensors.keys().filter(|key| key.contains("layers")).cloned()) {
            // As from an engine that keeps only its residual stream in f32.
            let values: Vec<f32> = trace.values(&key).iter().map(|value| value * 1.000_001).collect();
            let width = trace.file.tensors[&key].shape[1];
            trace.file.tensors.insert(key, tensor(&values, width, Precision::F32));
        }
        trace
    };
    let run = hidden().run();
    assert_eq!((run.verdict, &*run.doubts[0].causes[0].id), (Verdict::Inconclusive, "undeclared-bf16"));
    hidden().verify_with(|verify| verify.activations(Precision::Bf16)).unwrap().assert_passed();
}

#[test]
fn what_proves_nothing_does_not_pass() {
    let open = || Edited::open("llama", Precision::F32);
    assert_eq!(open().keep(|_| false).run().verdict, Verdict::Inconclusive);
    assert_eq!(open().keep(|tap| tap == "model.embed_tokens").run().verdict, Verdict::Inconclusive);

    let mut foreign = open().keep(|_| false);
    foreign.file.tensors.insert("0/blk.0.out".to_owned(), tensor(&[1.0; 13], 1, Precision::F32));
    let run = foreign.run();
    assert_eq!((run.verdict, run.unjudged), (Verdict::Inconclusive, vec!["blk.0.out".to_owned()]));
}

#[test]
fn attention_is_not_judged_without_the_earlier_positions() {
    let mut trace = Edited::open("llama", Precision::F32);
    let last_step =
        |(key, tensor): (&String, &_)| Some((format!("0/{}", key.strip_prefix("3/")?), Clone::clone(tensor)));
    trace.file.tensors = trace.file.tensors.iter().filter_map(last_step).collect();
    let run = trace.run();
    assert!(run.verdict == Verdict::Inconclusive && run.reason.unwrap().contains("from position 0"));
    assert_eq!(run.unjudged, ["model.layers.0.self_attn.o_proj:in", "model.layers.1.self_attn.o_proj:in"]);
}

#[test]
fn short_inputs_say_what_they_cannot_expose() {
    let (model, file) = (Model::builtin(), tempfile::NamedTempFile::new().unwrap());
    let schedule = Input { tokens: Some("5".parse().unwrap()), ..Input::default() }.schedule(&model).unwrap();
    Check::new(&model).schedule(schedule).record(Cpu, file.path()).unwrap();
    let report = Verify::new(&model).run(&Trace::open(file.path()).unwrap()).unwrap();
    assert!(report.verdict == Verdict::Inconclusive && report.to_string().contains("only position 0"));
    assert!(report.warnings[1].contains("window of 16"), "{report}");
}

#[test]
fn a_trace_of_other_weights_is_refused() {
    let (folder, source) = (tempfile::tempdir().unwrap(), crate::edited::fixture("qwen3"));
    std::fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
    let mut bytes = std::fs::read(source.join("model.safetensors")).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    // A fine-tune: every bf16 weight moves by a few ulps.
    bytes[data..]
        .iter_mut()
        .step_by(2)
        .enumerate()
        .for_each(|(index, byte)| *byte ^= (index * index % 7) as u8);
    std::fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    let model = Model::open(folder.path().to_str().unwrap()).unwrap();
    let error =
        Edited { model, ..Edited::open("qwen3", Precision::F32) }.verify_with(|verify| verify).unwrap_err();
    assert!(error.to_string().contains("does not belong to"), "{error}");
}

#[test]
fn ranges_of_layers_add_up_to_the_whole() {
    let run = |layers: &str, keep: fn(&str) -> bool| {
        let trace = recorded(Some("rope-reversed@2"), Precision::F32).keep(keep);
        trace
            .verify_with(|verify| verify.layers(layers.parse().unwrap()))
            .map(|mut report| report.runs.remove(0))
    };
    for keep in [|_: &str| true, is_layer_output] {
        let [whole, first, second, rest] =
            ["..", "..2", "2..3", "3..99"].map(|layers| run(layers, keep).unwrap());
        assert_eq!(first.judged + second.judged + rest.judged, whole.judged);
        assert_eq!(
            (first.verdict, rest.verdict, taps(&second)),
            (Verdict::Pass, Verdict::Pass, taps(&whole))
        );
    }
    assert!(run("4..", is_layer_output).unwrap_err().to_string().contains("a model with 4 layers"));
}

#[test]
fn rows_under_a_second_name_are_judged() {
    let mut trace = Edited::open("llama", Precision::F32);
    trace
        .file
        .tensors
        .retain(|key, _| key != "1/logits" && (key == "1/lm_head" || !key.ends_with("lm_head")));
    let run = trace.change("1/lm_head", |values| values.fill(7.0)).run();
    assert_eq!((taps(&run), run.faults[0].step), (vec!["logits"], 1));
}

#[test]
fn a_widened_cast_of_an_input_is_no_wrong_input() {
    for keeps_copies in [true, false] {
        let mut trace =
            Edited::open("llama", Precision::Bf16).keep(|tap| keeps_copies || !tap.starts_with("lm_head:"));
        trace.file.tensors.retain(|key, _| !key.ends_with("/model"));
        // The norm's output in f32, which rounds to what the head read.
        let finer: Vec<f32> = trace.values("3/model.norm").iter().map(|value| value * 1.001).collect();
        let width = finer.len() / 3;
        trace.file.tensors.insert("3/model.norm".to_owned(), tensor(&finer, width, Precision::F32));
        for key in Vec::from_iter(
            trace
                .file
                .tensors
                .keys()
                .filter(|key| key.contains("lm_head:in") || key.ends_with("/model.norm"))
                .cloned(),
        ) {
            trace.file.tensors.insert(key.clone(), tensor(&trace.values(&key), width, Precision::F32));
        }
        let run = trace.run();
        assert_eq!(run.verdict, Verdict::Pass, "{:#?}", run.faults);
    }
}

#[test]
fn nan_that_is_not_judged_does_not_pass() {
    let mut trace = Edited::open("llama", Precision::F32);
    trace.file.tensors.insert("0/scratch".to_owned(), tensor(&[f32::NAN; 13], 1, Precision::F32));
    assert_eq!(trace.run().verdict, Verdict::Inconclusive);
}

#[test]
fn a_trace_never_replaces_a_checkpoint() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(crate::edited::fixture("qwen3").join("model.safetensors"), file.path()).unwrap();
    let error = Check::new(&Model::builtin()).record(Cpu, file.path()).unwrap_err();
    assert!(error.to_string().contains("may be a checkpoint"), "{error}");
}
