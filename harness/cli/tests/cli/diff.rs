//! The verdicts of `diff`.

use serde_json::json;
use tempfile::tempdir;

use crate::diff_dumps::{Run, trusted};
use crate::program::{assert_refused, fixture, json, run};

/// Scales `taps` from `position` on.
fn scaled(precision: &str, taps: &[&str], position: usize, factor: f32) -> Run {
    let mut values = Run::load(precision);
    for tap in taps {
        let round = |value: f32| precision.parse::<layerdiff::Precision>().unwrap().round(value);
        values.taps.get_mut(*tap).unwrap()[position..]
            .iter_mut()
            .flatten()
            .for_each(|value| *value = round(*value * factor));
    }
    values
}

#[test]
fn healthy_bf16_passes_in_every_family() {
    for family in ["llama", "mistral", "qwen2", "qwen3"] {
        let [a, b] =
            ["f32", "bf16"].map(|precision| fixture(&format!("{family}/{precision}.trace.safetensors")));
        assert_eq!(json(&["diff", &a, &b], 0)["runs"][0]["precisions"], json!(["f32", "bf16"]));
        json(&["diff", &b, &a], 0);
    }
}

#[test]
fn the_first_tap_and_token_are_found_across_other_steps_and_a_rollback() {
    let (folder, steps) = (tempdir().unwrap(), [0..3, 3..9, 6..7, 7..12]);
    let healthy = Run::load("f32").save(&folder, "healthy.safetensors", &steps);
    assert_eq!(json(&["diff", &trusted(), &healthy], 0)["runs"][0]["tokens"], 15);

    let taps = ["model.layers.1.mlp.up_proj", "model.layers.1"];
    let broken = scaled("f32", &taps, 10, 1.01).save(&folder, "broken.safetensors", &steps);
    let fault = &json(&["diff", &trusted(), &broken], 1)["runs"][0]["faults"][0];
    assert_eq!([&fault["tap"], &fault["step"], &fault["position"]], [&json!(taps[0]), &json!(3), &json!(10)]);
    assert!((fault["error"].as_f64().unwrap() - 0.01).abs() < 1e-6, "{fault}");
}

#[test]
fn a_finite_mask_hides_no_error_in_the_other_logits() {
    let folder = tempdir().unwrap();
    let [healthy, broken] = [1.0, 2.0].map(|factor| {
        let mut run = scaled("f32", &["logits"], 0, factor);
        run.taps.get_mut("logits").unwrap().iter_mut().for_each(|row| row[3] = -1e9);
        run.save(&folder, &format!("{factor}.safetensors"), &[0..11, 11..12])
    });
    json(&["diff", &healthy, &healthy], 0);
    assert_eq!(json(&["diff", &healthy, &broken], 1)["runs"][0]["faults"][0]["tap"], "logits");
}

#[test]
fn a_twin_finds_what_bf16_hides() {
    let (folder, tap) = (tempdir().unwrap(), "model.layers.1.input_layernorm");
    let broken = scaled("bf16", &[tap], 0, 1.04).save(&folder, "b.safetensors", &[0..11, 11..12]);
    json(&["diff", &trusted(), &broken], 0);
    let twin = fixture("llama/bf16.trace.safetensors");
    assert_eq!(json(&["diff", &trusted(), &broken, "--twin", &twin], 1)["runs"][0]["faults"][0]["tap"], tap);
    assert!(run(&["diff", &trusted(), &twin, "--twin", &trusted()], 0).stdout.contains("twin was not used"));
}

#[test]
fn a_jump_that_quantization_explains_proves_nothing() {
    let (folder, tap) = (tempdir().unwrap(), "model.layers.0.self_attn.q_proj");
    let coarse = scaled("f32", &[tap], 0, 1.005).save(&folder, "b.safetensors", &[0..11, 11..12]);
    assert_eq!(json(&["diff", &trusted(), &coarse], 3)["runs"][0]["doubts"][0]["tap"], tap);
    json(&["diff", &trusted(), &coarse, "--allow", "int8-activations"], 0);
}

#[test]
fn a_tensor_that_nothing_inherits_proves_nothing() {
    let folder = tempdir().unwrap();
    let other =
        scaled("f32", &["model.embed_tokens"], 0, 32.0).save(&folder, "b.safetensors", &[0..11, 11..12]);
    assert!(run(&["diff", &trusted(), &other], 3).stdout.contains("layer's output agrees"));
}

#[test]
fn an_embedding_may_be_recorded_before_or_after_its_scale() {
    let folder = tempdir().unwrap();
    let other = scaled("f32", &["model.embed_tokens"], 0, 32_f32.sqrt()).save(
        &folder,
        "b.safetensors",
        &[0..11, 11..12],
    );
    assert_eq!(json(&["diff", &trusted(), &other], 0)["runs"][0]["unjudged"], json!(["model.embed_tokens"]));
}

#[test]
fn nan_is_a_fault_on_one_side_and_no_pass_on_both() {
    let (folder, tap) = (tempdir().unwrap(), "model.layers.0.mlp.down_proj");
    let broken = scaled("f32", &[tap], 11, f32::NAN).save(&folder, "b.safetensors", &[0..11, 11..12]);
    let fault = &json(&["diff", &trusted(), &broken], 1)["runs"][0]["faults"][0];
    assert_eq!((&fault["tap"], &fault["position"]), (&json!(tap), &json!(11)));
    json(&["diff", &broken, &broken], 3);
}

#[test]
fn token_ids_come_first() {
    let (folder, mut values) = (tempdir().unwrap(), scaled("f32", &["model.layers.0"], 6, -1.0));
    values.tokens[6] += 1;
    let report = json(&["diff", &trusted(), &values.save(&folder, "b.safetensors", &[0..11, 11..12])], 3);
    assert_eq!(report["runs"][0]["tokens"], 6);
    assert!(report["runs"][0]["reason"].as_str().unwrap().contains("differ at position 6"));

    let mut values = Run::load("f32");
    values.tokens.insert(0, 349);
    assert_refused(
        &["diff", &trusted(), &values.save(&folder, "b.safetensors", &[0..11, 11..12])],
        &["position 0", "BOS"],
    );
}

#[test]
fn kl_is_that_of_the_formula() {
    let folder = tempdir().unwrap();
    let save = |file, logits: [f32; 2]| {
        let taps = [("logits".to_owned(), vec![logits.to_vec(); 2])].into();
        Run { tokens: vec![1, 1], taps }.save(&folder, file, &[0..1, 1..2])
    };
    // (1/2, 1/2) against (1/4, 3/4).
    let (a, b) = (save("a.safetensors", [9.0, 9.0]), save("b.safetensors", [9.0, 9.0 + 3_f32.ln()]));
    let logits = &json(&["diff", &a, &b], 3)["runs"][0]["logits"];
    assert!((logits["kl"].as_f64().unwrap() - 0.5 * (4.0_f64 / 3.0).ln()).abs() < 1e-6, "{logits}");
    assert_eq!((&logits["top"][0]["id"], &logits["agreement"]), (&json!(1), &json!([0, 2])));
}
