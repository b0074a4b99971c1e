//! `bisect` on our backends, and on child engines that are a few lines of shell.

use crate::program::{assert_refused, fixture, json, path_in, run};

#[test]
fn each_check_passes_on_a_backend() {
    let (model, head) = (fixture("qwen3_moe"), fixture("../eagle3"));
    let drafters = ["--lookup", "--draft-model", &model, "--eagle", &head];
    let checks = [
        ("width", &["--widths", "2,9", "--watch", "3"][..]),
        ("speculative", &drafters),
        ("lifecycle", &["--exact"]),
        ("batch", &["--exact"]),
    ];
    for (check, options) in checks {
        let arguments = [&["bisect", check, &model, "--backend", "cpu"], options].concat();
        let (text, report) = (run(&arguments, 0).stdout, json(&arguments, 0));
        assert!(
            text.lines().next().is_some_and(|line| line.starts_with("PASS") && line.ends_with("no GPU"))
                && text.lines().all(|line| line.chars().count() <= 100),
            "{text}"
        );
        assert_eq!(
            (&report["verdict"], &report["runs"][0]["faults"]),
            (&"pass".into(), &serde_json::json!([]))
        );
        assert!(report["runs"][0]["judged"].as_u64() > Some(0));
    }
}

#[test]
fn a_report_can_go_to_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = path_in(&folder, "report.xml");
    run(&["bisect", "lifecycle", "--backend", "cpu", "--junit", &file], 0);
    let junit = std::fs::read_to_string(file).unwrap();
    assert!(junit.contains(r#"tests="1" failures="0""#) && junit.contains(r#"name="cpu">"#), "{junit}");
}

#[test]
fn bad_input_is_refused() {
    let refused = |options: &[&str], words| {
        assert_refused(&[&["bisect"], options, &["--backend", "cpu"]].concat(), words)
    };
    refused(&["width", "--probe", "389"], &["389", "vocabulary"]);
    refused(&["width", "--widths", "5000"], &["width", "4096"]);
    refused(&["speculative", "--drafts", "0"], &["drafts"]);

    refused(&["speculative", "builtin", "--eagle", &fixture("llama")], &["num_hidden_layers", "EAGLE-3"]);
    refused(&["lifecycle", "--set-up", "load,pack"], &["pack", "warm-up"]);
}

#[cfg(unix)]
mod child {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use crate::program::{json, path_in, run};

    const HELLO: &str = r#"read -r _; echo loading; printf '%s\n' \
        '{"protocol": 1, "name": "shell\u001b[2J", "vocabulary": 2, "precision": "f16"}'"#;
    /// Steps of one token, for as long as `$left` lasts. The logits are "AAAB" as two f16 values.
    const STEPS: &str = r#"while read -r line && [ $((left -= 1)) -gt 0 ]; do case $line in
        *step*) printf '{"taps": [{"name": "logits", "dtype": "f16", "shape": [1, 2]}]}\nAAAB';;
        *reset*) echo '{}';;
        *) echo '{"unsupported": true}';;
        esac; done"#;

    #[track_caller]
    fn assert_stopped(script: &str, words: &[&str]) {
        let script = format!("printf 'last \\033[31mwords\\n' >&2; {script}");
        let ran = run(&["bisect", "width", "--engine", &script, "--timeout", "3"], 2);
        let holds = |word: &&str| ran.stderr.contains(word);
        assert!(words.iter().chain(&["last \\u{1b}[31mwords"]).all(holds), "{}", ran.stderr);
        assert!(!ran.stderr.contains('\x1b'));
    }

    #[test]
    fn a_crash_a_hang_a_flood_and_garbage_are_errors_with_the_last_stderr() {
        assert_stopped("exit 7", &["while it started", "exit status: 7"]);
        assert_stopped("echo usage", &["\"usage\"", "no reply"]);
        assert_stopped("yes chatter", &["8 MiB"]);
        assert_stopped(&format!("{HELLO}; kill -s SEGV $$"), &["in a reset", "SIGSEGV"]);
        assert_stopped(&format!("{HELLO}; sleep 100"), &["no reply for 3 s"]);
        assert_stopped(&format!("{HELLO}; echo oops; sleep 100"), &["\"oops\"", "no reply"]);
        assert_stopped(
            &format!(r#"{HELLO}; echo '{{"error": "out of memory"}}'; sleep 100"#),
            &["out of memory"],
        );
    }

    #[test]
    fn results_so_far_are_kept() {
        let script = format!("{HELLO}; left=14; {STEPS}; echo tired >&2");
        let arguments = ["bisect", "width", "--widths", "1", "--engine", &script];
        let (ran, report) = (run(&arguments, 2), json(&arguments, 2));
        assert!(
            ran.stdout.starts_with("INCONCLUSIVE  shell\\u{1b}[2J") && ran.stderr.contains("tired"),
            "{}",
            ran.stdout
        );
        assert_eq!(report["runs"][0]["cases"][1]["agreement"], "same-bits");
        assert!(report["error"].as_str().unwrap().contains("tired"));
    }

    #[test]
    fn what_an_engine_lacks_is_said() {
        let script = format!("{HELLO}; left=1000; {STEPS}");
        let report = json(&["bisect", "width", "--widths", "1", "--engine", &script], 3);
        assert!(report["runs"][0]["reason"].as_str().unwrap().contains("logits do not depend on the tokens"));
        let unjudged = report["runs"][0]["unjudged"].to_string();
        assert!(unjudged.contains("rollback") && unjudged.contains("only logits"), "{unjudged}");
        assert!(run(&["bisect", "lifecycle", "--engine", &script], 3).stdout.contains("no set-up steps"));
        assert!(run(&["bisect", "speculative", "--engine", &script], 2).stderr.contains("needs them all"));
    }

    /// A grandchild holds a named pipe open, so the pipe ends only once it has.
    #[test]
    fn nothing_is_left_running() {
        for is_killed in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let pipe = path_in(&folder, "pipe");
            assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
            let script = format!("(sleep 60; echo survived) > '{pipe}' & wait");
            let mut program = Command::new(env!("CARGO_BIN_EXE_layerdiff"));
            program.args([
                "bisect",
                "width",
                "--engine",
                &script,
                "--timeout",
                if is_killed { "60" } else { "2" },
            ]);
            let mut program = program.stderr(Stdio::null()).spawn().unwrap();
            let (mut pipe, mut said) = (std::fs::File::open(pipe).unwrap(), String::new());
            if is_killed {
                program.kill().unwrap();
            }
            pipe.read_to_string(&mut said).unwrap();
            assert_eq!((said.as_str(), program.wait().unwrap().code()), ("", (!is_killed).then_some(2)));
        }
    }
}
