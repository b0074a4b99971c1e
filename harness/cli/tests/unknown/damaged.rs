//! Graph files that are damaged, or that do not fit the checkpoint.

use std::fs;

use serde_json::{Value, json};

use crate::fixture::{TRACE, Unknown, alter};

const NORM: &str = "model.layers.1.input_layernorm";
const UP: &str = "model.layers.1.mlp.up_proj";
const ROPE: &str = "model.layers.1.self_attn.q_rope";

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let unknown = Unknown::new("qwen3", TRACE);
    let clean = unknown.verify(0);
    let graph: Value = serde_json::from_slice(&fs::read(&unknown.graph).unwrap()).unwrap();
    fs::write(&unknown.graph, format!("\u{FEFF}{graph:#}\n").replace('\n', "\r\n")).unwrap();
    assert_eq!(unknown.verify(0), clean);
}

#[test]
fn what_is_no_graph_file_is_refused() {
    let unknown = Unknown::new("qwen3", TRACE);
    let whole = fs::read_to_string(&unknown.graph).unwrap();
    let cases = [
        (String::new(), "is not a graph file"),
        ("{\"model_type\": \"llama\"}".to_owned(), "is not a graph file"),
        (whole[..whole.len() / 2].to_owned(), "is not valid JSON"),
        (whole.replace("\"version\":1", "\"version\":2"), "version 2"),
        (whole.replace("\"vocabulary\"", "\"words\""), "vocabulary is missing"),
        (whole.replace("\"unused\"", "\"unusde\""), "\"unusde\" is unknown"),
        (format!("{{\"blocks\": {}", "[".repeat(100_000)), "recursion limit"),
        (whole.clone() + &" ".repeat(32 << 20), "larger than 32 MiB"),
    ];
    for (text, words) in cases {
        fs::write(&unknown.graph, text).unwrap();
        unknown.assert_refused(&[&unknown.graph, words]);
    }
}

#[test]
fn a_damaged_node_is_named() {
    let nested = (0..40).fold(json!([1]), |inner, _| json!({ "join": [inner] }));
    let huge = json!([{ "start": 0, "shape": [1 << 20, 1 << 20], "strides": [0, 0] }]);
    let cases = [
        (NORM, json!({ "op": "rms" }), "unknown op"),
        (NORM, json!({ "eps": null }), "eps is missing"),
        (NORM, json!({ "eps": "NaN" }), "is not a number"),
        (NORM, json!({ "eps": 1e300 }), "that f32 can hold"),
        (NORM, json!({ "eps": { "function": "exp", "of": [1000] } }), "that f32 can hold"),
        (NORM, json!({ "epsilon": 1 }), "\"epsilon\" is unknown"),
        (NORM, json!({ "inputs": [UP] }), "no earlier node"),
        (NORM, json!({ "inputs": [] }), "cannot take inputs"),
        (NORM, json!({ "aliases": ["model.layers.0"] }), "also called model.layers.0"),
        (NORM, json!({ "weight": [1, 2, 3, 4, 5, 6, 7] }), "cannot take inputs"),
        (NORM, json!({ "weight": nested }), "nested more than 32"),
        (NORM, json!({ "weight": { "fill": 1, "length": 2_000_000_000 } }), "more than 16777216 values"),
        (NORM, json!({ "weight": { "take": huge, "of": [1] } }), "more than 16777216 values"),
        (NORM, json!({ "weight": { "take": [1], "of": [1] } }), "no index 1"),
        (NORM, json!({ "weight": { "function": "add", "of": [[1], [1, 2]] } }), "1 and 2 values"),
        (NORM, json!({ "weight": { "function": "cube", "of": [[1]] } }), "no function \"cube\""),
        (
            NORM,
            json!({ "weight": { "tensor": "model.layers.1.nrom.weight", "shape": [4] } }),
            "no tensor model.layers.1.nrom.weight",
        ),
        (
            UP,
            json!({ "weight": { "tensor": format!("{UP}.weight"), "shape": [3, 5] } }),
            "up_proj.weight has shape",
        ),
        (UP, json!({ "weight": { "tensor": "absent", "shape": [3, 5] } }), "no tensor absent;"),
        (
            UP,
            json!({ "weight": { "tensor": "model.layers.0.mlp.up_proj.weight", "shape": [3, 5] } }),
            "another shape",
        ),
        (UP, json!({ "bias": { "fill": 1 } }), "bias: length is missing"),
        (ROPE, json!({ "amplitude": 2 }), "amplitude: 2 does not fit"),
        (ROPE, json!({ "factor": 2 }), "\"factor\" is unknown"),
        (ROPE, json!({ "head_dim": -1 }), "head_dim: -1 is not valid"),
        (
            "model.norm",
            json!({ "op": "conv", "eps": null, "weight": { "reshape": [2, 3], "of": [1] } }),
            "cannot have the shape",
        ),
    ];
    let unknown = Unknown::new("qwen3", TRACE);
    let whole = fs::read(&unknown.graph).unwrap();
    for (node, keys, words) in cases {
        fs::write(&unknown.graph, &whole).unwrap();
        unknown.edit_node(node, &keys);
        unknown.assert_refused(&[&unknown.graph, &format!("node {node}:"), words]);
    }
}

