//! Verdicts under a graph file, in all the forms that it may have.

use serde_json::json;

use crate::fixture::{TRACE, Unknown, alter, faults, gathered, rename, transposed};
use crate::program::{assert_refused, json, run};

const ATTENDED: &str = "model.layers.0.self_attn.o_proj:in";

#[test]
fn small_errors_are_located_in_the_order_of_the_model() {
    let taps = [
        "model.embed_tokens",
        "model.layers.0.self_attn.k_norm",
        "model.layers.1.input_layernorm",
        "model.norm",
    ];
    for (trace, tap) in [TRACE, "bf16.trace.safetensors"].into_iter().cycle().zip(taps) {
        let unknown = Unknown::new("qwen3", trace);
        assert_eq!(unknown.verify(0)["unjudged"], json!([]));
        unknown.alter(tap, |y| y * 1.01);
        assert_eq!(faults(&unknown.verify(1))[0], tap);
    }
}

#[test]
fn an_eps_that_is_not_the_graphs_is_named() {
    let unknown = Unknown::new("mistral", TRACE);
    unknown.edit_node("model.layers.1.input_layernorm", &json!({ "eps": 1e-3 }));
    let run = unknown.verify(1);
    assert_eq!(faults(&run), ["model.layers.1.input_layernorm"]);
    assert_eq!(run["faults"][0]["causes"][0]["id"], "norm-eps");
}

#[test]
fn other_weights_are_no_fault() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.edit_weights(|file| alter(&mut file.tensors, "weight", |w| (40.0 * w).sin()));
    unknown.assert_refused(&["does not belong"]);
}

#[test]
fn matrices_may_be_stored_transposed() {
    for (name, trace) in [("qwen3", TRACE), ("qwen3_5_moe", "bf16.trace.safetensors")] {
        let unknown = Unknown::new(name, trace);
        let is_turned =
            |name: &str| name.contains("_proj") && !name.ends_with("bias") || name.contains("embed_tokens");
        unknown.edit_weights(|file| {
            let turned = file.tensors.iter_mut().filter(|(name, _)| is_turned(name));
            turned.for_each(|(_, tensor)| *tensor = transposed(tensor));
        });
        unknown.edit_nodes(|node| {
            for matrix in node.as_object_mut().unwrap().values_mut() {
                if matrix["tensor"].as_str().is_some_and(is_turned) {
                    let shape = matrix["shape"].as_array_mut().unwrap();
                    shape.last_chunk_mut::<2>().unwrap().reverse();
                    matrix["transposed"] = json!(true);
                }
            }
        });
        unknown.verify(0);
        let arguments = ["check", &unknown.model, "--graph", &unknown.graph, "--steps", "9,1"];
        run(&arguments, 0);
        unknown.alter("1.input_layernorm", |y| y * 1.01);
        unknown.verify(1);
    }
}

#[test]
fn a_matrix_may_be_rows_of_several_tensors() {
    let unknown = Unknown::new("qwen3", TRACE);
    let name = "model.layers.1.mlp.up_proj";
    let (mut half, mut columns) = (0, 0);
    unknown.edit_weights(|file| {
        let whole = file.tensors.remove(&format!("{name}.weight")).unwrap();
        (half, columns) = (whole.shape[0] / 2, whole.shape[1]);
        let backwards = |i: usize| (half - 1 - i / columns) * columns + i % columns;
        let lower = gathered(&[&whole], &[half, columns], |i| half * columns + i);
        file.tensors.insert("upper".into(), gathered(&[&whole], &[half, columns], backwards));
        file.tensors.insert("lower".into(), transposed(&lower));
    });
    let upper = json!({ "tensor": "upper", "shape": [half, columns], "rows": [{ "start": half - 1, "shape": [half], "strides": [-1] }] });
    let lower = json!({ "tensor": "lower", "shape": [columns, half], "transposed": true });
    unknown.edit_node(name, &json!({ "weight": { "join": [upper, lower] } }));
    unknown.verify(0);
}

#[test]
fn rows_of_quantized_matrices_stay_packed() {
    for (name, trace) in [("qwen3-mlx-4bit", "mlx.trace.safetensors"), ("qwen3-fp8", TRACE)] {
        let unknown = Unknown::new(name, trace);
        let trials = || json(&["ops", "--model", &unknown.model, "--graph", &unknown.graph, "--list"], 0);
        let before = trials();
        unknown.edit_nodes(|node| {
            if node["op"] == "matmul" && name.contains("mlx") {
                let (rows, mut parts) =
                    (node["weight"]["shape"][0].as_u64().unwrap(), [0, 1].map(|_| node["weight"].clone()));
                parts[0]["rows"] = json!([0, 1, 2]);
                parts[1]["rows"] = json!([{ "start": 3, "shape": [rows - 3], "strides": [1] }]);
                node["weight"] = json!({ "join": parts });
            }
        });
        unknown.verify(0);
        assert_eq!(trials(), before);
        // Every second row, backwards, is no longer this model, but each backend must still multiply by it.
        unknown.edit_nodes(|node| {
            if node["name"] == "lm_head" && node["weight"]["join"].is_null() {
                node["weight"]["rows"] = json!([{ "start": 40, "shape": [20], "strides": [-2] }]);
            }
        });
        run(&["check", &unknown.model, "--graph", &unknown.graph, "--steps", "9,1"], 0);
    }
}

