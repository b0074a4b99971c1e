//! Writes transformers' values for the Llama fixture as other tools would dump them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;

use layerdiff::{Precision, Trace};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::program::{fixture, path_in};

pub const HEAD: usize = 16;

pub fn trusted() -> String {
    fixture("llama/f32.trace.safetensors")
}

pub fn write(folder: &TempDir, file: &str, bytes: impl AsRef<[u8]>) -> String {
    std::fs::create_dir_all(folder.path().join(file).parent().unwrap()).unwrap();
    std::fs::write(folder.path().join(file), bytes).unwrap();
    path_in(folder, file)
}

pub fn floats(values: &[f32]) -> Vec<u8> {
    Precision::F32.encode(values)
}

pub fn ints(ids: &[u32]) -> Vec<u8> {
    ids.iter().flat_map(|id| id.to_le_bytes()).collect()
}

/// A run's tokens, and each tap's rows.
#[derive(Clone)]
pub struct Run {
    pub tokens: Vec<u32>,
    pub taps: BTreeMap<String, Vec<Vec<f32>>>,
}

impl Run {
    /// `precision` is f32 or bf16.
    pub fn load(precision: &str) -> Self {
        let trace = Trace::open(fixture(&format!("llama/{precision}.trace.safetensors")).as_ref()).unwrap();
        let rows = |name: &str| {
            trace
                .tensors(name)
                .iter()
                .flat_map(|tensor| tensor.rows.clone().map(|row| tensor.row(row).values))
                .collect()
        };
        let taps = trace.taps().map(|(name, _)| (name.to_owned(), rows(name))).collect();
        Self { tokens: trace.schedule().steps.iter().flat_map(|step| step.tokens.clone()).collect(), taps }
    }

    pub fn rows(&self, tap: &str, rows: Range<usize>) -> Vec<f32> {
        self.taps[tap][rows].concat()
    }

    pub fn ids(&self, count: usize) -> String {
        Vec::from_iter(self.tokens[..count].iter().map(u32::to_string)).join(", ")
    }

