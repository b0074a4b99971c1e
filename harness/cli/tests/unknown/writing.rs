//! `layerdiff graph`, and the commands that take its file.

use std::fs;

use tempfile::TempDir;

use crate::fixture::{TRACE, Unknown};
use crate::program::{assert_refused, fixture, json, path_in, run};

#[test]
fn every_built_in_family_gives_the_same_results_from_its_file() {
    let folder = TempDir::new().unwrap();
    let [graph, built, read] = ["graph.json", "built", "read"].map(|name| path_in(&folder, name));
    let models = Vec::from_iter(fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path()));
    assert!(models.len() > 20);
    for path in models {
        let model = path.to_str().unwrap();
        if layerdiff::Model::open(model).is_err_and(|error| error.is_unknown_family()) {
            continue;
        }
        run(&["graph", model, "-o", &graph], 0);
        let record = ["record", model, "--steps", "5,1,2", "-o"];
        run(&[&record[..], &[&built]].concat(), 0);
        run(&[&record[..], &[&read, "--graph", &graph]].concat(), 0);
        let values = |path: &str| {
            let tensors = layerdiff_model::TensorFile::open(path.as_ref()).unwrap().tensors;
            Vec::from_iter(tensors.into_iter().map(|(name, tensor)| (name, tensor.bytes.to_vec())))
        };
        assert!(values(&built) == values(&read), "{model}");

        let files = fs::read_dir(model).unwrap().map(|entry| entry.unwrap().path());
        let trace =
            files.filter(|file| file.to_str().unwrap().ends_with(".trace.safetensors")).min().unwrap();
        let verify = ["verify", model, trace.to_str().unwrap(), "--no-save", "--json"];
        let stdout =
            |options: &[&str]| crate::program::command(&[&verify, options].concat()).output().unwrap().stdout;
        let report = String::from_utf8(stdout(&[])).unwrap();
        assert!(
            report.contains("\"verdict\"") && report.as_bytes() == stdout(&["--graph", &graph]),
            "{model}"
        );
    }
}

#[test]
fn the_file_holds_no_weights() {
    let unknown = Unknown::new("gemma4", TRACE);
    unknown.edit_weights(|file| {
        crate::fixture::alter(&mut file.tensors, "1.layer_scalar", |scalar| 2.0 * scalar)
    });
    assert_eq!(crate::fixture::faults(&unknown.verify(1)), ["model.language_model.layers.1"]);
}

#[test]
fn every_command_takes_it() {
    let Unknown { model, graph, folder, .. } = &Unknown::new("qwen3_moe", TRACE);
    let with_graph = |arguments: &[&str], code| json(&[arguments, &["--graph", graph]].concat(), code);
    with_graph(&["check", model, "--backend", "cpu", "--steps", "5,1"], 0);
    let planted =
        ["check", model, "--backend", "cpu", "--steps", "5,1", "--no-save", "--inject", "rope-reversed@1"];
    assert_eq!(with_graph(&planted, 1)["runs"][0]["faults"][0]["tap"], "model.layers.1.self_attn.q_rope");
    with_graph(&["bisect", "width", model, "--backend", "cpu", "--widths", "1,2", "--tokens", "1,2,3"], 0);
    with_graph(&["bench", model, "--backend", "cpu", "--prefill", "2", "--decode", "1", "--runs", "1"], 0);
    assert!(
        with_graph(&["ops", "--model", model, "--list"], 0)["trials"].to_string().contains("expert_matmul")
    );
    with_graph(&["weights", model], 0);
    with_graph(&["weights", model, model], 0);
    with_graph(&["weights", model, "--export", &path_in(folder, "f32.safetensors")], 0);
    assert!(run(&["ops", "--graph", graph], 2).stderr.contains("--model"));
    assert!(run(&["check", "--graph", graph], 2).stderr.contains("MODEL"));
}

#[test]
fn it_replaces_no_input_and_needs_a_safetensors_checkpoint() {
    let unknown = Unknown::new("qwen3", TRACE);
    let (model, graph) = (&*unknown.model, &*unknown.graph);
    assert_refused(&["record", model, "--graph", graph, "-o", graph], &[graph]);
    unknown.set("model_type", "qwen3".into());
    for file in ["config.json", "model.safetensors", "graph.json", TRACE] {
        assert_refused(&["graph", model, "-o", &format!("{model}/{file}")], &[file]);
    }
    run(&["verify", model, &unknown.trace], 0);
    assert_refused(&["graph", "builtin", "-o", graph], &["no safetensors checkpoint"]);
}