#[test]
fn layers_may_have_any_name() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.respell("model.layers.", "transformer.h.");
    // Checkpoints of a base model lack the root module.
    unknown.edit_weights(|file| rename(&mut file.tensors, |name| name.replace("model.layers.", "h.")));
    unknown.edit_trace(|tensors| rename(tensors, |name| name.replace("model.layers.", "transformer.h.")));
    unknown.verify(0);
    unknown.alter("h.0.mlp.up_proj", |y| y * 1.01);
    assert_eq!(unknown.verify(1)["faults"][0]["layer"], 0);
    unknown.verify_with(&["--layers", "1.."], 0);
    unknown.alter("h.1.mlp.up_proj", |y| y.cos());
    unknown.alter("h.1.mlp.down_proj:in", |y| y.cos());
    unknown.edit_trace(|tensors| rename(tensors, |name| name.replace("h.1.mlp.up_proj", "h.2.mlp.up_proj")));
    unknown.assert_refused(&["transformer.h.2.mlp.up_proj", "fewer layers"]);
}

#[test]
fn layers_may_run_again_and_read_any_earlier_node() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.edit_graph(|graph| {
        let again = graph["blocks"][1].to_string().replace("model.layers.0", "model.layers.0#2");
        let again = again.replace("\"tensor\":\"model.layers.0#2", "\"tensor\":\"model.layers.0");
        let again = again.replace("\"inputs\":[\"model.embed_tokens\"]", "\"inputs\":[\"model.layers.1\"]");
        let blocks = graph["blocks"].as_array_mut().unwrap();
        blocks.insert(3, serde_json::from_str(&again).unwrap());
        let head = blocks[4]["nodes"].as_array_mut().unwrap();
        head[0]["inputs"] = json!(["mixed"]);
        head.insert(0, json!({ "name": "mixed", "op": "add", "inputs": ["model.layers.0#2", "model.layers.0.mlp.down_proj"] }));
        head.insert(0, json!({ "name": "unread", "op": "constant", "values": [1, 2] }));
    });
    let record =
        ["record", &unknown.model, "--graph", &unknown.graph, "--steps", "5,1", "-o", &unknown.trace];
    run(&record, 0);
    assert_eq!(unknown.verify(0)["coverage"]["all_layers"], 2);
    unknown.alter("0#2.mlp.up_proj", |y| y * 1.01);
    assert_eq!(faults(&unknown.verify(1))[0], "model.layers.0#2.mlp.up_proj");
    // Ranges that meet still cover every op.
    unknown.verify_with(&["--layers", "..1"], 0);
    unknown.verify_with(&["--layers", "1.."], 1);
}

fn with_gap() -> Unknown {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.edit_nodes(|node| {
        if node["name"] == ATTENDED {
            let width = node["heads"].as_u64().unwrap() * node["head_dim"].as_u64().unwrap();
            *node =
                json!({ "name": ATTENDED, "op": "gap", "width": width, "reason": "attention of a new kind" });
        }
    });
    unknown.edit_trace(|tensors| {
        tensors.retain(|name, _| !name.contains("layers.0.") || !name.ends_with("_cache"))
    });
    unknown
}

#[test]
fn a_gap_is_taken_from_the_trace_and_all_else_is_judged() {
    let unknown = with_gap();
    let found = unknown.verify(3);
    assert_eq!(found["unjudged"], json!([ATTENDED]));
    assert!(found["reason"].as_str().unwrap().contains("attention of a new kind"));
    unknown.verify_with(&["--ignore", ATTENDED], 0);
    unknown.verify_with(&["--layers", "1.."], 0);
    for command in [&["check"][..], &["bench"], &["bisect", "width"]] {
        let arguments = [command, &[&unknown.model, "--graph", &unknown.graph, "--backend", "cpu"]].concat();
        assert_refused(&arguments, &[ATTENDED, "attention of a new kind"]);
    }
    run(&["weights", &unknown.model, &unknown.model, "--graph", &unknown.graph], 3);
    unknown.alter("0.self_attn.o_proj", |y| y * 1.01);
    unknown.alter("0.self_attn", |y| y * 1.01);
    assert_eq!(faults(&unknown.verify(1))[0], "model.layers.0.self_attn.o_proj");
}

#[test]
fn what_depends_on_an_unrecorded_gap_is_a_gap_too() {
    let unknown = with_gap();
    unknown.edit_trace(|tensors| tensors.retain(|name, _| !name.ends_with(ATTENDED)));
    let found = unknown.verify_with(&["--ignore", ATTENDED], 3);
    assert_eq!(found["unjudged"], json!(["model.layers.0.self_attn.o_proj"]));
    assert!(found["reason"].as_str().unwrap().contains("a gap in the graph that was not recorded"));
}

#[test]
fn nan_in_a_gap_cannot_be_ignored() {
    let unknown = with_gap();
    unknown.alter(ATTENDED, |_| f32::NAN);
    assert!(unknown.verify_with(&["--ignore", "*"], 3)["reason"].as_str().unwrap().starts_with(ATTENDED));
}

#[test]
fn a_run_past_the_graphs_positions_is_refused() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.edit_graph(|graph| graph["positions"] = json!(17));
    unknown.assert_refused(&["18 positions", "only holds for 17"]);
    let check = ["check", &unknown.model, "--graph", &unknown.graph, "--backend", "cpu"];
    assert_eq!(json(&check, 0)["tokens"], 17);
    assert_refused(&[&check[..], &["--steps", "16", "--generate", "2"]].concat(), &["only holds for 17"]);
    unknown.edit_graph(|graph| graph["positions"] = json!(18));
    unknown.verify(0);
}
