//! A model with an indexer, LongRoPE and every option of attention, whose traces are judged with taps missing.

use layerdiff::{Check, Cpu, Model, Precision, Run, Schedule, Verdict};
use layerdiff_model::TensorFile;
use serde_json::{Value, json};

use crate::edited::{Edited, causes, fixture, taps};

const ATTENTION: &str = "model.layers.0.self_attn";
const IDS: &str = "model.layers.0.self_attn.indexer.topk_ids";
const RESULT: &str = "model.layers.0.self_attn.o_proj:in";

/// One layer, on some weights of the Llama fixture. `rope` and `attention` replace settings of those ops.
pub fn model(rope: Value, attention: Value) -> Model {
    let file = |name: &str| std::fs::read_to_string(fixture("llama").join(name)).unwrap();
    let vocabulary = &serde_json::from_str::<Value>(&file("config.json")).unwrap()["vocab_size"];
    let table = json!({"tensor": "model.embed_tokens.weight", "shape": [vocabulary, 32]});
    let name = |inner: &str| format!("{ATTENTION}.{inner}");
    let node = |own: &str, inputs: &[&str], mut settings: Value, changes: &Value| {
        (settings["name"], settings["inputs"]) =
            (name(own).into(), inputs.iter().map(|it| name(it)).collect());
        changes.as_object().into_iter().flatten().for_each(|(key, value)| settings[key] = value.clone());
        settings
    };
    let project = |own: &str, matrix: &str, first: usize, rows: usize| {
        let rows = json!([{"start": first, "shape": [rows], "strides": [1]}]);
        let weight =
            json!({"tensor": format!("model.layers.{matrix}_proj.weight"), "shape": [72, 32], "rows": rows});
        node(own, &["norm"], json!({"op": "matmul", "weight": weight}), &Value::Null)
    };
    let rotate = json!({
        "op": "general_rope", "head_dim": 8, "rotary_dim": 6, "theta": 100, "adjacent": true, "first": 2, "amplitude": 1.2,
        "scaling": "divided", "factors": [1, 1.5, 2], "long_factors": [2, 3, 5], "long_from": 23,
    });
    let choose = json!({"op": "choose_keys", "heads": 12, "head_dim": 6, "count": 8});
    let attend = json!({
        "op": "general_attention", "heads": 6, "kv_heads": 2, "head_dim": 8, "value_dim": 12, "scale": 0.35, "chunk": 16,
        "sinks": [0.5, -1, 2, 0, 1, 1.5], "slopes": [0.25, 0.0625, 0.015625, 0.00390625, 0.5, 0.1], "distances": 4,
        "chosen_keys": 8,
    });
    let mut inputs = vec!["q_rope", "k_rope", "v_proj", "bias", "indexer.topk_ids"];
    inputs.retain(|&input| input != "bias" || attention.get("distances").is_none());
    let down = json!({"tensor": "model.layers.0.mlp.down_proj.weight", "shape": [32, 72]});
    let layer = [
        json!({"name": name("norm"), "op": "rms_norm", "inputs": ["model.embed_tokens"], "eps": 1e-6, "weight": {"fill": 1, "length": 32}}),
        project("q_proj", "0.mlp.gate", 0, 48),
        project("k_proj", "0.mlp.gate", 48, 16),
        project("v_proj", "0.mlp.up", 0, 24),
        project("bias", "0.mlp.up", 24, 24),
        project("indexer.q", "1.mlp.gate", 0, 72),
        project("indexer.k", "1.mlp.up", 0, 6),
        project("indexer.weights", "1.mlp.up", 6, 12),
        node("q_rope", &["q_proj"], rotate.clone(), &rope),
        node("k_rope", &["k_proj"], rotate, &rope),
        node("indexer.topk_ids", &["indexer.q", "indexer.k", "indexer.weights"], choose, &Value::Null),
        node("o_proj:in", &inputs, attend, &attention),
        node("o_proj", &["o_proj:in"], json!({"op": "matmul", "weight": down}), &Value::Null),
        json!({"name": "model.layers.0", "op": "add", "inputs": ["model.embed_tokens", name("o_proj")]}),
    ];
    let index: Value = serde_json::from_str(&file("model.safetensors.index.json")).unwrap();
    let graph = json!({
        "format": "layerdiff-graph", "version": 1, "family": "indexed", "source": "a test", "vocabulary": vocabulary,
        "unused": Vec::from_iter(index["weight_map"].as_object().unwrap().keys()),
        "blocks": [
            {"layer": null, "nodes": [{"name": "model.embed_tokens", "op": "embed", "weight": table}]},
            {"layer": 0, "nodes": layer},
            {"layer": null, "nodes": [{"name": "lm_head", "op": "matmul", "inputs": ["model.layers.0"], "weight": table}]},
        ],
    });
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, graph.to_string()).unwrap();
    Model::with_graph(fixture("llama").to_str().unwrap(), &path).unwrap()
}

fn usual() -> Model {
    model(Value::Null, Value::Null)
}

