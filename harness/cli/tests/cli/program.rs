//! Starts the program, and reads what it gave.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(path: &str) -> String {
    format!("{}/../../fixtures/models/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn path_in(folder: &TempDir, file: &str) -> String {
    folder.path().join(file).to_str().unwrap().to_owned()
}

pub struct Ran {
    pub stdout: String,
    pub stderr: String,
}

/// Runs offline and with no GPU that CUDA can see.
pub fn command(arguments: &[&str]) -> Command {
    let mut program = Command::new(env!("CARGO_BIN_EXE_layerdiff"));
    program.args(arguments).env("HF_HUB_OFFLINE", "1").env("CUDA_VISIBLE_DEVICES", "-1");
    // No test depends on the Python that is installed.
    program.env("LAYERDIFF_PYTHON", "no-such-python");
    // Faults are saved under the current folder.
    program.env_remove("CLICOLOR_FORCE").current_dir(env!("CARGO_TARGET_TMPDIR"));
    program
}

/// Checks the exit code.
#[track_caller]
pub fn run(arguments: &[&str], code: i32) -> Ran {
    let output = command(arguments).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{arguments:?}\n{stdout}{stderr}");
    Ran { stdout, stderr }
}

/// All of stdout under `--json`.
#[track_caller]
pub fn json(arguments: &[&str], code: i32) -> Value {
    serde_json::from_str(&run(&[arguments, &["--json"]].concat(), code).stdout).unwrap()
}

/// Exit code 2 and one line that holds each of `words`, as text and as JSON.
#[track_caller]
pub fn assert_refused(arguments: &[&str], words: &[&str]) {
    let Ran { stdout, stderr } = run(arguments, 2);
    assert_eq!((stdout.as_str(), stderr.lines().count()), ("", 1), "{stderr}");
    assert!(words.iter().all(|word| stderr.contains(word)), "{stderr:?} lacks one of {words:?}");
    assert_eq!(format!("error: {}\n", json(arguments, 2)["error"].as_str().unwrap()), stderr);
}
