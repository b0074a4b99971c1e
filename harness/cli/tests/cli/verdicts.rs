//! Exit codes and the JSON contract.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, json, path_in, run};

const SHORT_CHECK: [&str; 5] = ["check", "--backend", "cpu", "--steps", "19,1x2"];

fn named<'a>(list: &'a Value, key: &str, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|each| each[key] == name).unwrap()
}

#[test]
fn a_right_backend_passes_with_0() {
    let report = json(&SHORT_CHECK, 0);
    assert_eq!((&report["verdict"], &report["steps"]), (&json!("pass"), &json!([19, 1, 1])));
    let [only] = &report["runs"].as_array().unwrap()[..] else { panic!("{report:#}") };
    // The embedding, four layers of 18 ops, the last norm and the head, in each step.
    let judged = 3 * (1 + 4 * 18 + 2);
    let expected =
        json!({"engine": "cpu", "verdict": "pass", "judged": judged, "unjudged": [], "faults": []});
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&only[key], value, "{key}");
    }
    let text = run(&SHORT_CHECK, 0);
    assert!(text.stdout.starts_with("PASS  cpu") && text.stderr.is_empty(), "{}{}", text.stdout, text.stderr);
}

#[test]
fn an_injected_fault_fails_with_1_and_is_located_and_explained() {
    for (cause, place, tap, op, position) in [
        ("rope-adjacent-pairs", "2", "model.layers.2.self_attn.q_rope", "rope", 1),
        ("dequant-nibble-order", "1.mlp.down_proj", "model.layers.1.mlp.down_proj", "matmul", 0),
        ("attention-window-ignored", "3", "model.layers.3.self_attn.o_proj:in", "attention", 16),
    ] {
        let injection = format!("{cause}@{place}");
        let arguments = [&SHORT_CHECK[..], &["--inject", &injection]].concat();
        let report = json(&arguments, 1);
        assert_eq!([&report["verdict"], &report["runs"][0]["verdict"]], ["fail", "fail"]);
        let [fault] = &report["runs"][0]["faults"].as_array().unwrap()[..] else { panic!("{report:#}") };
        let found = json!([fault["tap"], fault["op"], fault["step"], fault["position"]]);
        assert_eq!(found, json!([tap, op, 0, position]));
        assert!(named(&fault["causes"], "id", cause)["text"].is_string());
        let text = run(&arguments, 1).stdout;
        assert!(text.starts_with("FAIL  cpu") && text.contains(tap), "{text}");
    }
}

#[test]
fn an_allowed_rounding_and_the_precision_reach_the_report() {
    let flags = ["--activations", "bf16", "--allow", "tf32,int8-activations"];
    let report = json(&[&SHORT_CHECK[..], &flags].concat(), 0);
    assert_eq!(report["runs"][0]["precision"], "bf16");
    assert_eq!(report["runs"][0]["allow"], json!(["tf32", "int8-activations"]));
}

#[test]
fn verify_has_one_run() {
    let report = json(&["verify", &fixture("qwen3"), &fixture("qwen3/bf16.trace.safetensors")], 0);
    assert_eq!(report["runs"].as_array().unwrap().len(), 1);
    assert_eq!((&report["verdict"], &report["runs"][0]["unjudged"]), (&json!("pass"), &json!([])));
}

#[test]
fn a_trace_of_tokens_alone_is_inconclusive_with_3() {
    let folder = TempDir::new().unwrap();
    let (path, bytes) = (path_in(&folder, "tokens.safetensors"), [0, 1, 2].map(i32::to_le_bytes).concat());
    let integers = TensorView::new(Dtype::I32, vec![3], &bytes).unwrap();
    let tensors = [("0/tokens", &integers), ("0/positions", &integers)];
    safetensors::serialize_to_file(tensors, None, path.as_ref()).unwrap();
    let report = json(&["verify", "builtin", &path], 3);
    assert_eq!((&report["verdict"], &report["runs"][0]["judged"]), (&json!("inconclusive"), &json!(0)));
}

#[test]
fn backends_says_what_is_there_and_why_the_rest_is_not() {
    let listed = &json(&["backends"], 0)["backends"];
    let [cpu, wgpu, cuda] = ["cpu", "wgpu", "cuda"].map(|name| named(listed, "name", name));
    assert!(cpu["device"].is_string() && cpu["unavailable"].is_null());
    assert_ne!(wgpu["device"].is_string(), wgpu["unavailable"].is_string());
    let reason = cuda["unavailable"].as_str().unwrap();
    assert!(run(&["backends"], 0).stdout.contains(&format!("cuda    not available: {reason}")));
}

#[test]
fn a_missing_backend_is_skipped_unless_it_is_asked_for() {
    let report = json(&["check", "--steps", "2,1"], 0);
    let cuda = named(&report["runs"], "engine", "cuda");
    assert_eq!((&cuda["verdict"], &cuda["judged"]), (&json!("skipped"), &json!(0)));
    let reason = cuda["reason"].as_str().unwrap();
    assert_refused(&["check", "--backend", "cpu,cuda"], &["cuda backend is not available", reason]);
    assert_refused(&["check", "--backend", "rocm"], &["rocm", "cpu, wgpu, cuda"]);
    assert_refused(&["check", "--backend", "metal"], &["metal", "--kernel"]);
}

#[test]
fn a_required_backend_may_not_be_skipped() {
    let has_cuda = json(&["backends"], 0)["backends"]
        .as_array()
        .unwrap()
        .iter()
        .any(|each| each["name"] == "cuda" && each["unavailable"].is_null());
    for arguments in [&["check", "--steps", "2"][..], &["ops", "add"], &["bisect", "width", "--widths", "1"]]
    {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_layerdiff"));
        let ran = command.args(arguments).env("LAYERDIFF_REQUIRE", "cpu, cuda").output().unwrap();
        assert_eq!(ran.status.code(), Some(if has_cuda { 0 } else { 2 }), "{arguments:?}");
    }
}
