//! What a terminal or a pipe gets.

use std::process::Stdio;

use safetensors::Dtype;
use tempfile::TempDir;

use crate::program::{command, fixture, path_in, run};
use crate::tensors::{load, save};

const FAULTY: [&str; 7] =
    ["check", "--backend", "cpu", "--steps", "9,1", "--inject", "rope-adjacent-pairs@2"];

fn commands() -> Vec<String> {
    let help = run(&["--help"], 0).stdout;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    listed
        .filter_map(|line| Some(line.strip_prefix("  ")?.split_once(' ')?.0.to_owned()))
        .filter(|name| !name.is_empty())
        .collect()
}

#[test]
fn no_line_is_wider_than_100_columns() {
    let model = fixture("gemma4");
    let [exact, rounded] = ["f32", "bf16"].map(|kind| format!("{model}/{kind}.trace.safetensors"));
    let commands = commands();
    let mut runs: Vec<(Vec<&str>, i32)> = vec![
        (FAULTY.to_vec(), 1),
        (vec!["check", "--list-faults"], 0),
        (vec!["backends"], 0),
        (vec!["verify", &model, &rounded], 0),
        (vec!["diff", &exact, &rounded], 0),
        (vec!["show", &exact], 0),
        (vec!["show", &exact, "layers.1.self_attn.q_rope"], 0),
        (vec!["weights", &model], 0),
    ];
    runs.extend(commands.iter().map(|name| (vec!["help", name], 0)));
    for (arguments, code) in runs {
        let stdout = run(&arguments, code).stdout;
        // A path or a command is never broken, so that it can be copied.
        let is_copied = |line: &str| line.contains(&model) || line.contains("reproduce: ");
        let wide = stdout.lines().find(|line| line.chars().count() > 100 && !is_copied(line));
        assert_eq!(wide, None, "{arguments:?}");
    }
}

#[test]
fn each_command_has_examples_and_completions() {
    let script = run(&["completions", "bash"], 0).stdout;
    assert!(script.contains("--markdown"));
    for name in commands().iter().filter(|name| !["help", "backends"].contains(&name.as_str())) {
        assert!(run(&[name, "--help"], 0).stdout.contains("Examples:"), "{name}");
        assert!(script.contains(name), "{name}");
    }
}

#[test]
fn the_verdict_comes_first_and_has_colour_only_if_that_is_wanted() {
    let printed = |variables: &[&str]| {
        let output =
            command(&FAULTY).env_remove("NO_COLOR").envs(variables.iter().map(|name| (name, "1"))).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert!(printed(&[]).starts_with("FAIL  cpu"));
    assert!(printed(&["CLICOLOR_FORCE"]).starts_with("\x1B[1m\x1B[31mFAIL\x1B[0m  cpu"));
    assert_eq!(printed(&["CLICOLOR_FORCE", "NO_COLOR"]), printed(&[]));
}

#[test]
fn a_closed_pipe_changes_nothing() {
    for (arguments, code) in [(&FAULTY[..], 1), (&["completions", "zsh"], 0), (&["--help"], 0)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(code), &b""[..]), "{arguments:?}");
    }
}

#[test]
fn names_cannot_command_the_terminal() {
    const NAME: &str = "\x1B[2J\u{9B}\r\u{202E}name";
    let (folder, model) = (TempDir::new().unwrap(), fixture("qwen3"));
    let (mut tensors, trace) = (load(&fixture("qwen3/f32.trace.safetensors")), path_in(&folder, "trace"));
    tensors.push((format!("0/{NAME}"), Dtype::F32, vec![13, 1], vec![0; 52]));
    save(&trace, &tensors, NAME);
    for (arguments, code) in [
        (&["verify", &model, &trace][..], 3),
        (&["diff", &trace, &trace], 0),
        (&["show", &trace], 0),
        (&["show", &trace, NAME], 0),
        (&["show", &trace, NAME, "--layout", "llama"], 0),
        (&["verify", &model, NAME], 2),
    ] {
        let ran = run(arguments, code);
        let all = ran.stdout + &ran.stderr;
        assert!(
            all.contains("name") && !all.contains(['\x1B', '\u{9B}', '\r', '\u{202E}']),
            "{arguments:?}: {all:?}"
        );
    }
}
