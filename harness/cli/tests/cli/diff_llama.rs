//! llama.cpp's dumps, held against transformers' trace.

use serde_json::json;
use tempfile::tempdir;

use crate::diff_dumps::{Run, floats, ints, llama_index, llama_text, trusted, write};
use crate::program::{assert_refused, fixture, json, run};

#[test]
fn text_agrees_despite_a_warm_up_log_lines_and_crlf() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let text = [15..17, 0..9, 9..10].map(|rows| llama_text(&values.graph(rows, true))).concat();
    let text = text.replace("        [\n", "        [\n[0.01] W still loading\n").replace('\n', "\r\n");
    let dump = write(&folder, "run.txt", text);
    let ids = values.ids(9).replace(", ", "\n0.2 I   ");
    write(&folder, "run.stderr.txt", format!("0.1 I number of input tokens = 9\n0.2 I   {ids}\n"));

    let shown = json(&["show", &dump], 0);
    assert_eq!(shown["steps"][0]["tokens"], json!(values.tokens[..9]));
    assert_eq!((&shown["steps"][1]["position"], &shown["steps"][1]["tokens"]), (&json!(9), &json!([null])));
    let report = json(&["diff", &trusted(), &dump], 0);
    let taps = report["runs"][0]["taps"].as_array().unwrap();
    assert!(taps.iter().all(|tap| tap["worst"].as_f64().unwrap() < 1e-6), "{report:#}");
    let tokens = |name: &str| taps.iter().find(|tap| tap["tap"] == name).unwrap()["tokens"].clone();
    assert_eq!(
        ["model.layers.1.self_attn.q_rope", "model.layers.0", "model.layers.1"].map(tokens),
        [7, 7, 2]
    );
    assert!(run(&["diff", &trusted(), &dump], 0).stdout.contains("only corners and a sum"));
    assert_refused(&["verify", &fixture("llama"), &dump], &["run.txt", "layerdiff diff"]);
}

#[test]
fn a_timestamp_on_every_line_changes_nothing() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let ids = values.ids(9).replace(", ", "\n  ");
    let text = format!("number of input tokens = 9\n  {ids}\n{}", llama_text(&values.graph(0..9, true)));
    let stamped =
        text.lines().enumerate().map(|(index, line)| format!("2026-03-01T10:00:00.{index:07}Z {line}\n"));
    let [plain, stamped] =
        [text.clone(), stamped.collect()].map(|text| json(&["show", &write(&folder, "run.txt", text)], 0));
    assert_eq!(stamped["steps"][0]["tokens"], json!(values.tokens[..9]));
    assert_eq!(stamped, plain);
}

#[test]
fn a_gguf_without_the_permutation_is_named() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let dump = write(&folder, "run.txt", llama_text(&values.graph(0..5, false)));
    let right = write(&folder, "right.txt", llama_text(&values.graph(0..5, true)));
    for (a, b) in [(&trusted(), &dump), (&dump, &trusted()), (&right, &dump)] {
        let fault = &json(&["diff", a, b], 1)["runs"][0]["faults"][0];
        assert_eq!(fault["tap"], "model.layers.0.self_attn.q_proj");
        assert_eq!(fault["causes"][0]["id"], "qk-not-permuted");
    }
}

#[test]
fn a_model_that_pairs_neighbours_everywhere_needs_no_permutation() {
    let (folder, mut values) = (tempdir().unwrap(), Run::load("f32"));
    let graph = values.graph(0..5, false);
    for (name, tap) in [("Qcur", "q_rope"), ("Kcur", "k_rope")] {
        for layer in 0..2 {
            let rotated = &graph.iter().rfind(|node| node.name == format!("{name}-{layer}")).unwrap().values;
            let rows = rotated.chunks(rotated.len() / 5).map(<[f32]>::to_vec).collect();
            values.taps.insert(format!("model.layers.{layer}.self_attn.{tap}"), rows);
        }
    }
    let (own, dump) =
        (values.save(&folder, "a.safetensors", &[0..4, 4..5]), write(&folder, "b.txt", llama_text(&graph)));
    assert!(run(&["diff", &own, &dump], 0).stdout.contains("the GGUF's own order"));
}

