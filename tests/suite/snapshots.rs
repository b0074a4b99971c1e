//! One set of snapshots serves every backend, and notices one element.

use std::fs;
use std::path::Path;
use std::process::Command;

use layerdiff::{Candidate, Cpu, HostBackend, Model, Op, Snapshots, TrialResult, Trials, Verdict};

use crate::altered::{Altered, Treatment};
use crate::files::{self, BUILTIN};

/// Given a folder of snapshots in this variable, the binary only calls [`assert_nudged_run_matches`].
///
/// That needs a process of its own, as insta takes its mode from the environment.
pub const NUDGED_RUN: &str = "LAYERDIFF_SUITE_NUDGED_RUN";

pub fn add(trials: &mut Trials, backends: &[Candidate]) {
    trials.for_each(backends, "snapshots", |backend| {
        Snapshots::new(&Model::builtin(), files::root().join("snapshots"), BUILTIN).assert_matches(backend);
        Ok(())
    });
    trials.add("snapshots::those_of_24_tokens_still_match", || {
        Snapshots::new(&Model::builtin(), files::root().join("fixtures/snapshots"), BUILTIN)
            .assert_matches(Cpu);
        Ok(())
    });
    trials.add("snapshots::a_backend_that_runs_no_op_does_not_pass", || {
        let idle = HostBackend::new("idle", &[], |_, _| Ok(()));
        let report = Snapshots::new(&Model::builtin(), files::root().join("snapshots"), BUILTIN).run(idle)?;
        assert_eq!(report.verdict, Verdict::Inconclusive);
        Ok(())
    });
    trials.add("snapshots::one_moved_element_fails_and_names_its_layer", one_moved_element);
}

/// Runs the built-in model with one element of the output of layer 2 moved.
pub fn assert_nudged_run_matches(folder: &Path) {
    let mut adds = 0;
    // Each layer ends with its second add.
    let backend = Altered(|op: &Op| {
        let is_add = matches!(op, Op::Add);
        adds += usize::from(is_add);
        if is_add && adds == 6 { Treatment::Nudge } else { Treatment::Run }
    });
    Snapshots::new(&Model::builtin(), folder, BUILTIN).assert_matches(backend);
}

fn one_moved_element() -> TrialResult {
    let copy = tempfile::tempdir()?;
    for file in fs::read_dir(files::root().join("snapshots"))? {
        let file = file?;
        if file.path().extension().is_some_and(|extension| extension == "snap") {
            fs::copy(file.path(), copy.path().join(file.file_name()))?;
        }
    }
    let mut child = Command::new(std::env::current_exe()?);
    child.env(NUDGED_RUN, copy.path()).env("INSTA_UPDATE", "new").env("INSTA_FORCE_PASS", "0");
    child.env("RUST_BACKTRACE", "0");

    let failed = child.output()?;
    let message = String::from_utf8_lossy(&failed.stderr);
    assert!(!failed.status.success() && message.contains("model.layers.2   in "), "{message}");
    let words = Vec::from_iter(message.split_whitespace()).join(" ");
    for part in ["first, at position 7,", "run `cargo insta review`", concat!("panicked at ", file!())] {
        assert!(words.contains(part), "{message}");
    }
    assert!(message.matches("panicked").count() == 1 && failed.stdout.is_empty(), "{message}");
    assert!(message.lines().count() < 15, "{message}");

    // `cargo insta test` sets this, and reviews nothing if a test fails.
    assert!(child.env("INSTA_FORCE_PASS", "1").output()?.status.success());
    assert!(!child.env("INSTA_FORCE_PASS", "0").output()?.status.success());

    // This is what `cargo insta accept` does.
    for file in fs::read_dir(copy.path())? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "new") {
            fs::rename(&path, path.with_extension(""))?;
        }
    }
    let accepted = child.output()?;
    assert!(accepted.status.success(), "{}", String::from_utf8_lossy(&accepted.stderr));
    Ok(())
}