#[test]
fn a_vocabulary_past_the_table_and_history_in_the_head_are_refused() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.edit_graph(|graph| graph["blocks"].as_array_mut().unwrap().truncate(3));
    unknown.assert_refused(&["o_proj:in", "cannot be in the last block"]);
    unknown.edit_graph(|graph| graph["vocabulary"] = json!(100_000));
    unknown.assert_refused(&["model.embed_tokens.weight", "100000 tokens"]);
}

#[test]
fn a_graph_of_another_config_is_refused() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.set("transformers_version", json!("9.9"));
    unknown.set("a_new_key", json!(1));
    unknown.verify(0);
    unknown.set("rms_norm_eps", json!(0.25));
    unknown.assert_refused(&[&unknown.graph, "rms_norm_eps", "0.25"]);
}

/// A checkpoint that has a copy of a norm's weight under another name.
fn with_tensor(name: &str) -> Unknown {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.edit_weights(|file| {
        _ = file.tensors.insert(name.to_owned(), file.tensors["model.norm.weight"].clone())
    });
    unknown
}

#[test]
fn a_tensor_that_no_node_uses_is_refused_unless_it_is_no_part_of_the_model() {
    for name in ["model.layers.1.mlp.up_proj.bias", "model.layers.0.extra_norm.weight", "model.norm.bias"] {
        let unknown = with_tensor(name);
        unknown.assert_refused(&["no node uses", name]);
        unknown.edit_graph(|graph| graph["unused"] = json!([name]));
        unknown.verify(0);
    }
    let others = [
        "model.layers.2.enorm.weight",
        "mtp.layers.0.norm.weight",
        "vision.layers.0.norm.weight",
        "model.layers.0.attn.bias",
    ];
    for name in others {
        with_tensor(name).verify(0);
    }
}

#[test]
fn a_graph_with_fewer_layers_than_the_config_is_refused() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.edit_graph(|graph| _ = graph["blocks"].as_array_mut().unwrap().remove(2));
    unknown.edit_node("model.norm", &json!({ "inputs": ["model.layers.0"] }));
    unknown.assert_refused(&["fewer layers", "model.layers.1."]);
}

#[test]
fn a_tied_head_is_refused_where_the_checkpoint_has_one_of_its_own() {
    let unknown = Unknown::new("gemma2", TRACE);
    unknown.edit_weights(|file| {
        file.tensors.insert("lm_head.weight".to_owned(), file.tensors["model.embed_tokens.weight"].clone());
    });
    unknown.verify(0);
    unknown.edit_weights(|file| alter(&mut file.tensors, "lm_head.weight", |w| -w));
    unknown.assert_refused(&["other values in lm_head.weight"]);
}
