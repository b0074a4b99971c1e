//! `--html`, `--junit` and `--markdown`. The recorders' tests read them with a browser and with real parsers.

use std::fs;

use tempfile::TempDir;

use crate::program::{assert_refused, fixture, path_in, run};

const FAULT: [&str; 4] = ["--steps", "9,1", "--inject", "rope-adjacent-pairs@2"];

/// The HTML, the XML and the Markdown.
fn written(arguments: &[&str], code: i32) -> [String; 3] {
    let folder = TempDir::new().unwrap();
    let [html, junit, markdown] = ["a.html", "a.xml", "a.md"].map(|name| path_in(&folder, name));
    let printed =
        run(&[arguments, &["--html", &html, "--junit", &junit, "--markdown", &markdown]].concat(), code);
    assert_eq!(printed.stdout, run(arguments, code).stdout);
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
    [html, junit, markdown].map(|path| fs::read_to_string(path).unwrap())
}

#[test]
fn every_form_of_every_command_has_the_verdict_and_the_tap() {
    let folder = TempDir::new().unwrap();
    let [healthy, faulty] = ["healthy", "faulty"].map(|name| path_in(&folder, name));
    run(&["record", "-o", &healthy, FAULT[0], FAULT[1]], 0);
    run(&[&["record", "-o", &faulty], &FAULT[..]].concat(), 0);
    let check = [&["check", "--backend", "cpu"], &FAULT[..]].concat();
    for arguments in [&check[..], &["verify", "builtin", &faulty], &["diff", &healthy, &faulty]] {
        let [html, junit, markdown] = written(arguments, 1);
        for form in [&html, &junit, &markdown] {
            assert!(form.contains("FAIL") && form.contains("model.layers.2.self_attn.q_rope"), "{form}");
            assert_eq!(form.contains("pairs rotated as"), arguments[0] != "diff");
        }
        assert!(junit.contains(r#"failures="1" errors="0""#), "{junit}");
        for part in ["Layers against tokens", "Where it is wrong", "Got against expected", "Top tokens"] {
            assert!(html.contains(part), "{arguments:?} lacks {part}");
        }
    }
    let [_, junit, _] = written(&["verify", "builtin", &healthy], 0);
    assert!(junit.contains(r#"tests="1" failures="0" errors="0" skipped="0""#), "{junit}");
}

#[test]
fn what_was_not_judged_is_never_a_passed_case() {
    let [_, junit, _] = written(&["check", "--steps", "3"], 0);
    assert!(junit.contains(r#"name="cuda"><skipped"#), "{junit}");
    let [_, junit, _] = written(&["verify", "builtin", &fixture("missing")], 2);
    assert!(junit.contains(r#"errors="1""#) && junit.contains("could not run"), "{junit}");
}

#[test]
fn a_report_never_replaces_tensors_and_is_refused_before_the_work() {
    let folder = TempDir::new().unwrap();
    let [weights, nowhere] = ["model.safetensors", "missing/report.html"].map(|name| path_in(&folder, name));
    fs::copy(fixture("qwen3/model.safetensors"), &weights).unwrap();
    assert_refused(&["check", "no/such/model", "--junit", &weights], &[&weights, "may be a checkpoint"]);
    assert_refused(&["check", "no/such/model", "--html", &nowhere], &[&nowhere]);
}

#[cfg(unix)]
#[test]
fn an_engines_last_words_keep_their_lines() {
    let engine = "sh -c 'echo first >&2; echo second >&2'";
    for form in written(&["bisect", "width", "--engine", engine], 2) {
        assert!(
            form.contains("  first\n  second") || form.contains("<li>first</li><li>second</li>"),
            "{form}"
        );
    }
}
