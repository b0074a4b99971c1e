//! `record`, and through it the tokens that a run is fed.

use std::fs;

use layerdiff::Trace;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, json, path_in, run};

/// Records to a file in `folder`.
fn record(folder: &TempDir, arguments: &[&str]) -> Trace {
    let path = path_in(folder, "trace.safetensors");
    run(&[&["record", "-o", &path], arguments].concat(), 0);
    Trace::open(path.as_ref()).unwrap()
}

fn tokens(trace: &Trace) -> Vec<u32> {
    trace.schedule().joined().steps.remove(0).tokens
}

#[test]
fn prompts_and_chats_get_the_ids_that_transformers_gives() {
    let folder = TempDir::new().unwrap();
    for model in ["llama", "qwen3"].map(fixture) {
        let cases: Value = serde_json::from_slice(&fs::read(format!("{model}/ids.json")).unwrap()).unwrap();
        let arguments = [&model, "--prompt", cases[0]["text"].as_str().unwrap(), "--chat"];
        assert_eq!(json!(tokens(&record(&folder, &arguments[..3]))), cases[0]["ids"]);
        assert_eq!(json!(tokens(&record(&folder, &arguments))), cases[0]["chat_ids"]);
    }
}

#[test]
fn generate_feeds_the_most_likely_tokens_one_a_step() {
    let input = ["--tokens", "5,6,7", "--steps", "3", "--generate", "4"];
    let report = json(&[&["check", "--backend", "cpu"], &input[..]].concat(), 0);
    assert_eq!(report["steps"], json!([3, 1, 1, 1, 1]));

    let folder = TempDir::new().unwrap();
    let trace = record(&folder, &input);
    let vocabulary = layerdiff::Model::builtin().graph().vocabulary;
    let (fed, logits) = (tokens(&trace), trace.read("logits", vocabulary).unwrap().unwrap().values);
    assert_eq!((&fed[..3], fed.len()), (&[5, 6, 7][..], 7));
    for (position, &token) in fed.iter().enumerate().skip(3) {
        let before = logits.row(position - 1);
        assert!(before.iter().all(|&logit| logit <= before[token as usize]), "position {position}");
    }
}

#[test]
fn verify_finds_the_fault_in_a_recording() {
    let folder = TempDir::new().unwrap();
    let trace = record(&folder, &["--steps", "9,1", "--inject", "residual-dropped@0"]);
    let report = json(&["verify", "builtin", trace.path().to_str().unwrap()], 1);
    assert_eq!(report["runs"][0]["faults"][0]["causes"][0]["id"], "residual-dropped");
}

#[test]
fn a_failed_recording_leaves_no_file_and_spares_an_old_one() {
    let folder = TempDir::new().unwrap();
    let path = path_in(&folder, "trace.safetensors");
    // Layer 2 has no window to ignore, which shows only after the layers before it have been written.
    let arguments = ["record", "-o", &path, "--steps", "19,1", "--inject", "attention-window-ignored@2"];
    let files = || folder.path().read_dir().unwrap().count();

    assert_refused(&arguments, &["cannot inject"]);
    assert_eq!(files(), 0);

    fs::write(&path, "an older trace").unwrap();
    assert_refused(&arguments, &["cannot inject"]);
    assert_eq!((files(), fs::read_to_string(&path).unwrap().as_str()), (1, "an older trace"));
}

#[test]
fn an_output_in_a_missing_folder_is_refused() {
    let folder = TempDir::new().unwrap();
    let path = path_in(&folder, "missing/trace.safetensors");
    assert_refused(&["record", "--steps", "2", "-o", &path], &[&path]);
}

#[test]
fn a_trace_of_format_version_1_still_opens_whole() {
    let trace = crate::program::fixture("../traces/version-1.safetensors");
    let run = &crate::program::json(&["verify", "builtin", &trace], 0)["runs"][0];
    // The built-in model has 75 ops, and the trace two steps.
    assert_eq!((run["judged"].as_u64(), run["unjudged"].as_array().map(Vec::len)), (Some(150), Some(0)));
    assert_eq!((run["precision"].as_str(), run["allow"][0].as_str()), (Some("bf16"), Some("tf32")));
}

#[test]
fn a_trace_of_format_version_2_still_opens_whole() {
    let [model, trace] = ["llama", "../traces/version-2.safetensors"].map(crate::program::fixture);
    let report = crate::program::json(&["verify", &model, &trace], 0);
    let run = &report["runs"][0];
    // Two beams of prompts with 3 and 2 tokens each get one more. Each of 2 steps has 5 taps in 2 layers, and the logits.
    assert_eq!((report["tokens"].as_u64(), run["judged"].as_u64()), (Some(14), Some(22)));
    assert_eq!(run["unjudged"].as_array().map(Vec::len), Some(0));
}
