//! Dumps from Python, held against the trace that they were made from.

use std::io::{Cursor, Write};

use layerdiff::Precision;
use serde_json::{Value, json};
use tempfile::tempdir;
use zip::write::SimpleFileOptions;

use crate::diff_dumps::{HEAD, Run, floats, heads_first, ints, npy, torch_text, trusted, write};
use crate::program::{assert_refused, fixture, json, path_in};

/// Each compared tap with its tokens, once all are found equal.
#[track_caller]
fn equal_taps(arguments: &[&str]) -> Value {
    let report = json(&[&["diff", &trusted()], arguments].concat(), 0);
    let taps = report["runs"][0]["taps"].as_array().unwrap();
    assert!(taps.iter().all(|tap| tap["worst"] == 0.0), "{report:#}");
    taps.iter()
        .map(|tap| (tap["tap"].as_str().unwrap().replace("model.layers.", ""), tap["tokens"].clone()))
        .collect()
}

#[test]
fn a_folder_of_hooks_caches_text_and_logits_is_one_run() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let mut text = format!("Input tokens: tensor([[{}]])\n", values.ids(7));
    for (step, rows) in [0..7, 7..8].into_iter().enumerate() {
        let (tap, tokens) = (|name: &str| values.rows(name, rows.clone()), rows.len());
        for name in ["model.embed_tokens", "model.layers.0.self_attn.q_proj"] {
            for suffix in [".forward.out", "_out"] {
                text += &torch_text(
                    &format!("{name}{suffix}"),
                    &[1, tokens, tap(name).len() / tokens],
                    &tap(name),
                );
            }
        }
        text += &torch_text(
            "RoPE.q_out",
            &[1, 4, tokens, HEAD],
            &heads_first(&tap("model.layers.0.self_attn.q_rope"), 4),
        );
        let shape = [0, 1, tokens as u64, 32].map(u64::to_le_bytes).concat();
        write(
            &folder,
            &format!("tensors/model.layers.1_out_{}.bin", step + 1),
            [shape, floats(&tap("model.layers.1"))].concat(),
        );
        for (side, name) in [("key", "k_rope"), ("value", "v_proj")] {
            let cache =
                heads_first(&values.rows(&format!("model.layers.0.self_attn.{name}"), 0..rows.end), 2);
            write(&folder, &format!("kv_cache_step_{step}/layer_0_{side}.bin"), floats(&cache));
        }
    }
    write(&folder, "stdout.txt", text);
    write(&folder, "pytorch-m.bin", floats(&values.rows("logits", 6..8)));
    write(&folder, "pytorch-m.txt", format!("Generated tokens: [{}, 9]\n", values.tokens[7]));

    let run = path_in(&folder, "");
    let expected = json!({
        "model.embed_tokens": 7, "0.self_attn.q_proj": 7, "0.self_attn.v_proj": 8, "0.self_attn.q_rope": 3,
        "0.self_attn.k_rope": 8, "1": 8, "logits": 2,
    });
    assert_eq!(equal_taps(&[&run]), expected);
    let report = json(&["verify", &fixture("llama"), &run], 3);
    assert!(report["runs"][0]["reason"].as_str().unwrap().contains("text has too few values"));
    let report =
        json(&["verify", &fixture("llama"), &run, "--ignore", "*.q_*", "--ignore", "model.embed_tokens"], 0);
    assert_eq!(report["steps"], json!([7, 1]));

    let file = path_in(&folder, "tensors/model.layers.1_out_1.bin");
    let cut = write(&folder, "tensors/model.layers.1_out_1.bin", &std::fs::read(file).unwrap()[..132]);
    assert_refused(&["show", &run], &[&cut, "896 bytes", "there are 100"]);
}

