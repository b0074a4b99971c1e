//! `layerdiff weights`.

use std::fs;

use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, json, path_in, run};

type Tensors = Vec<(String, Vec<usize>, Vec<f32>)>;

fn read(path: &str) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let values = |view: &TensorView| {
        view.data().as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
    };
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .iter()
        .map(|(name, view)| (name.to_owned(), view.shape().to_vec(), values(&view)))
        .collect()
}

/// An f32 copy of a fixture, with the tensor whose name ends in `suffix` changed.
fn converted(family: &str, suffix: &str, change: impl Fn(&mut Vec<f32>, usize)) -> TempDir {
    copy_of(fixture(family), suffix, change)
}

fn copy_of(source: String, suffix: &str, change: impl Fn(&mut Vec<f32>, usize)) -> TempDir {
    let folder = TempDir::new().unwrap();
    let path = path_in(&folder, "model.safetensors");
    run(&["weights", &source, "--export", &path], 0);
    let mut config: Value =
        serde_json::from_slice(&fs::read(format!("{source}/config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().retain(|key, _| !key.starts_with("quantization"));
    fs::write(path_in(&folder, "config.json"), config.to_string()).unwrap();
    let mut tensors = read(&path);
    tensors
        .iter_mut()
        .filter(|(name, ..)| name.ends_with(suffix))
        .for_each(|(_, shape, values)| change(values, shape[shape.len() - 1]));
    let bytes: Vec<Vec<u8>> = tensors
        .iter()
        .map(|(.., values)| values.iter().flat_map(|value| value.to_le_bytes()).collect())
        .collect();
    let views = tensors
        .iter()
        .zip(&bytes)
        .map(|((name, shape, _), bytes)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    folder
}

#[test]
fn an_export_holds_the_weights_that_mlx_ran() {
    for family in ["qwen3-mlx-4bit", "llama-mlx-floats"] {
        let copy = converted(family, "", |_, _| {});
        let report = json(&["weights", &fixture(family), &path_in(&copy, "")], 0);
        assert_eq!(
            (&report["runs"][0]["largest_noise"][0], &report["runs"][0]["unjudged"]),
            (&json!(0.0), &json!([]))
        );
    }
    // MLX's own lookups are rows of the exported table, rounded to bf16.
    let copy = converted("qwen3-mlx-4bit", "", |_, _| {});
    let tensors = read(&path_in(&copy, "model.safetensors"));
    let (_, shape, table) = tensors.iter().find(|(name, ..)| name == "model.embed_tokens.weight").unwrap();
    let bytes = fs::read(fixture("qwen3-mlx-4bit/mlx.trace.safetensors")).unwrap();
    let trace = SafeTensors::deserialize(&bytes).unwrap();
    let row = &table[trace.tensor("1/tokens").unwrap().data()[0] as usize * shape[1]..][..shape[1]];
    let looked_up = layerdiff::Precision::Bf16.decode(trace.tensor("1/model.embed_tokens").unwrap().data());
    let largest = row.iter().fold(0.0_f32, |largest, w| largest.max(w.abs()));
    assert!(row.iter().zip(looked_up).all(|(ours, theirs)| (ours - theirs).abs() <= largest / 64.0));
}

#[test]
fn an_audit_lists_formats_and_finds_nan_and_zeros() {
    let report = json(&["weights", &fixture("qwen3-mlx-4bit")], 0);
    assert!(
        report["runs"][0]["formats"]
            .as_object()
            .unwrap()
            .keys()
            .any(|format| format.starts_with("4-bit affine"))
    );
    let damaged = converted("qwen3", "1.mlp.up_proj.weight", |values, columns| {
        values[3 * columns + 1] = f32::NAN;
        values[5 * columns..][..32].fill(0.0);
    });
    let report = json(&["weights", &path_in(&damaged, "")], 1);
    assert_eq!(report["runs"][0]["faults"][0]["tap"], "model.layers.1.mlp.up_proj.weight");
    assert_eq!(report["runs"][0]["faults"][0]["pattern"], "values that are NaN or infinite: 1, from row 3");
    assert_eq!(
        report["runs"][0]["warnings"][0],
        "model.layers.1.mlp.up_proj.weight: blocks of 32 zeros: 1, from row 5"
    );
    run(&["weights", &fixture("qwen3"), &path_in(&damaged, "")], 1);
}

#[test]
fn conversion_mistakes_are_named_through_quantization_noise() {
    const FAMILY: &str = "qwen3-mlx-4bit";
    let config: Value =
        serde_json::from_slice(&fs::read(fixture(&format!("{FAMILY}/config.json"))).unwrap()).unwrap();
    let head = config["head_dim"].as_u64().unwrap() as usize;
    let noise = |values: &mut Vec<f32>| {
        values.iter_mut().enumerate().for_each(|(index, w)| *w *= 1.0 + 0.1 * (index as f32).sin())
    };
    let permute = |values: &mut Vec<f32>, columns: usize| {
        let source = |row: usize| row / head * head + row % 2 * head / 2 + row % head / 2;
        *values = (0..values.len())
            .map(|index| values[source(index / columns) * columns + index % columns])
            .collect();
        noise(values);
    };
    let cause_of = |folder: TempDir| {
        let report = json(&["weights", &fixture(FAMILY), &path_in(&folder, "")], 1);
        report["runs"][0]["faults"][0]["causes"][0]["id"]
            .as_str()
            .unwrap_or_else(|| panic!("{report:#}"))
            .to_owned()
    };
    let shifted = |by: f32| {
        converted(FAMILY, "input_layernorm.weight", move |values, _| values.iter_mut().for_each(|w| *w += by))
    };
    let noisy = converted(FAMILY, "proj.weight", |values, _| noise(values));
    run(&["weights", &fixture(FAMILY), &path_in(&noisy, "")], 0);
    assert_eq!(cause_of(converted(FAMILY, "q_proj.weight", permute)), "qk-permutation");
    assert_eq!(cause_of(shifted(1.0)), "norm-one-added");
    assert_eq!(cause_of(shifted(-1.0)), "norm-one-missing");
    assert_eq!(
        cause_of(converted(FAMILY, "o_proj.weight", |values, _| values.iter_mut().for_each(|w| *w *= 1.05))),
        "scaled"
    );

    let mut changed: Value =
        serde_json::from_slice(&fs::read(path_in(&noisy, "config.json")).unwrap()).unwrap();
    changed["rms_norm_eps"] = json!(0.25);
    fs::write(path_in(&noisy, "config.json"), changed.to_string()).unwrap();
    assert_eq!(cause_of(noisy), "changed-setting");
}

#[test]
fn a_transpose_is_named_in_a_family_without_a_graph() {
    let save = |shape: [usize; 2], value: fn(usize, usize) -> f32| {
        let folder = TempDir::new().unwrap();
        let bytes: Vec<u8> =
            (0..40 * 24).flat_map(|index| value(index / shape[1], index % shape[1]).to_le_bytes()).collect();
        let view = TensorView::new(Dtype::F32, shape.to_vec(), &bytes).unwrap();
        fs::write(
            path_in(&folder, "model.safetensors"),
            safetensors::serialize([("fc.weight", view)], None).unwrap(),
        )
        .unwrap();
        fs::write(path_in(&folder, "config.json"), r#"{"model_type": "unheard_of"}"#).unwrap();
        folder
    };
    let right = save([40, 24], |row, column| ((row * 31 + column * column) as f32).sin());
    let wrong = save([24, 40], |column, row| ((row * 31 + column * column) as f32).sin());
    let report = json(&["weights", &path_in(&right, ""), &path_in(&wrong, "")], 1);
    assert_eq!(report["runs"][0]["faults"][0]["causes"][0]["id"], "transposed");
    assert_refused(
        &["weights", &path_in(&right, ""), "--export", &path_in(&right, "model.safetensors")],
        &["checkpoint"],
    );
}

#[test]
fn a_layer_scalar_may_be_rounded() {
    for (factor, code) in [(1.003, 0), (1.02, 1)] {
        let copy = converted("gemma4", "layer_scalar", |values, _| values[0] *= factor);
        run(&["weights", &fixture("gemma4"), &path_in(&copy, "")], code);
    }
}

#[test]
fn a_hole_in_a_file_is_a_fault_and_padding_is_not() {
    let with_zeros = |range: fn(usize) -> std::ops::Range<usize>| {
        converted("qwen3", "1.mlp.up_proj.weight", move |values, columns| values[range(columns)].fill(0.0))
    };
    run(&["weights", &path_in(&with_zeros(|columns| 2 * columns..4 * columns), "")], 0);
    let empty = converted("qwen3", "1.mlp.up_proj.weight", |values, _| values.fill(0.0));
    run(&["weights", &path_in(&empty, "")], 3);
    let empty = converted("qwen3", "_proj.weight", |values, _| values.fill(0.0));
    assert_eq!(
        json(&["weights", &path_in(&empty, "")], 1)["runs"][0]["faults"][0]["causes"][0]["id"],
        "unwritten"
    );
}

#[test]
fn noise_in_every_layer_proves_nothing_and_noise_in_one_is_a_fault() {
    let to_four_bits = |values: &mut Vec<f32>, _| {
        for group in values.chunks_mut(32) {
            let step = group.iter().fold(0.0_f32, |largest, w| largest.max(w.abs())) / 7.0;
            group.iter_mut().for_each(|w| *w = (*w / step).round() * step);
        }
    };
    for (tensors, code) in [("proj.weight", 3), ("1.mlp.up_proj.weight", 1)] {
        run(&["weights", &fixture("qwen3"), &path_in(&converted("qwen3", tensors, to_four_bits), "")], code);
    }
}

#[test]
fn an_experts_factor_counts_with_its_last_matrix() {
    let times = |source, suffix, factor: f32| {
        copy_of(source, suffix, |values, _| values.iter_mut().for_each(|w| *w *= factor))
    };
    let doubled = times(fixture("gemma4_moe"), "per_expert_scale", 2.0);
    let report = json(&["weights", &fixture("gemma4_moe"), &path_in(&doubled, "")], 1);
    assert_eq!(report["runs"][0]["faults"][0]["causes"][0]["id"], "scaled");
    let folded = times(path_in(&doubled, ""), "experts.down_proj", 0.5);
    run(&["weights", &fixture("gemma4_moe"), &path_in(&folded, "")], 0);
}

#[test]
fn far_more_noise_than_a_format_leaves_does_not_pass() {
    let damaged = converted("qwen3-mlx-4bit", "1.mlp.up_proj.weight", |values, _| {
        values.iter_mut().step_by(4).for_each(|w| *w = 0.0)
    });
    run(&["weights", &fixture("qwen3-mlx-4bit"), &path_in(&damaged, "")], 3);
}

#[test]
fn noise_in_one_group_of_columns_does_not_pass() {
    let damaged = converted("qwen3-mlx-4bit", "1.mlp.down_proj.weight", |values, columns| {
        let factors = [0.72, 1.28].into_iter().cycle();
        values
            .chunks_mut(columns)
            .zip(factors)
            .for_each(|(row, by)| row[..64].iter_mut().for_each(|w| *w *= by));
    });
    let report = json(&["weights", &fixture("qwen3-mlx-4bit"), &path_in(&damaged, "")], 3);
    assert!(
        report["runs"][0]["doubts"][0]["pattern"].as_str().unwrap().contains("group of columns"),
        "{report}"
    );
}

#[test]
fn without_a_graph_the_stated_settings_are_compared() {
    let with = |settings: Value| {
        let folder = converted("qwen3", "", |_, _| {});
        fs::write(
            path_in(&folder, "config.json"),
            json!({"model_type": "unheard_of", "text_config": settings}).to_string(),
        )
        .unwrap();
        folder
    };
    let original = with(json!({"rms_norm_eps": 1e-6, "pad_token_id": 0, "hidden_act": "silu"}));
    for (settings, code) in [
        (json!({"rms_norm_eps": 1e-6, "pad_token_id": 1, "is_decoder": false}), 0),
        (json!({"rms_norm_eps": 1e-6, "hidden_act": "gelu"}), 3),
        (json!({"rms_norm_eps": 1e-6, "rope_scaling": {"factor": 8}}), 3),
        (json!({"rms_norm_eps": 1e-5}), 1),
    ] {
        run(&["weights", &path_in(&original, ""), &path_in(&with(settings), "")], code);
    }
}
