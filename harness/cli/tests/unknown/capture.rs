//! The capture of a graph and its cache, with a shell script in place of Python.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::fixture::{TRACE, Unknown, alter, rename};
use crate::program::{assert_refused, command, path_in};

/// It gets `-c SCRIPT describe`, or `-c SCRIPT capture MODEL -o FILE`. The files beside it say what it answers.
const PYTHON: &str = r#"#!/bin/sh
PATH=/usr/bin:/bin
cd "$(dirname "$0")/.."
[ "$3" = describe ] && exec cat packages
echo "$4 $5 $7" >> calls
[ -e failure ] && { cat failure >&2; exit 2; }
cp graph.json "$6"
"#;

struct Mock(Unknown);

impl Mock {
    fn new() -> Self {
        let mock = Self(Unknown::new("qwen3", TRACE));
        fs::create_dir(mock.path("bin")).unwrap();
        // A file that this process wrote could still be open in the child of another test, and then cannot be run.
        fs::write(mock.path("script"), PYTHON).unwrap();
        assert!(
            Command::new("cp")
                .args([mock.path("script"), mock.path("bin/python")])
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(mock.path("bin/python"), fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(mock.path("packages"), "1").unwrap();
        mock
    }

    fn path(&self, name: &str) -> String {
        path_in(&self.0.folder, name)
    }

    fn command(&self, options: &[&str]) -> Command {
        let mut program =
            command(&[&["verify", &self.0.model, &self.0.trace, "--no-save"], options].concat());
        program.env("LAYERDIFF_PYTHON", self.path("bin/python")).env("XDG_CACHE_HOME", self.path("cache"));
        program
    }

    /// Gives stderr, and how many captures there have been by then.
    #[track_caller]
    fn run(&self, command: &mut Command, code: i32) -> (String, usize) {
        let output = command.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{stderr}");
        let message = if code == 3 { String::from_utf8(output.stdout).unwrap() } else { stderr };
        (message, self.calls().lines().count())
    }

    #[track_caller]
    fn captures(&self, options: &[&str]) -> usize {
        self.run(&mut self.command(options), 0).1
    }

    fn calls(&self) -> String {
        fs::read_to_string(self.path("calls")).unwrap_or_default()
    }

    fn cached(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.path("cache/layerdiff/graphs")).into_iter().flatten();
        files.map(|file| file.unwrap().path()).collect()
    }
}

#[test]
fn a_graph_is_captured_again_only_when_what_decides_it_changes() {
    let mock = Mock::new();
    assert_eq!([mock.captures(&[]), mock.captures(&[])], [1, 1]);
    assert_eq!(mock.calls(), format!("{} -o \n", mock.0.model));
    mock.0.set("a_new_key", json!(1));
    assert_eq!(mock.captures(&[]), 2);
    fs::write(mock.path("packages"), "2").unwrap();
    assert_eq!(mock.captures(&[]), 3);
    mock.0.edit_weights(|file| rename(&mut file.tensors, |name| name.replace("model.", "")));
    assert_eq!(mock.captures(&[]), 4);
    // The values are not in the graph.
    mock.0.edit_weights(|file| alter(&mut file.tensors, "1.input_layernorm.weight", |w| 2.0 * w));
    assert_eq!(mock.run(&mut mock.command(&[]), 1).1, 4);
    assert_eq!(mock.cached().len(), 4);
}

#[test]
fn a_damaged_or_unwritable_cache_costs_only_time() {
    let mock = Mock::new();
    mock.captures(&[]);
    fs::write(&mock.cached()[0], "{\"format\": \"layerd").unwrap();
    assert_eq!([mock.captures(&[]), mock.captures(&[])], [2, 2]);
    let inside_a_file = mock.path("packages/cache");
    assert_eq!(mock.run(mock.command(&[]).env("XDG_CACHE_HOME", inside_a_file), 0), (String::new(), 3));
}

#[test]
fn a_checkpoints_code_is_trusted_only_on_request() {
    let (mock, trust) = (Mock::new(), &["--trust-remote-code"]);
    let code = format!("{}/modeling.py", mock.0.model);
    fs::write(&code, "a = 1").unwrap();
    assert_eq!([mock.captures(trust), mock.captures(trust)], [1, 1]);
    assert!(mock.calls().ends_with("--trust-remote-code\n"));
    // What that code gave is not used without the flag, nor after the code has changed.
    assert_eq!(mock.captures(&[]), 2);
    assert!(mock.calls().ends_with("-o \n"));
    fs::write(&code, "a = 2").unwrap();
    assert_eq!(mock.captures(trust), 3);
    mock.0.set("auto_map", json!({ "AutoConfig": "other/repository--modeling.Config" }));
    assert_eq!([mock.captures(trust), mock.captures(trust)], [4, 5]);
}

#[test]
fn python_is_looked_for_on_the_path_unless_one_is_named() {
    let mock = Mock::new();
    let on_path = |python: &str, code| {
        mock.run(mock.command(&[]).env("LAYERDIFF_PYTHON", python).env("PATH", mock.path("bin")), code)
    };
    assert!(on_path("absent", 3).0.contains("absent: it cannot be started"));
    assert_eq!(on_path("", 0).1, 1);
    fs::remove_file(mock.path("packages")).unwrap();
    let (message, _) = on_path("", 3);
    assert!(
        message.contains("python3: it cannot be started") && message.contains("python: cat:"),
        "{message}"
    );
}

#[test]
fn a_failed_capture_gives_its_message_and_leaves_nothing() {
    let mock = Mock::new();
    fs::write(mock.path("failure"), "a warning\nerror: it brings its own code\n").unwrap();
    let (message, _) = mock.run(&mut mock.command(&[]), 3);
    assert!(message.ends_with("-o graph.json` failed: it brings its own code\n"), "{message}");
    assert!(mock.cached().is_empty());
}

#[test]
fn a_built_in_family_needs_python_only_for_a_setting_that_it_lacks() {
    let mock = Mock::new();
    mock.0.edit_graph(|graph| graph["config"] = json!({}));
    mock.0.set("model_type", json!("qwen3"));
    assert_eq!(mock.captures(&[]), 0);
    mock.0.set("hidden_act", json!("mish"));
    assert_eq!(mock.captures(&[]), 1);
    // No graph helps with weights that cannot be read.
    mock.0.set("quantization_config", json!({ "quant_method": "unheard_of" }));
    let (message, captures) = mock.run(&mut mock.command(&[]), 2);
    assert!(message.contains("quant_method") && captures == 1, "{message}");
}

#[test]
fn without_python_the_message_has_the_command_for_a_shell() {
    let unknown = Unknown::new("qwen3", TRACE);
    let quoted = unknown.model.replace('\'', r"'\''");
    let command = format!("`python -m layerdiff.graph '{quoted}' -o graph.json`");
    let config = format!("{}/config.json", unknown.model);
    let parts = ["unheard_of", &command, "--graph graph.json"];
    assert_refused(&["check", &config], &parts);
    let mock = Mock::new();
    let (message, _) = mock.run(mock.command(&["--ignore", "*"]).env("LAYERDIFF_PYTHON", "absent"), 3);
    assert!(message.starts_with("INCONCLUSIVE") && message.contains("-o graph.json` with one"), "{message}");
}
