//! `ops`, saved cases, and cases for other programs.

use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::tempdir;

use crate::program::{assert_refused, fixture, json, path_in, run};

const PINNED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/cases/version-1.case");

fn first_fault(report: &Value) -> (&str, &str) {
    let fault = &report["runs"][0]["faults"][0];
    (fault["causes"][0]["id"].as_str().unwrap(), fault["case"].as_str().unwrap_or_default())
}

#[test]
fn trials_are_chosen_by_op_or_format_and_the_unsupported_never_pass() {
    assert_eq!(
        run(&["ops", "--list", "q4_k", "rope"], 0).stdout,
        "rope\nrope::batched\nembed::q4_k\nmatmul::q4_k\nexpert_matmul::q4_k\n"
    );
    let report = json(&["ops", "add,fused::gate", "--backend", "cpu"], 3);
    assert_eq!(report["runs"][0]["unsupported"][0], "fused::gate");
    run(&["ops", "fused", "--backend", "cpu"], 3);
    assert_refused(&["ops", "norm"], &["\"norm\"", "--list"]);
    assert_refused(&["ops", "add", "--backend", "cuda"], &["cuda"]);
    assert_refused(&["ops", "add", "--backend", "cpu", "--inject", "rope-reversed"], &["changes no case"]);
}

#[test]
fn a_model_gives_its_own_shapes() {
    for model in ["gemma4-mlx-4bit", "qwen3_next"] {
        let report = json(&["ops", "--model", &fixture(model), "--backend", "cpu"], 0);
        assert!(
            report["runs"][0]["trials"].as_array().unwrap().iter().all(|trial| trial["verdict"] == "pass")
        );
    }
}

#[test]
fn a_fault_of_check_is_replayed_without_the_model() {
    let (folder, model) = (tempdir().unwrap(), fixture("qwen3_next"));
    let save = path_in(&folder, "new folder");
    for (model, fault) in [
        ("builtin", "rope-adjacent-pairs@2"),
        ("builtin", "attention-cache-lost@0"),
        ("builtin", "dequant-bias-ignored@1.mlp.up_proj"),
        (&model, "expert-stride@0"),
        (&model, "delta-no-decay@0"),
    ] {
        let report = json(
            &["check", model, "--backend", "cpu", "--steps", "19,1,9", "--inject", fault, "--save", &save],
            1,
        );
        let (cause, case) = first_fault(&report);
        assert_eq!(report["runs"][0]["faults"][0]["reproduce"], format!("layerdiff ops --replay '{case}'"));
        assert!(fs::metadata(case).unwrap().len() < 100_000, "{case}");
        assert_eq!(first_fault(&json(&["ops", "--replay", case], 1)).0, cause);
        run(&["ops", "--replay", case, "--backend", "cpu"], 0);
    }
}

#[test]
fn a_fault_of_verify_is_saved_unless_that_is_refused_or_impossible() {
    let folder = tempdir().unwrap();
    let trace = path_in(&folder, "trace");
    run(&["record", "--steps", "19,1", "--inject", "norm-centred@1", "-o", &trace], 0);
    let report = json(&["verify", "builtin", &trace, "--save", &path_in(&folder, "cases")], 1);
    assert_eq!(first_fault(&json(&["ops", "--replay", first_fault(&report).1], 1)).0, "norm-centred");
    assert_eq!(first_fault(&json(&["verify", "builtin", &trace, "--no-save"], 1)).1, "");

    let case = first_fault(&report).1;
    fs::write(case, "someone's notes").unwrap();
    for save in [path_in(&folder, "cases"), trace.clone()] {
        assert!(run(&["verify", "builtin", &trace, "--save", &save], 1).stdout.contains("no case was saved"));
    }
    assert_eq!(fs::read_to_string(case).unwrap(), "someone's notes");
}

#[test]
fn a_case_of_format_version_1_replays() {
    assert_eq!(first_fault(&json(&["ops", "--replay", PINNED], 1)).0, "dequant-bias-ignored");
    run(&["ops", "--replay", PINNED, "--backend", "cpu"], 0);
}