fn npz(arrays: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in arrays {
        let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
        archive.start_file(*name, options).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn whatever_else_an_archive_holds_is_left_out() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    for ids in ["0/tokens.npy", "0/input_ids.npy", "tokens.npy"] {
        let archive = npz(&[
            (ids, npy("<i4", false, "5,", &ints(&values.tokens[..5]))),
            (
                "0/model.layers.0.npy",
                npy("<f4", false, "5, 32", &floats(&values.rows("model.layers.0", 0..5))),
            ),
            ("0/mask.npy", npy("|b1", true, "5, 5", &[1; 25])),
            ("0/freqs_cis.npy", npy("<c8", false, "5, 4", &[0; 160])),
            ("0/past.npy", npy("<f4", false, "0, 32", &[])),
            ("prompt.npy", npy("<U2", false, "", b"h\0\0\0i\0\0\0")),
        ]);
        let dump = write(&folder, "run.npz", archive);
        assert_eq!(equal_taps(&[&dump]), json!({ "0": 5 }));
        let report = json(&["verify", &fixture("llama"), &dump], 0).to_string();
        assert!(report.contains("freqs_cis"), "{report}");
        json(&["show", &dump], 0);
        assert_refused(&["verify", &fixture("llama"), &dump, "--html", &dump], &["would replace the input"]);
    }
    assert_refused(&["show", &write(&folder, "dict.npy", npy("|O", false, "", &[0]))], &["**arrays"]);
}

#[test]
fn one_row_for_each_step_is_its_last_token_and_padding_is_named() {
    let (folder, values, model) = (tempdir().unwrap(), Run::load("f32"), fixture("llama"));
    let logits = values.rows("logits", 4..7);
    let logits = ("logits.npy", npy("<f4", false, &format!("3, {}", logits.len() / 3), &floats(&logits)));
    let ids = ("tokens.npy", npy("<i4", false, "7,", &ints(&values.tokens[..7])));
    let named_ids = write(&folder, "ids.npz", npz(&[("ids.npy", ids.1.clone()), logits.clone()]));
    json(&["verify", &model, &named_ids, "--steps", "5,1x2"], 0);
    let dump = write(&folder, "run.npz", npz(&[ids.clone(), logits.clone()]));
    assert_eq!(json(&["verify", &model, &dump, "--steps", "5,1x2"], 0)["runs"][0]["judged"], 3);

    let wrong = values.rows("model.layers.0", 1..8);
    let wrong = ("model.layers.0.npy", npy("<f4", false, "7, 32", &floats(&wrong)));
    let mask = ("attention_mask.npy", npy("<i4", false, "1, 7", &ints(&[0, 1, 1, 1, 1, 1, 1])));
    let dump = write(&folder, "padded.npz", npz(&[ids, wrong, mask]));
    assert!(json(&["verify", &model, &dump], 3)["runs"][0]["reason"].as_str().unwrap().contains("padding"));
}

#[test]
fn arrays_take_their_names_from_a_map() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let (first, second) = (values.rows("model.layers.0", 0..5), values.rows("model.layers.1", 0..5));
    let by_column = Vec::from_iter((0..160).map(|index| first[index % 5 * 32 + index / 5]));
    let wide = Vec::from_iter(second.iter().flat_map(|&value| f64::from(value).to_le_bytes()));
    let arrays = [
        ("h0.npy", npy("<f4", true, "1, 5, 32", &floats(&by_column))),
        ("h1.npy", npy("<f8", false, "5, 32", &wide)),
        ("input_ids.npy", npy("<i4", false, "5,", &ints(&values.tokens[..5]))),
    ];
    for (name, bytes) in &arrays {
        write(&folder, &format!("run/{name}"), bytes);
    }
    let archive = npz(&arrays);
    for dump in [path_in(&folder, "run"), write(&folder, "run.npz", &archive)] {
        assert_eq!(equal_taps(&[&dump, "--map", "h{N}=model.layers.{N}"]), json!({ "0": 5, "1": 5 }));
        json(&["verify", &fixture("llama"), &dump, "--map", "h{N}=model.layers.{N}"], 0);
        assert_refused(&["diff", &trusted(), &dump], &["share no tap", "--map"]);
        for (map, is_idle) in [("h{N}=layers.{N}", false), ("h_{N}=layers.{N}", true)] {
            let report = json(&["show", &dump, "--map", map], 0).to_string();
            assert_eq!(report.contains(&format!("'{map}' gave no tap")), is_idle, "{report}");
        }
    }
    assert_refused(&["show", &write(&folder, "cut.npz", &archive[..300])], &["not a whole .npz"]);
    assert_refused(&["show", &write(&folder, "cut.npy", &arrays[0].1[..300])], &["640 bytes"]);
    assert_refused(
        &["show", &write(&folder, "big.npy", npy(">f4", false, "1,", &[0; 4]))],
        &["little-endian"],
    );
}

#[test]
fn a_slash_in_a_key_is_a_part_of_its_name() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let layer =
        |index| npy("<f4", false, "5, 32", &floats(&values.rows(&format!("model.layers.{index}"), 0..5)));
    for pattern in ["/model/layers.{N}/Add_1_output_0", "decoder/layers/{N}/out"] {
        let [first, second] = ["0", "1"].map(|index| pattern.replace("{N}", index));
        let archive = npz(&[
            ("input_ids.npy", npy("<i4", false, "5,", &ints(&values.tokens[..5]))),
            (&format!("{first}.npy"), layer(0)),
            (&format!("{second}.npy"), layer(1)),
        ]);
        let dump = write(&folder, "run.npz", archive);
        let shown = json(&["show", &dump], 0).to_string();
        assert!(shown.contains(&first) && shown.contains(&second), "{shown}");
        let map = format!("{pattern}=model.layers.{{N}}");
        assert_eq!(equal_taps(&[&dump, "--map", &map]), json!({ "0": 5, "1": 5 }));
    }
}

#[test]
fn two_opaque_bytes_are_bfloat16() {
    let folder = tempdir().unwrap();
    let file = write(&folder, "x.npy", npy("<V2", false, "1, 2", &Precision::Bf16.encode(&[1.5, -3.0])));
    assert_eq!(json(&["show", &file, "x"], 0)["steps"][0]["rows"][0]["values"], json!([1.5, -3.0]));
}

#[test]
fn bare_logits_take_their_steps_from_the_options() {
    let (folder, values) = (tempdir().unwrap(), Run::load("f32"));
    let file = write(&folder, "out.bin", floats(&values.rows("logits", 4..7)));
    assert_eq!(equal_taps(&[&file, "--steps", "5,1x2", "--tokens", &values.ids(7)]), json!({ "logits": 3 }));
    json(&["verify", &fixture("llama"), &file, "--steps", "5,1x2", "--tokens", &values.ids(7)], 0);
}

#[test]
fn a_folder_with_two_runs_or_none_is_refused() {
    let folder = tempdir().unwrap();
    write(&folder, "notes.txt", "nothing here");
    assert_refused(&["show", &path_in(&folder, "")], &["holds no tensors"]);
    for file in ["a-logits.bin", "b-logits.bin"] {
        write(&folder, file, floats(&[1.0, 2.0]));
    }
    assert_refused(&["show", &path_in(&folder, "")], &["a-logits.bin", "b-logits.bin", "one run"]);
}
