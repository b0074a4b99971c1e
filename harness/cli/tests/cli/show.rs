//! What `show` prints.

use serde_json::json;
use tempfile::tempdir;

use crate::diff_dumps::{Run, trusted, write};
use crate::program::{assert_refused, json, run};

#[test]
fn the_overview_has_statistics_the_first_nan_and_top_logits() {
    let folder = tempdir().unwrap();
    let taps = [
        ("logits", [[0.0, 1.0], [f32::NAN, 0.0], [2.0, 5.0]]),
        ("model.layers.2", [[3.0, -4.0], [0.0, f32::INFINITY], [0.0, 0.0]]),
    ];
    let taps = taps.map(|(name, rows)| (name.to_owned(), rows.map(Vec::from).into())).into();
    let trace = Run { tokens: vec![7, 8, 9], taps }.save(&folder, "t.safetensors", &[0..2, 2..3]);
    let shown = json(&["show", &trace], 0);
    let layer = &shown["taps"][0];
    assert_eq!(
        [&layer["min"], &layer["max"], &layer["mean"], &layer["rms"]],
        [-4.0, 3.0, -0.2, 5_f64.sqrt()]
    );
    assert_eq!((&layer["shape"], &layer["first_non_finite"]), (&json!([3, 2]), &json!([0, 1, 1])));
    let text = run(&["show", &trace], 0).stdout;
    for expected in
        ["first not finite: model.layers.2", "1 token from position 2: 9", "top logits: #1 5.00, #0 2.00"]
    {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn the_llama_layout_is_that_of_eval_callback_and_reads_back() {
    let folder = tempdir().unwrap();
    let rows = vec![Vec::from_iter((0..8).map(|column| column as f32 - 0.25)); 2];
    let trace = Run { tokens: vec![7, 8], taps: [("x".to_owned(), rows)].into() }.save(
        &folder,
        "t.safetensors",
        &[0..1, 1..2],
    );
    let text = run(&["show", &trace, "x", "--step", "1", "--layout", "llama"], 0).stdout;
    let expected = "\
common_debug_cb_eval:                        x = (f32)       NONE() = {8, 1, 1, 1}
    [
        [
            [     -0.2500,       0.7500,       1.7500,    ...,       4.7500,       5.7500,       6.7500  ],
        ],
    ]
    sum = 26.000000
";
    assert_eq!(text, expected);
    assert_eq!(run(&["show", &write(&folder, "x.txt", text), "x", "--layout", "llama"], 0).stdout, expected);
}

#[test]
fn a_tap_is_found_by_the_end_of_its_name() {
    let shown = &json(&["show", &trusted(), "1.mlp.up_proj", "--step", "0"], 0)["steps"][0];
    let first =
        shown["rows"][0]["values"].as_array().unwrap().iter().map(|value| value.as_f64().unwrap() as f32);
    assert_eq!(Vec::from_iter(first), Run::load("f32").taps["model.layers.1.mlp.up_proj"][0][..8]);
    assert_refused(
        &["show", &trusted(), "up_proj"],
        &["model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"],
    );
    assert_refused(&["show", &trusted(), "nothing"], &["no tap \"nothing\""]);
    assert_refused(&["show", &trusted(), "--step", "99"], &["no step 99"]);
}
