//! Traces of a graph with a scan, a delta rule and a router with a bias: with taps missing, and with recorded states.

use layerdiff::ndarray::{Array2, ArrayView1};
use layerdiff::reference::recurrent_step;
use layerdiff::{Check, Cpu, Model, Precision, Schedule, Verdict};
use layerdiff_model::TensorFile;
use serde_json::{Value, json};

use crate::edited::{Edited, causes, fixture, taps, tensor};

const LAYER: &str = "model.layers.0";
/// The first position and the width of each step. The third is a rollback.
const STEPS: [(usize, usize); 4] = [(0, 9), (9, 9), (14, 1), (15, 3)];

fn name(inner: &str) -> String {
    format!("{LAYER}.{inner}")
}

/// One layer on the embedding of the fixture `qwen3`. Each op reads some of its columns.
fn graph() -> Value {
    let table = json!({"tensor": "model.embed_tokens.weight", "shape": [320, 40]});
    let node = |own: &str, op: &str, inputs: &[&str], mut settings: Value| {
        (settings["name"], settings["op"]) = (name(own).into(), op.into());
        settings["inputs"] = inputs.iter().map(|input| name(input)).collect();
        settings
    };
    let columns = |own, first: usize, count| {
        node(own, "select", &["norm"], json!({"columns": Vec::from_iter(first..first + count)}))
    };
    let scan = json!({"heads": 4, "head_dim": 4, "groups": 2, "state": 6, "rate": [0.5, 1.0, 2.0, 4.0],
        "dt_bias": [-3.0, -2.0, -1.0, 0.0], "softplus": true, "dt_min": 0.125, "skip": [0.5, 0.0, -0.5, 0.25]});
    let rule = json!({"heads": 2, "key_dim": 6, "value_dim": 10, "normalise": true});
    let bias = Vec::from_iter((0..16).map(|expert| f64::from(expert * 7 % 16) / 32.0));
    let choice =
        json!({"count": 4, "score": "sigmoid", "bias": bias, "groups": 4, "kept_groups": 2, "group_top": 2});
    let weights = json!({"score": "sigmoid", "renormalise": true, "factor": 2.5});
    let norm = json!({"name": name("norm"), "op": "rms_norm", "inputs": ["model.embed_tokens"], "eps": 1e-6,
        "weight": {"fill": 1.0, "length": 40}});
    let mut nodes = vec![norm];
    let parts = [
        ("x", 0, 16),
        ("dt", 16, 4),
        ("b", 20, 12),
        ("c", 28, 12),
        ("v", 0, 20),
        ("a", 5, 12),
        ("raw_beta", 33, 2),
    ];
    nodes.extend(parts.map(|(own, first, count)| columns(own, first, count)));
    nodes.extend([
        node("mixer.scan", "selective_scan", &["x", "dt", "b", "c"], scan),
        node("share", "sigmoid", &["a"], json!({})),
        node("g", "scale", &["share"], json!({"factor": -0.5})),
        node("beta", "sigmoid", &["raw_beta"], json!({})),
        node("linear_attn.rule", "delta_rule", &["b", "c", "v", "g", "beta"], rule),
        columns("gate", 11, 16),
        node("gate.topk_ids", "choose_experts", &["gate"], choice),
        node("gate.topk_weights", "expert_weights", &["gate", "gate.topk_ids"], weights),
        node("all", "concat", &["mixer.scan", "linear_attn.rule", "gate.topk_weights"], json!({})),
    ]);
    let head = json!({"tensor": "lm_head.weight", "shape": table["shape"]});
    json!({"format": "layerdiff-graph", "version": 1, "family": "qwen3", "source": "a test", "vocabulary": 320, "blocks": [
        {"layer": null, "nodes": [{"name": "model.embed_tokens", "op": "embed", "weight": table}]},
        {"layer": 0, "nodes": nodes},
        {"layer": null, "nodes": [{"name": "lm_head", "op": "matmul", "inputs": [name("all")], "weight": head}]}]})
}

/// Our own run with every tap, and perhaps a planted fault.
fn record(precision: Precision, injection: Option<&str>) -> Edited {
    let folder = tempfile::tempdir().unwrap();
    let [graph_path, path] = ["graph.json", "trace.safetensors"].map(|file| folder.path().join(file));
    std::fs::write(&graph_path, graph().to_string()).unwrap();
    let model = Model::with_graph(fixture("qwen3").to_str().unwrap(), graph_path).unwrap();
    let mut ids = (1..).map(|id| id * 7);
    let steps = STEPS.map(|(start, width)| (start, Vec::from_iter(ids.by_ref().take(width))));
    let check = Check::new(&model).schedule(Schedule::starting_at(steps)).activations(precision);
    injection
        .into_iter()
        .fold(check, |check, it| check.inject(it.parse().unwrap()))
        .record(Cpu, &path)
        .unwrap();
    Edited { file: TensorFile::open(&path).unwrap(), model }
}