#[test]
fn a_case_of_format_version_2_replays() {
    let case = fixture("../cases/version-2.case");
    assert!(run(&["ops", "--replay", &case], 1).stdout.contains("only in sequence 1"));
    run(&["ops", "--replay", &case, "--backend", "cpu"], 0);
}

/// The pinned case with other metadata, and no checksum to give that away.
fn edited(path: &str, key: &str, value: &str) {
    let bytes = fs::read(PINNED).unwrap();
    let mut metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
    metadata.remove("checksum");
    metadata.insert(key.to_owned(), value.to_owned());
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    safetensors::serialize_to_file(tensors, Some(metadata), path.as_ref()).unwrap();
}

#[test]
fn a_damaged_case_is_refused() {
    let (folder, mut bytes) = (tempdir().unwrap(), fs::read(PINNED).unwrap());
    let path = path_in(&folder, "damaged.case");
    let refused = |words: &[&str]| assert_refused(&["ops", "--replay", &path], &[&[&*path], words].concat());
    refused(&["cannot read"]);
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    refused(&["cut short"]);
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, &bytes).unwrap();
    refused(&["checksum"]);
    let huge = usize::MAX.to_string();
    for (key, value, words) in [
        ("layerdiff_case", "3", "upgrade"),
        ("op", "fft", "unknown to this version"),
        ("op", "add", "do not fit"),
        ("op", "matmul+", "stage.0"),
        ("weight.rows", &huge, "cannot be"),
        ("weight.group", "0", "not supported"),
        ("cached", &huge, "no row"),
        ("precision", "f8", "precision"),
    ] {
        edited(&path, key, value);
        refused(&[words]);
    }
    assert_refused(&["ops", "--replay", &fixture("qwen3/model.safetensors")], &["not a saved case"]);
}

/// Stands for a user's program: answers a case of `mul` with `compute` of its two inputs.
fn answer(case: &Path, compute: fn(f32, f32) -> f32, is_transposed: bool) {
    let bytes = fs::read(case).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let [a, b] = ["input.0", "input.1"].map(|name| file.tensor(name).unwrap());
    let values =
        |x: &TensorView| Vec::from_iter(x.data().as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)));
    let data =
        Vec::from_iter(values(&a).into_iter().zip(values(&b)).flat_map(|(a, b)| compute(a, b).to_le_bytes()));
    let shape = if is_transposed { vec![a.shape()[1], a.shape()[0]] } else { a.shape().to_vec() };
    let output = TensorView::new(Dtype::F32, shape, &data).unwrap();
    safetensors::serialize_to_file([("output", output)], None, &case.with_extension("out")).unwrap();
}

#[test]
fn another_programs_outputs_pass_only_when_all_are_there_and_right() {
    let folder = tempdir().unwrap();
    let cases = path_in(&folder, "");
    let judge = ["ops", "--judge", &cases];
    assert_refused(&judge, &["holds no cases"]);
    let emit = || {
        let written = json(&["ops", "mul", "--activations", "f32", "--emit", &cases], 0);
        Vec::from_iter(
            written["cases"]
                .as_array()
                .unwrap()
                .iter()
                .map(|path| Path::new(path.as_str().unwrap()).to_owned()),
        )
    };
    let paths = emit();
    run(&judge, 3);
    paths[1..].iter().for_each(|case| answer(case, |a, b| a * b, false));
    assert!(run(&judge, 3).stdout.contains("1 of"));
    answer(&paths[0], |a, b| a * b, true);
    assert_refused(&judge, &[".out", "shape"]);
    answer(&paths[0], |a, b| a * b, false);
    assert_eq!(json(&judge, 0)["runs"][0]["judged"], paths.len());

    // The same cases again, whose outputs are now from an earlier run of the program.
    assert_eq!(emit(), paths);
    run(&judge, 3);
    paths.iter().for_each(|case| answer(case, |a, b| 1.02 * a * b, false));
    assert_eq!(first_fault(&json(&judge, 1)).0, "scaled");
}

