//! `verify` on a family that has no graph: fixtures under another `model_type`, with traces altered in place.

#[path = "cli/program.rs"]
mod program;

use std::fs;

use layerdiff::Precision;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, json, path_in, run};

const TRACE: &str = "f32.trace.safetensors";

struct Unknown {
    folder: TempDir,
    model: String,
    trace: String,
}

impl Unknown {
    fn new(name: &str, trace: &str) -> Self {
        let folder = TempDir::new().unwrap();
        for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        Self { model: path_in(&folder, ""), trace: path_in(&folder, trace), folder }
            .with("model_type", json!("unheard_of"))
    }

    fn with(self, key: &str, value: Value) -> Self {
        let path = path_in(&self.folder, "config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config[key] = value;
        fs::write(path, config.to_string()).unwrap();
        self
    }

    /// Changes each value of the tensors in `file` whose keys end in `suffix`.
    fn alter_in(&self, file: &str, suffix: &str, change: impl Fn(f32) -> f32) {
        let mut bytes = fs::read(file).unwrap();
        let (length, header) = SafeTensors::read_metadata(&bytes).unwrap();
        for (_, info) in header.tensors().into_iter().filter(|(key, _)| key.ends_with(suffix)) {
            let precision: Precision = info.dtype.to_string().to_lowercase().parse().unwrap();
            let stored = &mut bytes[8 + length..][info.data_offsets.0..info.data_offsets.1];
            let values: Vec<f32> = precision.decode(stored).into_iter().map(&change).collect();
            stored.copy_from_slice(&precision.encode(&values));
        }
        fs::write(file, bytes).unwrap();
    }

    fn alter(&self, suffix: &str, change: impl Fn(f32) -> f32) {
        self.alter_in(&self.trace, suffix, change);
    }

    fn alter_weights(&self, suffix: &str, change: impl Fn(f32) -> f32) {
        self.alter_in(&path_in(&self.folder, "model.safetensors"), suffix, change);
    }

    #[track_caller]
    fn verify(&self, code: i32) -> Value {
        json(&["verify", &self.model, &self.trace], code)["runs"][0].take()
    }
}

fn faults(run: &Value) -> Vec<&str> {
    run["faults"].as_array().unwrap().iter().map(|fault| fault["tap"].as_str().unwrap()).collect()
}

fn is_unjudged(run: &Value, tap: &str) -> bool {
    run["unjudged"].as_array().unwrap().contains(&json!(tap))
}

#[test]
fn every_module_is_judged_and_the_rest_is_listed() {
    // Two layers of seven projections and two or four norms, the embedding, the last norm, and a head
    // unless MLX ties it.
    let cases = [
        ("llama", TRACE, 21),
        ("qwen3", "bf16.trace.safetensors", 25),
        ("qwen3-mlx-4bit", "mlx.trace.safetensors", 24),
        ("qwen2-mlx-mixed", "mlx.trace.safetensors", 21),
    ];
    for (name, trace, modules) in cases {
        let run = Unknown::new(name, trace).verify(3);
        assert_eq!(run["judged"], 4 * modules, "{name}");
        for tap in ["self_attn.q_rope", "self_attn.o_proj:in", "mlp.down_proj:in"] {
            assert!(is_unjudged(&run, &format!("model.layers.1.{tap}")), "{name} {tap}");
        }
        assert!(!is_unjudged(&run, "model.layers.1.mlp"), "it is a copy of down_proj");
    }
}

#[test]
fn only_verify_goes_on_and_it_says_why() {
    let unknown = Unknown::new("qwen3", TRACE);
    assert!(unknown.verify(3)["reason"].as_str().unwrap().contains("family has no graph"));
    let knowingly = ["verify", &unknown.model, &unknown.trace, "--ignore", "*"];
    assert!(run(&knowingly, 0).stdout.starts_with("PASS"));
    assert!(json(&knowingly, 0)["runs"][0]["ignored"].to_string().contains("o_proj:in"));
    assert_refused(&["check", &unknown.model, "--backend", "cpu"], &["unheard_of"]);
    assert_refused(&["record", &unknown.model, "-o", &unknown.trace], &["unheard_of"]);
}

#[test]
fn a_known_family_with_an_unknown_setting_is_refused() {
    let known =
        Unknown::new("qwen3", TRACE).with("model_type", json!("qwen3")).with("hidden_act", json!("mish"));
    assert_refused(&["verify", &known.model, &known.trace], &["hidden_act"]);
}

#[test]
fn small_errors_are_located_in_the_order_of_the_model() {
    let taps = [
        "model.embed_tokens",
        "model.layers.0.self_attn.k_norm",
        "model.layers.0.mlp.up_proj",
        "model.layers.1.input_layernorm",
        "model.norm",
        "lm_head",
    ];
    for trace in [TRACE, "bf16.trace.safetensors"] {
        let unknown = Unknown::new("qwen3", trace);
        taps.iter().for_each(|tap| unknown.alter(tap, |y| y * 1.01));
        assert_eq!(faults(&unknown.verify(1)), taps);
    }
}

#[test]
fn siblings_tell_a_gross_fault_from_an_unknown_form() {
    let (first, second) = ("model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj");
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.alter(second, f32::cos);
    assert_eq!(faults(&unknown.verify(1)), [second]);
    unknown.alter(first, f32::cos);
    let run = unknown.verify(3);
    assert!(is_unjudged(&run, first) && is_unjudged(&run, second));
}

#[test]
fn norms_may_add_one_to_their_weights() {
    // These weights are bf16 values stored as f16, so taking 1 off is exact.
    let unknown = Unknown::new("mistral", TRACE);
    unknown.alter_weights("norm.weight", |w| w - 1.0);
    let run = unknown.verify(3);
    assert_eq!(run["judged"], 84);
    assert!(run["warnings"][0].as_str().unwrap().contains("RMSNorm with 1 + w"));

    // With one layer for each form, neither can be blamed.
    unknown.alter_weights("0.input_layernorm.weight", |w| w + 1.0);
    assert!(is_unjudged(&unknown.verify(3), "model.layers.1.input_layernorm"));
}

#[test]
fn dense_weights_are_judged_under_another_librarys_quantization() {
    let run = Unknown::new("qwen3", TRACE).with("quantization_config", json!({})).verify(3);
    assert_eq!(run["judged"], 100);
}

#[test]
fn an_eps_that_is_not_the_configs_is_named() {
    let unknown = Unknown::new("mistral", TRACE);
    let path = path_in(&unknown.folder, "config.json");
    fs::write(path, json!({"model_type": "x", "text_config": {"norm_epsilon": 1e-3}}).to_string()).unwrap();
    let run = unknown.verify(1);
    assert_eq!(faults(&run)[0], "model.layers.0.input_layernorm");
    assert_eq!(run["faults"][0]["causes"][0]["id"], "norm-eps");
}

#[test]
fn what_proves_nothing_does_not_pass() {
    let unknown = Unknown::new("qwen3", TRACE);
    unknown.alter("1.self_attn.o_proj:in", |_| f32::NAN);
    assert!(unknown.verify(3)["reason"].as_str().unwrap().starts_with("model.layers.1.self_attn.o_proj:in"));

    let unknown = Unknown::new("qwen3", TRACE);
    unknown.alter("_proj", f32::cos);
    assert!(unknown.verify(3)["reason"].as_str().unwrap().contains("fits no known form"));
    run(&["verify", &unknown.model, &unknown.trace, "--ignore", "*"], 3);

    let unknown = Unknown::new("qwen3", TRACE);
    unknown.alter_weights("weight", |w| (40.0 * w).sin());
    assert_refused(&["verify", &unknown.model, &unknown.trace], &["does not belong"]);

    let unknown =
        Unknown::new("qwen3-mlx-4bit", "mlx.trace.safetensors").with("quantization", json!({"mode": "int7"}));
    assert!(unknown.verify(3)["gaps"].to_string().contains("cannot be read"));

    let unknown = Unknown::new("qwen3", TRACE);
    run(&["verify", &unknown.model, &fixture("mistral/f32.trace.safetensors")], 3);
}
