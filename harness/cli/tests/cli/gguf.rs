//! GGUF models, against the traces that transformers recorded from the weights that they stand for.

use std::fs;

use serde_json::json;
use tempfile::tempdir;

use crate::program::{assert_refused, fixture, json, path_in};

fn gguf(file: &str) -> String {
    fixture(&format!("../gguf/{file}"))
}

#[test]
fn transformers_traces_pass_against_every_file() {
    let files = fs::read_dir(gguf("")).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let files = Vec::from_iter(files.filter(|file| file.ends_with(".gguf")));
    assert!(files.len() >= 12);
    for file in files {
        let name = file.split("-0").next().unwrap().trim_end_matches(".gguf");
        let report = json(&["verify", &gguf(&file), &gguf(&format!("{name}.trace.safetensors"))], 0);
        assert_eq!(report["runs"][0]["unjudged"], json!([]), "{file}");
        assert!(report["runs"][0]["judged"].as_u64().unwrap() >= 4 * 7, "{file}");
    }
}

#[test]
fn faults_in_rearranged_weights_are_located_and_named_on_any_backend() {
    for (file, tap) in [
        ("llama.gguf", "self_attn.k_proj"),
        ("qwen3next.gguf", "linear_attn.in_proj_qkvz"),
        ("qwen35.gguf", "linear_attn.in_proj_qkv"),
        ("qwen35moe.gguf", "linear_attn.out_proj"),
    ] {
        let report =
            json(&["check", &gguf(file), "--steps", "9,1", "--inject", &format!("scaled@0.{tap}")], 1);
        for run in report["runs"].as_array().unwrap().iter().filter(|run| run["verdict"] != "skipped") {
            let [fault] = &run["faults"].as_array().unwrap()[..] else { panic!("{file}: {run:#}") };
            assert_eq!(fault["tap"], format!("model.layers.0.{tap}"));
            assert_eq!(fault["causes"][0]["id"], "scaled");
        }
    }
}

#[test]
fn check_takes_a_chat_prompt() {
    let report = json(&["check", &gguf("llama.gguf"), "--backend", "cpu", "--chat", "--prompt", "Paris"], 0);
    assert_eq!(report["verdict"], "pass");
}

#[test]
fn a_damaged_file_gets_one_line() {
    let (folder, whole) = (tempdir().unwrap(), fs::read(gguf("qwen2.gguf")).unwrap());
    let absurd_count = [&whole[..8], &[0xFF; 8], &whole[16..]].concat();
    let path = path_in(&folder, "model.gguf");
    for (bytes, expected) in [
        (&whole[..0], "not a GGUF file"),
        (&whole[..300], "header is cut short"),
        (&whole[..whole.len() - 100], "cut short, inside or before tensor"),
        (&absurd_count, "damaged"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(&["check", &path], &["model.gguf", expected]);
        assert_refused(&["verify", &path, &gguf("qwen2.trace.safetensors")], &["model.gguf", expected]);
    }
}
