//! Bad input gets one clear line and exit code 2.

use std::fs;

use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, path_in, run};

const WEIGHTS: &str = "model.safetensors";

#[track_caller]
fn assert_check_refuses(arguments: &[&str], words: &[&str]) {
    assert_refused(&[&["check", "--backend", "cpu"], arguments].concat(), words);
}

/// Checks a copy of the Qwen3 fixture in which `edit` has changed `file`.
#[track_caller]
fn assert_edit_refused(file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>, words: &[&str]) {
    let copy = TempDir::new().unwrap();
    for each in ["config.json", WEIGHTS] {
        fs::copy(fixture(&format!("qwen3/{each}")), path_in(&copy, each)).unwrap();
    }
    let path = path_in(&copy, file);
    fs::write(&path, edit(fs::read(&path).unwrap())).unwrap();
    assert_check_refuses(&[copy.path().to_str().unwrap()], words);
}

fn replacing(old: &str, new: &str) -> impl FnOnce(Vec<u8>) -> Vec<u8> {
    move |bytes| String::from_utf8(bytes).unwrap().replace(old, new).into_bytes()
}

#[test]
fn a_truncated_checkpoint() {
    let lengths: [fn(usize) -> usize; 3] = [|_| 0, |_| 100, |whole| whole - 1];
    for length in lengths {
        assert_edit_refused(WEIGHTS, |bytes| bytes[..length(bytes.len())].to_vec(), &[WEIGHTS, "cut short"]);
    }
}

#[test]
fn a_missing_tensor() {
    let missing = "model.layers.1.mlp.up_proj.weight";
    let without = |bytes: Vec<u8>| {
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        safetensors::serialize(tensors.into_iter().filter(|(name, _)| name != missing), None).unwrap()
    };
    assert_edit_refused(WEIGHTS, without, &["has no tensor", missing]);
}

#[test]
fn an_unknown_family() {
    assert_edit_refused(
        "config.json",
        replacing("\"qwen3\"", "\"mamba\""),
        &["model_type", "mamba", "python -m layerdiff.graph"],
    );
}

#[test]
fn an_unknown_rope_type() {
    assert_edit_refused(
        "config.json",
        replacing("\"default\"", "\"spiral\""),
        &["rope_type", "spiral", "yarn"],
    );
}

#[test]
fn a_token_past_the_vocabulary() {
    assert_check_refuses(&[&fixture("qwen3"), "--tokens", "319,320"], &["token 320", "vocabulary of 320"]);
}

#[test]
fn an_empty_prompt() {
    // Llama's tokenizer and any chat template would make tokens out of nothing.
    for input in [&["--prompt", ""][..], &["--prompt", "", "--chat"], &["--tokens", ""]] {
        assert_check_refuses(&[&[fixture("llama").as_str()], input].concat(), &["no tokens"]);
    }
}

#[test]
fn a_prompt_without_a_tokenizer() {
    assert_check_refuses(&["--prompt", "Hello"], &["tokenizer.json", "--tokens"]);
}

#[test]
fn steps_that_do_not_fit_the_tokens() {
    assert_check_refuses(&["--tokens", "1,2,3", "--steps", "2,2"], &["add up to 4", "has 3"]);
}

#[test]
fn a_fault_in_a_layer_that_is_not_there() {
    assert_check_refuses(&["--inject", "rope-adjacent-pairs@4"], &["4 layers"]);
}

#[test]
fn a_missing_model_or_trace() {
    let folder = TempDir::new().unwrap();
    let missing = path_in(&folder, "missing");
    assert_check_refuses(&[&missing], &[&missing]);
    assert_refused(&["verify", "builtin", &missing], &[&missing]);
}

#[test]
fn a_trace_of_another_model() {
    let trace = fixture("qwen3/f32.trace.safetensors");
    assert_refused(&["verify", "builtin", &trace], &[&trace]);
}

#[test]
fn a_value_that_a_flag_cannot_take() {
    for [flag, value] in [["--inject", "nonsense@1"], ["--activations", "f8"], ["--steps", "0"]] {
        let stderr = run(&["check", flag, value], 2).stderr;
        assert!(
            stderr.lines().next().is_some_and(|line| line.contains(flag) && line.contains(value)),
            "{stderr}"
        );
    }
}