/// Whether a trace with few taps has this one.
fn is_outer(tap: &str) -> bool {
    ["embed_tokens", ".all", "topk_ids", "topk_weights", "lm_head", "logits", ".state"]
        .iter()
        .any(|end| tap.ends_with(end))
}

#[test]
fn a_healthy_run_passes_with_every_tap_and_with_few() {
    for precision in Precision::ALL {
        for trace in [record(precision, None), record(precision, None).keep(is_outer)] {
            let run = trace.run();
            assert_eq!(run.verdict, Verdict::Pass, "{precision}: {run:#?}");
        }
    }
}

#[test]
fn without_the_ids_no_choice_is_blamed() {
    for precision in Precision::ALL {
        let summed = |tap: &str| is_outer(tap) && !tap.contains("topk");
        let run = record(precision, None).keep(summed).run();
        assert!(run.faults.is_empty(), "{precision}: {run:#?}");
    }
}

#[test]
fn faults_are_named_although_their_inputs_are_not_recorded() {
    for (id, tap) in [
        ("scan-no-bias", "all"),
        ("scan-state-lost", "all"),
        ("delta-decay-per-head", "all"),
        ("router-no-groups", "gate.topk_ids"),
        ("router-bias-in-weights", "gate.topk_weights"),
    ] {
        for precision in [Precision::F32, Precision::Bf16] {
            let run = record(precision, Some(&format!("{id}@0"))).keep(is_outer).run();
            assert_eq!(taps(&run), [name(tap)], "{id} in {precision}");
            assert!(causes(&run).contains(&id), "{id} in {precision}: {:#?}", run.faults);
        }
    }
}

#[test]
fn weights_that_include_the_bias_are_named() {
    let mut trace = record(Precision::F32, None);
    for step in 0..STEPS.len() {
        let logits = trace.values(&format!("{step}/{}", name("gate")));
        let ids = &trace.file.tensors[&format!("{step}/{}", name("gate.topk_ids"))].bytes;
        let ids = Vec::from_iter(ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id) as f32));
        let biased = |(at, &id): (usize, &f32)| {
            1.0 / (1.0 + (-logits[at / 4 * 16 + id as usize]).exp()) + id * 7.0 % 16.0 / 32.0
        };
        let scores = Vec::from_iter(ids.iter().enumerate().map(biased));
        let shares = scores
            .chunks(4)
            .flat_map(|token| token.iter().map(|score| 2.5 * score / token.iter().sum::<f32>()));
        trace = trace.change(&format!("{step}/{}", name("gate.topk_weights")), |y| *y = shares.collect());
    }
    assert_eq!(causes(&trace.run()), ["router-bias-in-weights"]);
}

/// A run with the state of the op `tap` after each step. One element of it is off by `error` in step 2.
fn with_states(precision: Precision, tap: &str, error: f64) -> Edited {
    let mut trace = record(precision, None);
    let nodes = &trace.model.graph().nodes;
    let node = nodes.iter().find(|node| node.name() == name(tap)).unwrap();
    let (module, mut history) = (node.name().rsplit_once('.').unwrap().0, Vec::<Vec<Vec<f64>>>::new());
    for (step, (start, width)) in STEPS.into_iter().enumerate() {
        let all = Vec::from_iter(
            node.inputs.iter().map(|&input| trace.values(&format!("{step}/{}", nodes[input].name()))),
        );
        let row = |x: &Vec<f32>, row: usize| {
            x.chunks(x.len() / width).nth(row).unwrap().iter().map(|&x| x.into()).collect()
        };
        history.truncate(start);
        history.extend((0..width).map(|token| all.iter().map(|x| row(x, token)).collect()));
        let mut state = Array2::zeros((node.width, node.op.state_lengths(0)[0] / node.width));
        for token in &history {
            recurrent_step(&node.op, &mut state, &Vec::from_iter(token.iter().map(ArrayView1::from)));
        }
        state[[2, 3]] += if step == 2 { error } else { 0.0 };
        let values = Vec::from_iter(state.iter().map(|&x| x as f32));
        trace
            .file
            .tensors
            .insert(format!("{step}/{module}.state"), tensor(&values, state.ncols(), Precision::F32));
    }
    trace
}

#[test]
fn recorded_states_are_judged() {
    for (tap, state) in [("mixer.scan", "mixer.state"), ("linear_attn.rule", "linear_attn.state")] {
        for (precision, error) in [(Precision::F32, 1e-3), (Precision::Bf16, 0.5)] {
            let run = with_states(precision, tap, 0.0).keep(is_outer).run();
            assert_eq!(run.verdict, Verdict::Pass, "{tap} in {precision}: {run:#?}");
            let run = with_states(precision, tap, error).run();
            assert_eq!(taps(&run), [name(state)], "{precision}");
            assert_eq!((run.faults[0].step, run.faults[0].worst.as_ref().unwrap().column), (2, 2 * 6 + 3));
        }
    }
}