#[test]
fn deleted_cases_are_counted_and_a_remnant_does_not_pass() {
    let folder = tempdir().unwrap();
    let (cases, manifest) = (path_in(&folder, ""), path_in(&folder, "emitted.json"));
    let judge = ["ops", "--judge", &cases];
    let emit = ["ops", "mul", "--activations", "f32", "--cases", "0", "--emit", &cases];
    let written = json(&emit, 0);
    let paths = written["cases"].as_array().unwrap().iter().map(|path| Path::new(path.as_str().unwrap()));
    let mut paths = Vec::from_iter(paths);
    paths.iter().for_each(|case| answer(case, |a, b| a * b, false));
    paths.sort_by_key(|path| fs::metadata(path).unwrap().len());
    let first_line = |code| run(&judge, code).stdout.lines().next().unwrap().to_owned();

    fs::remove_file(paths.remove(1)).unwrap();
    assert!(first_line(0).contains("1 deleted"));
    paths[1..].iter().for_each(|case| fs::remove_file(case).unwrap());
    assert_eq!(json(&judge, 3)["runs"][0]["trials"][0]["deleted"], paths.len());
    assert!(first_line(3).contains(&format!("{} deleted", paths.len())));

    // An earlier version wrote no list.
    fs::remove_file(&manifest).unwrap();
    assert!(run(&judge, 0).stdout.contains("not counted"));
    fs::write(&manifest, "someone's notes").unwrap();
    assert_refused(&emit, &["emitted.json", "move it away"]);
    assert_eq!(fs::read_to_string(manifest).unwrap(), "someone's notes");
}

#[test]
fn a_shape_is_run_or_refused_with_a_remedy() {
    let shaped = |trial, shape| ["ops", trial, "--shape", shape, "--backend", "cpu"];
    let planted = ["--inject", "dequant-bias-ignored", "--fail-fast"];
    let report = run(&[&shaped("matmul::affine4", "inputs=96,outputs=5,tokens=7")[..], &planted].concat(), 1);
    assert!(report.stdout.contains("7 tokens of 96 values, 5 by 96"), "{}", report.stdout);
    assert_eq!(json(&["ops", "add", "--list"], 0)["sizes"]["add"], serde_json::json!(["width", "tokens"]));
    for (trial, shape, words) in [
        ("matmul::q4_0", "k=64", "matmul has inputs, outputs, tokens"),
        ("matmul::q4_0", "inputs=100", "inputs=128"),
        ("matmul::q4_0", "outputs=0", "outputs=1"),
        ("matmul::q4_0", "inputs", "NAME=NUMBER"),
        ("matmul::q4_0", "inputs=-1", "whole number"),
        ("matmul::q4_0", "inputs=32,inputs=64", "twice"),
        ("matmul::q4_0", "inputs=16777216,outputs=16777216", "too large"),
        ("attention", "tokens=1000000", "too large"),
        ("attention", "tokens=9,keys=3", "keys=9"),
        ("rope", "head_dim=64,rotary_dim=128", "rotary_dim=64"),
        ("rope,add", "width=8", "no shape is for rope"),
    ] {
        assert_refused(&shaped(trial, shape), &[words]);
    }
}

#[test]
fn a_case_with_several_sequences_is_saved_and_replayed() {
    let folder = tempdir().unwrap();
    let save = path_in(&folder, "cases");
    let arguments =
        ["ops", "attention::paged", "--backend", "cpu", "--inject", "attention-cache-lost", "--save", &save];
    let report = json(&arguments, 1);
    let case = first_fault(&report).1;
    assert!(String::from_utf8_lossy(&fs::read(case).unwrap()).contains("\"layerdiff_case\":\"2\""));
    assert!(run(&["ops", "--replay", case, "--backend", "cpu"], 0).stdout.contains("attention (paged)"));
}
