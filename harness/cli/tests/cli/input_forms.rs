//! Input as people bring it gives what the clean form gives, or a message that names the cause.

use std::fs;

use safetensors::Dtype;
use serde_json::Value;
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, json, path_in, run};
use crate::tensors::{Tensor, load, save};

const HEAD: usize = 16;

fn checked(model: &str, input: &[&str]) -> Value {
    let mut report = json(&[&["check", model, "--backend", "cpu"], input].concat(), 0);
    report["model"].take();
    report
}

#[test]
fn token_ids_come_in_any_list_or_in_a_file() {
    let (folder, clean) = (TempDir::new().unwrap(), checked("builtin", &["--tokens", "5,6,70"]));
    let path = path_in(&folder, "my ids.json");
    fs::write(&path, "\u{FEFF}[\r\n  5,\r\n  6,\r\n  70\r\n]\r\n").unwrap();
    for list in ["5 6 70", "[[5, 6, 70]]", "(5, 6, 70,)", &format!("@{path}")] {
        assert_eq!(checked("builtin", &["--tokens", list]), clean, "{list}");
    }
    for (list, cause) in
        [("[[5, 6], [7, 8]]", "one sequence"), (&path[..], "or @FILE"), ("@nowhere", "nowhere")]
    {
        let stderr = run(&["check", "--tokens", list], 2).stderr;
        assert!(stderr.contains(cause), "{stderr}");
    }
}

#[test]
fn a_prompt_file_gives_the_ids_of_its_text() {
    let (folder, model) = (TempDir::new().unwrap(), fixture("qwen3"));
    let path = path_in(&folder, "my prompt.txt");
    for chat in [&[][..], &["--chat"]] {
        let clean = checked(&model, &[&["--prompt", "in\nParis"], chat].concat());
        for text in ["in\nParis", "in\nParis\n", "\u{FEFF}in\nParis\r\n"] {
            fs::write(&path, text).unwrap();
            assert_eq!(checked(&model, &[&["--prompt-file", &path], chat].concat()), clean, "{text:?}");
        }
    }
    fs::write(&path, b"\xFF\xFEi\0n\0").unwrap();
    assert!(run(&["check", &model, "--prompt-file", &path], 2).stderr.contains("not UTF-8"));
}

#[cfg(unix)]
#[test]
fn a_snapshot_of_the_hub_cache_is_read_through_its_links() {
    let cache = TempDir::new().unwrap();
    let [blobs, snapshot] =
        ["my models/blobs", "my models/snapshots/0a1b"].map(|part| cache.path().join(part));
    [&blobs, &snapshot].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    let files =
        [fixture("llama"), fixture("../gguf")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    for (hash, file) in files.map(Result::unwrap).enumerate() {
        fs::copy(file.path(), blobs.join(hash.to_string())).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{hash}"), snapshot.join(file.file_name())).unwrap();
    }
    let linked = |file: &str| snapshot.join(file).to_str().unwrap().to_owned();
    let (prompt, shard) = (["--prompt", "in Paris", "--chat"], "mistral-00002-of-00003.gguf");
    for model in ["", "config.json", "model-00002-of-00003.safetensors"] {
        assert_eq!(checked(&linked(model), &prompt), checked(&fixture("llama"), &prompt), "{model}");
    }
    run(&["verify", &linked(shard), &linked("mistral.trace.safetensors")], 0);
}

/// The fixture's trace, with `change` made to each tensor.
fn changed(folder: &TempDir, change: impl Fn(&mut Tensor)) -> String {
    let (mut tensors, path) =
        (load(&fixture("qwen3/f32.trace.safetensors")), path_in(folder, "my trace.safetensors"));
    tensors.iter_mut().for_each(change);
    save(&path, &tensors, "mine");
    path
}

fn has_heads(key: &str) -> bool {
    ["_rope", "q_norm", "k_norm", "q_proj", "v_proj", "o_proj:in"].iter().any(|end| key.ends_with(end))
}

fn split_heads((key, _, shape, _): &mut Tensor) {
    if has_heads(key) {
        *shape = vec![1, shape[0], shape[1] / HEAD, HEAD];
    }
}

fn heads_first(tensor: &mut Tensor) {
    split_heads(tensor);
    let (_, _, shape, bytes) = tensor;
    if let [1, tokens, heads, HEAD] = shape[..] {
        let runs = Vec::from_iter(bytes.chunks(4 * HEAD));
        *bytes =
            (0..tokens * heads).flat_map(|run| runs[run % tokens * heads + run / tokens]).copied().collect();
        shape.swap(1, 2);
    }
}

fn narrow_ids((_, dtype, _, bytes): &mut Tensor) {
    if *dtype == Dtype::I64 {
        (*dtype, *bytes) = (Dtype::U32, bytes.chunks(8).flat_map(|id| &id[..4]).copied().collect());
    }
}

fn wide_floats((_, dtype, _, bytes): &mut Tensor) {
    if *dtype == Dtype::F32 {
        let values = bytes.as_chunks().0.iter().map(|&value| f64::from(f32::from_le_bytes(value)));
        (*dtype, *bytes) = (Dtype::F64, values.flat_map(f64::to_le_bytes).collect());
    }
}

#[test]
fn a_batch_axis_split_heads_narrow_ids_and_f64_change_nothing() {
    let (folder, model, original) =
        (TempDir::new().unwrap(), fixture("qwen3"), fixture("qwen3/f32.trace.safetensors"));
    let reports = |change: fn(&mut Tensor)| {
        let trace = changed(&folder, change);
        [json(&["verify", &model, &trace], 0), json(&["diff", &original, &trace], 0)]
    };
    let clean = reports(|_| {});
    let changes: [fn(&mut Tensor); 5] =
        [|tensor| tensor.2.insert(0, 1), split_heads, heads_first, narrow_ids, wide_floats];
    for (index, change) in changes.into_iter().enumerate() {
        assert!(reports(change) == clean, "change {index}");
    }
}

#[test]
fn an_order_of_heads_that_no_step_shows_is_not_guessed() {
    const QUERY_HEADS: usize = 4;
    let (folder, model) = (TempDir::new().unwrap(), fixture("qwen3"));
    let path = path_in(&folder, "square.safetensors");
    run(&["record", &model, "--steps", &QUERY_HEADS.to_string(), "-o", &path], 0);
    let mut tensors = load(&path);
    tensors.iter_mut().for_each(heads_first);
    save(&path, &tensors, "mine");
    let unjudged = json(&["verify", &model, &path], 3)["runs"][0]["unjudged"].to_string();
    assert!(unjudged.contains("0.self_attn.q_rope") && !unjudged.contains("k_rope"), "{unjudged}");
    assert!(json(&["verify", &model, &path], 3).to_string().contains("as many tokens as"));
}

#[test]
fn a_batch_of_two_is_named() {
    let folder = TempDir::new().unwrap();
    for doubled in ["0/tokens", "0/model.layers.1"] {
        let trace = changed(&folder, |(key, _, shape, bytes)| {
            if key == doubled {
                shape.insert(0, 2);
                bytes.extend_from_within(..);
            }
        });
        assert_refused(
            &["verify", &fixture("qwen3"), &trace],
            &[doubled, "[2, 13", "sequences of a batch one after another"],
        );
    }
}