    /// Writes a trace in f32, with these steps.
    pub fn save(&self, folder: &TempDir, file: &str, steps: &[Range<usize>]) -> String {
        let mut tensors = Vec::new();
        for (step, rows) in steps.iter().enumerate() {
            let positions = Vec::from_iter(rows.clone().map(|row| row as u32));
            for (name, list) in [("tokens", &self.tokens[rows.clone()]), ("positions", &positions)] {
                tensors.push((format!("{step}/{name}"), Dtype::I32, vec![rows.len()], ints(list)));
            }
            for (name, all) in &self.taps {
                let shape = vec![rows.len(), all[0].len()];
                tensors.push((
                    format!("{step}/{name}"),
                    Dtype::F32,
                    shape,
                    floats(&self.rows(name, rows.clone())),
                ));
            }
        }
        let views = tensors
            .iter()
            .map(|(key, dtype, shape, bytes)| (key, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        write(folder, file, safetensors::serialize(views, None).unwrap())
    }

    /// llama.cpp's graph for these rows. Its last layer's output keeps only the last of them.
    pub fn graph(&self, rows: Range<usize>, is_permuted: bool) -> Vec<Node> {
        let (mut graph, tokens) = (Vec::new(), rows.len());
        let mut push = |name: &str, op, sources: &[&str], ne: [usize; 3], values: Vec<f32>| {
            let sources = sources.iter().map(|&source| source.to_owned()).collect();
            graph.push(Node { name: name.to_owned(), op, sources, ne, values });
        };
        let all = |tap: &str| self.rows(tap, rows.clone());
        let last = |tap: &str| self.rows(tap, rows.end - 1..rows.end);
        push(
            "embd",
            "GET_ROWS",
            &["token_embd.weight", "inp_tokens"],
            [32, tokens, 1],
            all("model.embed_tokens"),
        );
        for layer in 0..2 {
            let tap = |name: &str| all(&format!("model.layers.{layer}.{name}"));
            let [norm, kqv, out, result] =
                ["attn_norm", "kqv_out", "attn_out", "l_out"].map(|name| format!("{name}-{layer}"));
            let weight = |role: &str| format!("blk.{layer}.{role}");
            push(
                &norm,
                "MUL",
                &["norm", &weight("attn_norm.weight")],
                [32, tokens, 1],
                tap("input_layernorm"),
            );
            for (side, heads) in [("q", 4), ("k", 2)] {
                let name = format!("{}cur-{layer}", side.to_uppercase());
                let (mut x, mut rotated) =
                    (tap(&format!("self_attn.{side}_proj")), tap(&format!("self_attn.{side}_rope")));
                if is_permuted {
                    (x, rotated) = (interleaved(&x), interleaved(&rotated));
                } else {
                    rotated = rotate_neighbours(&x, heads, rows.start);
                }
                let (flat, split) = ([HEAD * heads, tokens, 1], [HEAD, heads, tokens]);
                let unbiased = x.iter().map(|value| value - 1.0).collect();
                push(&name, "MUL_MAT", &[&weight(&format!("attn_{side}.weight")), &norm], flat, unbiased);
                push(&name, "ADD", &[&name, &weight(&format!("attn_{side}.bias"))], flat, x.clone());
                push(&name, "RESHAPE", &[&name], split, x);
                push(&name, "ROPE", &[&name, "leaf_5"], split, rotated);
            }
            let value = [weight("attn_v.weight"), format!("Vcur-{layer}")];
            push(&value[1], "MUL_MAT", &[&value[0], &norm], [2 * HEAD, tokens, 1], tap("self_attn.v_proj"));
            push(&kqv, "RESHAPE", &["__fattn__"], [4 * HEAD, tokens, 1], tap("self_attn.o_proj:in"));
            push(
                &out,
                "MUL_MAT",
                &[&weight("attn_output.weight"), &kqv],
                [32, tokens, 1],
                tap("self_attn.o_proj"),
            );
            let values = if layer == 0 { all("model.layers.0") } else { last("model.layers.1") };
            push(&result, "ADD", &["ffn_out", "ffn_inp"], [32, values.len() / 32, 1], values);
        }
        push("result_output", "MUL_MAT", &["token_embd.weight", "result_norm"], [350, 1, 1], last("logits"));
        graph
    }
}

/// What the converter does to each head: element `i` goes to `2i`, and element `i + half` to `2i + 1`.
fn interleaved(values: &[f32]) -> Vec<f32> {
    values.chunks(HEAD).flat_map(|head| (0..HEAD / 2).flat_map(|i| [head[i], head[i + HEAD / 2]])).collect()
}

fn rotate_neighbours(values: &[f32], heads: usize, start: usize) -> Vec<f32> {
    let rotate = |(index, pair): (usize, &[f32])| {
        let position = (start + index / (heads * HEAD / 2)) as f32;
        let plain = 2000_f32.powf(-2.0 * (index % (HEAD / 2)) as f32 / HEAD as f32);
        // The fixture has Llama 3's scaling, by 8, between 1 and 4 turns in 64 positions.
        let unscaled = ((64.0 * plain / std::f32::consts::TAU - 1.0) / 3.0).clamp(0.0, 1.0);
        let (sin, cos) = (position * plain * (unscaled + (1.0 - unscaled) / 8.0)).sin_cos();
        [pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos]
    };
    values.chunks(2).enumerate().flat_map(rotate).collect()
}

pub struct Node {
    pub name: String,
    op: &'static str,
    sources: Vec<String>,
    ne: [usize; 3],
    pub values: Vec<f32>,
}

/// Calls `each` for the first and last three of `length` indices, with a gap between them.
fn corners(length: usize, gap: &str, each: impl Fn(usize) -> String) -> Vec<String> {
    let shown = |index| (index < 3 || index + 3 >= length).then(|| each(index));
    (0..length).filter_map(|index| shown(index).or((index == 3).then(|| gap.to_owned()))).collect()
}

fn row(values: &[f32], gap: &str) -> String {
    corners(values.len(), gap, |column| format!("{:12.4}", values[column])).join(", ")
}

pub fn llama_text(graph: &[Node]) -> String {
    let mut text = String::new();
    for Node { name, op, sources, ne: [width, rows, blocks], values } in graph {
        let sources =
            Vec::from_iter(sources.iter().map(|source| format!("{source}{{1, 1, 1, 1}}"))).join(", ");
        let line =
            |at: usize| format!("            [{}  ],\n", row(&values[at * width..][..*width], "   ..."));
        let block = |at| {
            format!(
                "        [\n{}        ],\n",
                corners(*rows, "            ..., \n", |i| line(at * rows + i)).concat()
            )
        };
        let (body, sum) = (corners(*blocks, "        ..., \n", block).concat(), values.iter().sum::<f32>());
        writeln!(text, "common_debug_cb_eval: {name:>24} = (f32) {op:>10}({sources}}}) = {{{width}, {rows}, {blocks}, 1}}").unwrap();
        writeln!(text, "    [\n{body}    ]\n    sum = {sum:.6}").unwrap();
    }
    text
}

/// A block of the Python script, which prints the axes after the second as one.
pub fn torch_text(name: &str, shape: &[usize], values: &[f32]) -> String {
    let width = values.len() / shape[1];
    let body =
        corners(shape[1], "   ...\n", |at| format!("   [{}]\n", row(&values[at * width..][..width], "...")))
            .concat();
    let sum = values.iter().sum::<f32>();
    format!(
        "ggml_debug: {name} = (f32)  ... = {{torch.Size({shape:?})}}\n [\n  [\n{body}  ],\n ]\n sum = {sum:.6}\n\n"
    )
}

/// The index and the values of a dump with whole tensors.
pub fn llama_index(graphs: &[Vec<Node>]) -> (String, Vec<u8>) {
    let (mut index, mut data) = (String::new(), Vec::new());
    for (step, graph) in graphs.iter().enumerate() {
        for (id, Node { name, op, sources, ne, values }) in graph.iter().enumerate() {
            let maker = |name: &String| {
                graph[..id].iter().rposition(|node| node.name == *name).map_or(-1, |id| id as i64)
            };
            let src = Vec::from_iter(
                sources.iter().map(|name| json!({ "id": maker(name), "name": name, "type": "f32" })),
            );
            let ne = [ne[0], ne[1], ne[2], 1];
            let line = json!({ "step": step, "id": id, "name": name, "op": op, "type": "f32", "ne": ne, "offset": data.len(), "src": src });
            writeln!(index, "{line}").unwrap();
            data.extend(floats(values));
        }
    }
    (index, data)
}

/// `[tokens, heads, head]` as `[heads, tokens, head]`.
pub fn heads_first(values: &[f32], heads: usize) -> Vec<f32> {
    (0..heads).flat_map(|head| values.chunks(HEAD).skip(head).step_by(heads).flatten().copied()).collect()
}

pub fn npy(descr: &str, is_column_major: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_column_major { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat()
}