#[test]
fn a_nan_that_is_not_printed_shows_in_the_sum() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let mut graph = values.graph(0..5, true);
    graph.iter_mut().find(|node| node.name == "l_out-0").unwrap().values[48] = f32::NAN;
    let dump = write(&folder, "run.txt", llama_text(&graph).replace("NaN", "-nan"));
    assert_eq!(json(&["diff", &trusted(), &dump], 1)["runs"][0]["faults"][0]["tap"], "model.layers.0");
}

#[test]
fn text_that_stops_anywhere_keeps_its_whole_blocks() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let text = llama_text(&values.graph(0..5, true));
    let start = text.find("l_out-0").unwrap();
    for end in [start + 20, start + 150, start + 300] {
        let report = json(&["diff", &trusted(), &write(&folder, "run.txt", &text[..end])], 3);
        assert_eq!(
            report["runs"][0]["taps"].as_array().unwrap().last().unwrap()["tap"],
            "model.layers.0.self_attn.o_proj"
        );
        assert!(report["runs"][0]["reason"].as_str().unwrap().contains("l_out-0: the text is cut short"));
    }
    assert_refused(&["show", &write(&folder, "run.txt", &text[..200])], &["run.txt", "cut short"]);
    assert_refused(
        &["show", &write(&folder, "run.txt", &text), "--tokens", "1,2,3"],
        &["3 token ids", "5 tokens"],
    );
}

#[test]
fn whole_tensors_are_judged_against_the_model() {
    let (folder, values, model) = (tempdir().unwrap(), Run::load("f32"), fixture("llama"));
    let dump = |is_permuted| {
        let (index, data) = llama_index(&[0..5, 5..6].map(|rows| values.graph(rows, is_permuted)));
        (write(&folder, "run.jsonl", index), write(&folder, "run.bin", data))
    };
    let (ids, (index, data)) = (values.ids(6), dump(true));
    for file in [&index, &data] {
        assert!(
            json(&["verify", &model, file, "--tokens", &ids], 0)["runs"][0]["judged"].as_u64().unwrap() >= 36
        );
    }
    assert_refused(&["verify", &model, &index], &["no token ids", "--tokens"]);
    let report = json(&["verify", &model, &dump(false).0, "--tokens", &ids], 1);
    assert_eq!(report["runs"][0]["faults"][0]["tap"], "model.layers.0.self_attn.q_proj");
    assert_refused(&["show", &write(&folder, "run.jsonl", "{\"step\": \"one\"}\n")], &["line 1"]);
}

#[test]
fn saved_logits_and_results_bring_their_ids() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let logits = write(&folder, "llamacpp-m.bin", floats(&values.rows("logits", 4..5)));
    write(&folder, "llamacpp-m-tokens.bin", ints(&values.tokens[..5]));

    let long = |value: u64| value.to_le_bytes().to_vec();
    let name = |name: &str| [long(name.len() as u64), name.into()].concat();
    let tokens = [name("tokens"), ints(&[1]), long(2), ints(&[26]), long(0)].concat();
    let scores = [name("logits"), ints(&[2]), long(2), long(350), ints(&[0]), long(32)].concat();
    let mut gguf = [b"GGUF".to_vec(), ints(&[3]), long(2), long(0), tokens, scores].concat();
    for part in [ints(&values.tokens[..2]), floats(&values.rows("logits", 0..2))] {
        gguf.resize(gguf.len().next_multiple_of(32), 0);
        gguf.extend(part);
    }
    for (dump, position, count) in [(logits, 4, 1), (write(&folder, "results.gguf", &gguf), 1, 2)] {
        let found = &json(&["diff", &trusted(), &dump], 0)["runs"][0]["logits"];
        assert_eq!(
            [&found["position"], &found["kl"], &found["agreement"]],
            [&json!(position), &json!(0.0), &json!([count, count])]
        );
    }
    assert_refused(&["show", &write(&folder, "results.gguf", &gguf[..500])], &["cut short", "logits"]);
    assert_refused(&["show", &write(&folder, "llamacpp-m.bin", [0x41; 1399])], &["1399 bytes"]);
}
