//! MLX's conversions under the graph of the original checkpoint.

use layerdiff_model::TensorFile;
use serde_json::json;

use crate::fixture::{TRACE, Unknown, gathered, rename, transposed};

const MLX_TRACE: &str = "mlx.trace.safetensors";

fn mark_as_mlx(file: &mut TensorFile) {
    file.metadata.insert("format".to_owned(), "mlx".to_owned());
}

/// One has convolutions and norms with the 1 added, and the other norms without it.
#[test]
fn stacks_stand_for_the_experts_of_the_original() {
    for name in ["qwen3_next-mlx-4bit", "gemma4_moe-mlx-4bit"] {
        let unknown = Unknown::new(name, MLX_TRACE);
        unknown.edit_nodes(|node| {
            if let Some(stack) = node["expert"]["tensor"].as_str() {
                let each = stack.replace("switch_mlp", "experts.{}").replace("switch_glu", "{}");
                node["expert"]["tensor"] = json!(each);
                node["expert"]["shape"].as_array_mut().unwrap().remove(0);
            }
        });
        unknown.verify(0);
    }
}

#[test]
fn a_modules_weight_is_never_transposed_in_mlx() {
    let unknown = Unknown::new("qwen3-mlx-4bit", MLX_TRACE);
    let floats = Unknown::new("mistral", TRACE);
    floats.edit_weights(mark_as_mlx);
    for unknown in [unknown, floats] {
        unknown.edit_nodes(|node| {
            if node["op"] == "matmul" && node["name"] != "lm_head" {
                node["weight"]["shape"].as_array_mut().unwrap().reverse();
                node["weight"]["transposed"] = json!(true);
            }
        });
        unknown.verify(0);
    }
}

#[test]
fn a_split_projection_is_put_together_as_the_graph_takes_it_apart() {
    for (second, stride) in [(None, 1), (Some(1), 2)] {
        let unknown = Unknown::new("qwen3_next-mlx-4bit", MLX_TRACE);
        unknown.edit_nodes(|node| {
            let tensor = node["expert"]["tensor"].as_str().unwrap_or_default().to_owned();
            let Some((block, own @ ("gate_proj.weight" | "up_proj.weight"))) =
                tensor.split_once(".switch_mlp.")
            else {
                return;
            };
            let [count, rows, columns] =
                [0, 1, 2].map(|axis| node["expert"]["shape"][axis].as_u64().unwrap());
            let start = if own.starts_with("gate") { 0 } else { second.unwrap_or(rows) };
            node["expert"] = json!({
                "tensor": format!("{block}.experts.gate_up_proj"),
                "shape": [count, columns, 2 * rows],
                "transposed": true,
                "rows": [{ "start": start, "shape": [rows], "strides": [stride] }],
            });
        });
        unknown.verify(0);
        unknown.respell(&format!("\"strides\":[{stride}]}}]}}"), "\"strides\":[0]}]}");
        unknown.assert_refused(&["no node shows which outputs", "gate_up_proj"]);
    }
}

/// The keys' projection stands in for `kv_b_proj`, with 2 heads whose first 3 rows are keys.
#[test]
fn latent_attentions_projection_is_put_together_by_heads() {
    let unknown = Unknown::new("mistral", TRACE);
    unknown.respell("k_proj.weight", "kv_b_proj.weight");
    unknown.edit_weights(|file| {
        mark_as_mlx(file);
        for module in [0, 1].map(|layer| format!("model.layers.{layer}.self_attn")) {
            let whole = file.tensors.remove(&format!("{module}.k_proj.weight")).unwrap();
            let (head, rank) = (whole.shape[0] / 2, whole.shape[1]);
            let part = |first: usize, rows: usize| {
                gathered(&[&whole], &[2, rows, rank], |i| {
                    (i / (rows * rank) * head + first) * rank + i % (rows * rank)
                })
            };
            file.tensors.insert(format!("{module}.embed_q.weight"), transposed(&part(0, 3)));
            file.tensors.insert(format!("{module}.unembed_out.weight"), part(3, head - 3));
        }
    });
    unknown.verify(0);
}

#[test]
fn other_names_are_followed_only_in_mlx_and_only_if_one_fits() {
    let unknown = Unknown::new("mistral", TRACE);
    for (old, new) in [("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")] {
        unknown.respell(&format!("mlp.{old}.weight"), &format!("feed_forward.{new}.weight"));
    }
    unknown.assert_refused(&["no tensor model.layers.0.feed_forward.w1.weight"]);
    unknown.edit_weights(mark_as_mlx);
    unknown.verify(0);
    unknown.edit_weights(|file| {
        let copy = file.tensors["model.layers.1.mlp.up_proj.weight"].clone();
        file.tensors.insert("model.layers.1.shared_mlp.up_proj.weight".to_owned(), copy);
    });
    unknown.assert_refused(&["could be model.layers.1.mlp.up_proj.weight or model.layers.1.shared_mlp"]);
}

#[test]
fn one_stored_tensor_does_not_stand_for_two() {
    let unknown = Unknown::new("mistral", TRACE);
    unknown.respell("1.mlp.gate_proj.weight", "1.mlp.w3.weight");
    unknown.edit_weights(|file| {
        mark_as_mlx(file);
        rename(&mut file.tensors, |name| name.replace("1.mlp.gate_proj", "1.mlp.up_proj"));
    });
    unknown.assert_refused(&["has only model.layers.1.mlp.up_proj.weight for both"]);
}

#[test]
fn multipliers_that_mlx_folds_into_the_weights_are_refused() {
    let unknown = Unknown::new("qwen3-mlx-4bit", MLX_TRACE);
    unknown.set("ssm_multipliers", json!([0.5, 1]));
    unknown.assert_refused(&["ssm_multipliers", "the original checkpoint"]);
}
