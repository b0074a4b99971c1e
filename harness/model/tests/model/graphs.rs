//! The fixtures' graphs against the traces that transformers and MLX recorded from them.

use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Op, Precision};
use layerdiff_cpu::reference;
use layerdiff_model::{Graph, Model, TensorFile};
use ndarray::Array2;

use crate::copy::{fixture, open};

/// The output of every node for one step from position 0.
pub fn run(graph: &Graph, tokens: &[u32]) -> Vec<Array2<f64>> {
    let positions: Vec<usize> = (0..tokens.len()).collect();
    let mut outputs: Vec<Array2<f64>> = Vec::new();
    for node in &graph.nodes {
        let inputs: Vec<_> = node.inputs.iter().map(|&input| outputs[input].view()).collect();
        outputs.push(reference::run(&node.op, tokens, &positions, &inputs));
    }
    outputs
}

pub fn rms(values: &Array2<f64>) -> f64 {
    values.pow2().mean().unwrap().sqrt()
}

pub fn windows(model: &Model) -> Vec<Option<usize>> {
    let window = |op: &Op| if let Op::Attention(attention) = op { Some(attention.window) } else { None };
    model.graph().nodes.iter().filter_map(|node| window(&node.op)).collect()
}

/// Checks that every tap of the trace has a place in the graph, and holds the value computed there.
fn assert_matches(model: &str, trace: &str, precision: Precision) {
    let folder = fixture("models").join(model);
    let opened = open(&folder).unwrap();
    let graph = opened.graph();
    let mut tokens = Vec::new();
    let mut taps = BTreeMap::<String, Vec<f64>>::new();
    for (key, tensor) in TensorFile::open(&folder.join(format!("{trace}.trace.safetensors"))).unwrap().tensors
    {
        let (_, tap) = key.split_once('/').unwrap();
        if let Some(stored) = tensor.precision() {
            taps.entry(tap.to_owned())
                .or_default()
                .extend(stored.decode(&tensor.bytes).into_iter().map(f64::from));
        } else if tap == "tokens" {
            tokens.extend(tensor.bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as u32));
        }
    }
    assert!(taps.len() > 50 && tokens.len() == 18, "{model} has lost its trace");

    let outputs = run(graph, &tokens);
    for (tap, values) in taps {
        let produced = graph.nodes.iter().enumerate().filter(|(_, node)| node.names.contains(&tap));
        let fed = graph.nodes.iter().filter(|node| node.fed.contains(&tap)).map(|node| node.inputs[0]);
        let sources: BTreeSet<usize> = produced.map(|(id, _)| id).chain(fed).collect();
        assert_eq!(sources.len(), 1, "{model}: {tap} stands for the nodes {sources:?}");
        let ours = &outputs[*sources.first().unwrap()];
        let theirs = Array2::from_shape_vec(ours.dim(), values).unwrap();
        // The engine's roundings add up over two layers, which this bounds with some room.
        let roundings = rms(&(ours - &theirs)) / rms(&theirs) / precision.unit_roundoff();
        assert!(roundings < 32.0, "{model}: {tap} is off by {roundings:.1} {precision} roundings");
    }
}

#[test]
fn graphs_compute_what_transformers_does() {
    for model in ["llama", "mistral", "qwen2", "qwen3"] {
        assert_matches(model, "f32", Precision::F32);
        assert_matches(model, "bf16", Precision::Bf16);
    }
}

#[test]
fn quantized_graphs_compute_what_mlx_does() {
    assert_matches("qwen3-mlx-4bit", "mlx", Precision::Bf16);
    assert_matches("qwen2-mlx-mixed", "mlx", Precision::F16);
}

#[test]
fn blocks_cover_the_nodes_and_end_in_their_modules() {
    let model = open(&fixture("models/qwen3")).unwrap();
    let Graph { nodes, blocks, vocabulary, .. } = model.graph();
    assert!(blocks.iter().flat_map(|block| block.nodes.clone()).eq(0..nodes.len()));
    let ends: Vec<_> = blocks.iter().map(|block| (block.layer, nodes[block.output()].name())).collect();
    let layers = [(Some(0), "model.layers.0"), (Some(1), "model.layers.1")];
    assert_eq!(ends, [(None, "model.embed_tokens"), layers[0], layers[1], (None, "lm_head")]);
    assert_eq!((*vocabulary, nodes.last().unwrap().width), (320, 320));
}

#[test]
fn a_tap_is_produced_or_fed_but_never_both() {
    let model = Model::builtin();
    let nodes = &model.graph().nodes;
    let names: Vec<_> = nodes.iter().flat_map(|node| &node.names).collect();
    assert_eq!(names.iter().collect::<BTreeSet<_>>().len(), names.len());
    assert!(nodes.iter().flat_map(|node| &node.fed).all(|tap| !names.contains(&tap)));
}