/// A trace of `engine` in steps of these `widths`, perhaps with a planted fault, to be held against the usual model.
fn recorded(engine: &Model, precision: Precision, widths: &[usize], fault: Option<&str>) -> Edited {
    let mut tokens = (1..).map(|index| index * 7 % 47);
    let steps = Vec::from_iter(widths.iter().map(|&width| Vec::from_iter(tokens.by_ref().take(width))));
    let check = Check::new(engine).schedule(Schedule::consecutive(steps.iter().map(Vec::as_slice)));
    let check = fault.iter().fold(check, |check, id| check.inject(format!("{id}@0").parse().unwrap()));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.safetensors");
    check.activations(precision).record(Cpu, &path).unwrap();
    Edited { model: usual(), file: TensorFile::open(&path).unwrap() }
}

const STEPS: [usize; 4] = [19, 1, 1, 5];

fn without(trace: Edited, part: &str) -> Run {
    trace.keep(|tap| !tap.contains(part)).run()
}

#[test]
fn a_choice_is_judged_through_its_unrecorded_inputs() {
    let is_kept = |tap: &str| !tap.contains("indexer") || tap == IDS;
    for precision in Precision::ALL {
        let run = recorded(&usual(), precision, &STEPS, None).keep(is_kept).run();
        assert_eq!(run.verdict, Verdict::Pass, "{run:#?}");
        let run = recorded(&usual(), precision, &STEPS, Some("indexer-no-relu")).keep(is_kept).run();
        assert_eq!((taps(&run), causes(&run)), (vec![IDS], vec!["indexer-no-relu"]), "{precision}");
    }
}

#[test]
fn without_the_ids_every_clear_row_is_judged() {
    assert_eq!(without(recorded(&usual(), Precision::F32, &STEPS, None), "indexer").verdict, Verdict::Pass);
    let run = without(recorded(&usual(), Precision::F32, &STEPS, Some("indexer-no-weights")), "indexer");
    assert_eq!((taps(&run), causes(&run)), (vec![RESULT], vec!["indexer-no-weights"]));
    for precision in [Precision::F16, Precision::Bf16] {
        // Within the budget every key is chosen.
        assert_eq!(without(recorded(&usual(), precision, &[7, 1], None), "indexer").verdict, Verdict::Pass);
        let run = without(recorded(&usual(), precision, &STEPS, None), "indexer");
        assert!(
            run.faults.is_empty() && run.gaps.iter().all(|gap| gap.reason.contains("topk_ids")),
            "{run:#?}"
        );
        let run = without(recorded(&usual(), precision, &STEPS, Some("attention-choice-ignored")), "indexer");
        assert_eq!(taps(&run), [RESULT], "{precision}");
    }
}

/// The indexer's inputs are exact here, so only the choice lies between the taps.
#[test]
fn a_wrong_choice_that_was_not_recorded_is_not_blamed_on_attention_alone() {
    let run = without(recorded(&usual(), Precision::F32, &STEPS, Some("indexer-lowest")), "topk_ids");
    assert_eq!(
        (causes(&run), &run.faults[0].missing_taps[..]),
        (vec!["indexer-lowest"], &[IDS.to_owned()][..])
    );
}

#[test]
fn mistakes_are_named_from_the_layers_output() {
    let is_kept = |tap: &str| !tap.starts_with(ATTENTION) || tap == IDS;
    for precision in [Precision::F32, Precision::Bf16] {
        assert_eq!(recorded(&usual(), precision, &STEPS, None).keep(is_kept).run().verdict, Verdict::Pass);
        for id in [
            "attention-sinks-ignored",
            "attention-alibi-reversed",
            "attention-bias-ignored",
            "attention-scale",
        ] {
            let run = recorded(&usual(), precision, &STEPS, Some(id)).keep(is_kept).run();
            assert!(
                taps(&run) == ["model.layers.0"] && causes(&run).contains(&id),
                "{id} in {precision}: {run:#?}"
            );
        }
    }
}

#[test]
fn other_ways_of_switching_to_the_long_factors_are_doubts() {
    for (rope, id) in [
        (json!({"long_from": 0}), "rope-long-factors"),
        (json!({"long_by_row": true}), "rope-factors-by-row"),
    ] {
        let engine = model(rope, Value::Null);
        for missing in ["nothing", "_rope"] {
            let run = without(recorded(&engine, Precision::F32, &STEPS, None), missing);
            assert!(run.verdict == Verdict::Inconclusive && run.doubts[0].causes[0].id == id, "{run:#?}");
        }
        // A real fault still shows.
        let run = recorded(&engine, Precision::F32, &STEPS, Some("attention-sinks-ignored")).run();
        assert_eq!((taps(&run), run.doubts.len()), (vec![RESULT], 1));
    }
    let run = recorded(&model(json!({"long_from": 99}), Value::Null), Precision::F32, &STEPS, None).run();
    assert_eq!((run.verdict, causes(&run)[0]), (Verdict::Fail, "rope-short-factors"));
}
