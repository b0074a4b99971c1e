//! Past a limit comes a quick refusal, and work that is cut off leaves no half-written file.

use std::fs::{self, File};
use std::io::Write;

use safetensors::Dtype;
use tempfile::TempDir;

use crate::program::{assert_refused, fixture, path_in, run};
use crate::tensors::{Tensor, save};

fn copy_of_qwen3() -> TempDir {
    let copy = TempDir::new().unwrap();
    for each in ["config.json", "model.safetensors", "tokenizer.json"] {
        fs::copy(fixture(&format!("qwen3/{each}")), path_in(&copy, each)).unwrap();
    }
    copy
}

#[test]
fn a_chat_template_runs_out_of_time_and_of_memory() {
    let copy = copy_of_qwen3();
    for template in [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='ab') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=[]) %}{% for a in range(60) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s | tojson }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ 'word ' * 9999999 }}",
    ] {
        fs::write(path_in(&copy, "chat_template.jinja"), template).unwrap();
        let arguments = ["check", &path_in(&copy, ""), "--backend", "cpu", "--chat", "--prompt", "Paris"];
        assert_refused(&arguments, &["chat_template.jinja", "leave out --chat"]);
    }
}

#[test]
fn a_huge_text_file_is_not_read() {
    let copy = copy_of_qwen3();
    let path = path_in(&copy, "config.json");
    File::create(&path).unwrap().set_len(200 << 20).unwrap();
    assert_refused(&["check", &path, "--backend", "cpu"], &["config.json", "larger than 128 MiB"]);
    assert!(run(&["check", "--prompt-file", &path], 2).stderr.contains("larger than 16 MiB"));
}

fn ids(key: String, values: impl Iterator<Item = u32>) -> Tensor {
    let bytes = Vec::from_iter(values.flat_map(u32::to_le_bytes));
    (key, Dtype::U32, vec![bytes.len() / 4], bytes)
}

#[test]
fn a_trace_has_at_most_so_many_tokens_and_rollbacks() {
    let (folder, most) = (TempDir::new().unwrap(), 1 << 20);
    let path = path_in(&folder, "trace.safetensors");
    save(&path, &[ids("0/tokens".into(), 0..most + 1)], "long");
    assert_refused(&["show", &path], &["more than 1048576 tokens"]);

    let again = (1..200).flat_map(|step| {
        ["tokens", "positions"].map(|name| ids(format!("{step}/{name}"), [most / 2 - 1].into_iter()))
    });
    save(&path, &Vec::from_iter(again.chain([ids("0/tokens".into(), 0..most / 2)])), "restless");
    assert_refused(&["show", &path], &["rollbacks", "shorter run"]);
}

#[test]
fn an_archive_that_claims_too_much_is_not_unpacked() {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    archive.start_file("logits.npy", zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(&[0; 4096]).unwrap();
    let mut bytes = archive.finish().unwrap().into_inner();
    // The directory at the end has the unpacked size 24 bytes into an entry.
    let entry = bytes.windows(4).rposition(|window| window == b"PK\x01\x02").unwrap();
    bytes[entry + 24..][..4].copy_from_slice(&(3_u32 << 30).to_le_bytes());
    let folder = TempDir::new().unwrap();
    fs::write(path_in(&folder, "run.npz"), bytes).unwrap();
    assert_refused(&["show", &path_in(&folder, "run.npz")], &["run.npz", "unpacks to far more"]);
}

#[cfg(unix)]
mod cut_off {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::Command;
    use std::time::Duration;

    use libc::{SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGTERM};

    use super::{TempDir, fs, path_in};
    use crate::program::command;

    fn files(folder: &TempDir) -> usize {
        folder.path().read_dir().unwrap().count()
    }

    /// Sends `signals` in turn to a program that has begun to write, and gives the one that ended it.
    fn ended_by(work: [&str; 2], signals: &[i32], ignored: Option<i32>) -> Option<i32> {
        let folder = TempDir::new().unwrap();
        let path = path_in(&folder, "result");
        fs::write(&path, "older").unwrap();
        let mut program = command(&[work[0], work[1], &path, "--backend", "cpu", "--steps", "9999"]);
        // The tests themselves may have been started with some signals ignored.
        let set_actions = move || {
            for signal in [SIGHUP, SIGINT, SIGTERM] {
                // SAFETY: neither action is a handler.
                unsafe { libc::signal(signal, if ignored == Some(signal) { SIG_IGN } else { SIG_DFL }) };
            }
            Ok(())
        };
        // SAFETY: `signal` may be called between `fork` and `exec`.
        let mut program = unsafe { program.pre_exec(set_actions) }.spawn().unwrap();
        while files(&folder) < 2 {
            assert!(program.try_wait().unwrap().is_none(), "it ended before it began to write");
            std::thread::sleep(Duration::from_millis(5));
        }
        for signal in signals {
            Command::new("sh").args(["-c", &format!("kill -{signal} {}", program.id())]).status().unwrap();
        }
        let status = program.wait().unwrap();
        assert_eq!((files(&folder), fs::read_to_string(&path).unwrap().as_str()), (1, "older"));
        status.signal()
    }

    #[test]
    fn a_signal_leaves_only_the_older_file() {
        for signal in [SIGINT, SIGHUP, SIGTERM] {
            assert_eq!(ended_by(["record", "-o"], &[signal], None), Some(signal));
        }
    }

    #[test]
    fn a_report_has_no_file_to_leave_behind_until_the_work_is_done() {
        let folder = TempDir::new().unwrap();
        let arguments = ["bisect", "width", "--html", "page", "--engine", "echo \"found [$(ls -A)]\" >&2"];
        let output = command(&arguments).current_dir(folder.path()).output().unwrap();
        assert!(String::from_utf8(output.stderr).unwrap().contains("found []"));
    }

    #[test]
    fn a_run_under_nohup_outlives_its_terminal() {
        assert_eq!(ended_by(["record", "-o"], &[SIGHUP, SIGTERM], Some(SIGHUP)), Some(SIGTERM));
    }

    #[test]
    fn a_write_that_fails_leaves_no_file() {
        for work in [["record", "-o"], ["check", "--html"]] {
            let folder = TempDir::new().unwrap();
            // A limit on the size of files fails a write as a full disk does.
            let mut limited = Command::new("sh");
            limited.args(["-c", r#"ulimit -f 8; exec "$0" "$@""#, env!("CARGO_BIN_EXE_layerdiff")]);
            let output = limited
                .args(work)
                .args([&path_in(&folder, "result"), "--backend", "cpu", "--steps", "3"])
                .output()
                .unwrap();
            assert!(String::from_utf8(output.stderr).unwrap().starts_with("error: cannot write"));
            assert_eq!((output.status.code(), files(&folder)), (Some(2), 0));
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_memory_is_an_error() {
    // The first is refused before it starts, and the second fails in an allocation.
    for (arguments, message) in [
        ("check --steps 1000000", "for 1000000 tokens take"),
        ("bench --prefill 65536", "error: out of memory;"),
    ] {
        let program = env!("CARGO_BIN_EXE_layerdiff");
        let line = format!("ulimit -v 300000; exec \"$0\" {arguments} --backend cpu");
        let mut shell = std::process::Command::new("/bin/sh");
        let output = shell.args(["-c", &line, program]).env("RAYON_NUM_THREADS", "1").output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), stderr.lines().count()), (Some(2), 1), "{stderr}");
        assert!(stderr.contains(message), "{stderr}");
    }
}
