//! No command replaces one of its inputs, or a file of a checkpoint.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use layerdiff::{Check, Cpu, Model, export_weights};
use layerdiff_trace::WholeFile;
use tempfile::TempDir;

use crate::program::{command, fixture};

/// A folder with the sharded checkpoint `m`, its trace `run`, a `dump` folder and some small inputs.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let work = Self(TempDir::new().unwrap());
        ["m", "dump"].iter().for_each(|folder| fs::create_dir(work.path(folder)).unwrap());
        for file in fs::read_dir(fixture("llama")).unwrap().map(Result::unwrap) {
            fs::write(work.path("m").join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        fs::rename(work.path("m/f32.trace.safetensors"), work.path("run")).unwrap();
        let texts = [
            "prompt",
            "my.wgsl",
            "engine.py",
            "m/README.md",
            "log.txt",
            "nodes.jsonl",
            "nodes.bin",
            "nodes.err",
        ];
        texts.iter().for_each(|file| fs::write(work.path(file), "some text").unwrap());
        fs::write(work.path("ids"), "1,2,3").unwrap();
        fs::write(work.path("dump/logits.bin"), [0x3F; 64]).unwrap();
        work
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
        let of = |path: PathBuf| match path.is_dir() && !path.is_symlink() {
            true => Self::contents(&path),
            false => [(path.clone(), fs::read(path).unwrap_or_default())].into(),
        };
        folder.read_dir().unwrap().flat_map(|entry| of(entry.unwrap().path())).collect()
    }

    /// Gives what was printed to stderr.
    #[track_caller]
    fn run(&self, line: &str, code: i32) -> String {
        let output = command(&Vec::from_iter(line.split(' '))).current_dir(self.0.path()).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{line}: {stderr}");
        stderr
    }

    #[track_caller]
    fn assert_spared(&self, lines: &[&str], reason: &str) {
        let before = Self::contents(self.0.path());
        for line in lines {
            let stderr = self.run(line, 2);
            assert!(stderr.starts_with("error: cannot write") && stderr.contains(reason), "{line}: {stderr}");
            assert!(Self::contents(self.0.path()) == before, "{line} changed a file");
        }
    }
}

#[test]
fn no_kind_of_input_is_replaced() {
    let lines = [
        "record m --prompt-file prompt -o prompt",
        "record m --tokens @ids -o ./m/../ids",
        "verify m run --junit m/config.json",
        "weights m --export m/config.json",
        "diff run log.txt --markdown log.txt",
        "diff run run --twin log.txt --html log.txt",
        "diff run dump --html dump/logits.bin",
        "verify m nodes.jsonl --html nodes.bin",
        "verify m nodes.bin --html nodes.err",
        "check --kernel rms_norm=my.wgsl --html my.wgsl",
        "ops --judge dump --junit dump/logits.bin",
        "bisect width --watch @ids --html ids",
        "bisect speculative m --eagle dump --html dump/logits.bin",
        "bisect lifecycle --engine ./engine.py --markdown engine.py",
    ];
    Workspace::new().assert_spared(&lines, "would replace the input");
}

#[test]
fn no_file_of_any_checkpoint_is_replaced_or_hidden() {
    let lines = [
        "record m -o m/model.safetensors",
        "record -o m/model-trace.safetensors",
        "weights m --export m/model.safetensors",
        "check --html m/chat_template.jinja",
        "check --junit m/tokenizer.json",
        "check --markdown m/README.md",
    ];
    Workspace::new().assert_spared(&lines, "a file of the checkpoint");
}

#[test]
fn two_outputs_are_two_files() {
    Workspace::new().assert_spared(&["check --html new --junit dump/../new"], "the same file as the output");
}

#[cfg(unix)]
#[test]
fn links_lead_to_the_same_refusal() {
    let work = Workspace::new();
    let link = |target: &str, name: &str| std::os::unix::fs::symlink(target, work.path(name)).unwrap();
    for (target, name) in
        [("prompt", "soft"), ("m", "folder"), ("m/model.safetensors", "ahead"), ("new", "dangling")]
    {
        link(target, name);
    }
    fs::hard_link(work.path("m/tokenizer.json"), work.path("hard")).unwrap();
    fs::rename(work.path("m/config.json"), work.path("elsewhere")).unwrap();
    link("../elsewhere", "m/config.json");
    let inputs = [
        "record m --prompt-file prompt -o soft",
        "record m --prompt-file soft -o prompt",
        "record m -o hard",
        "record m/config.json -o elsewhere",
    ];
    work.assert_spared(&inputs, "would replace the input");
    work.assert_spared(&["record -o ahead", "record -o folder/config.json"], "a file of the checkpoint");
    work.assert_spared(&["check --html new --junit dangling"], "the same file as the output");

    ["cache/blobs", "cache/snapshots"]
        .iter()
        .for_each(|folder| fs::create_dir_all(work.path(folder)).unwrap());
    fs::write(work.path("cache/blobs/0a1b"), "{}").unwrap();
    work.assert_spared(&["record -o cache/blobs/0a1b"], "a file of the checkpoint");
}

#[test]
fn an_earlier_output_is_replaced_even_beside_a_checkpoint() {
    let work = Workspace::new();
    for _ in 0..2 {
        work.run("record m --steps 3 -o m/run.safetensors", 0);
        work.run("weights m --export m/f32.safetensors", 0);
        work.run("verify m run --html m/a.html --junit m/a.xml --markdown m/a.md", 0);
        work.run("record --steps 3 -o model.safetensors", 0);
    }
}

#[test]
fn the_librarys_writers_refuse_the_same() {
    let work = Workspace::new();
    let (before, folder) = (Workspace::contents(work.0.path()), work.path("m"));
    let model = Model::open(folder.to_str().unwrap()).unwrap();
    for path in ["m/config.json", "m/model.safetensors", "m/README.md"].map(|file| work.path(file)) {
        assert!(WholeFile::create(&path).is_err());
        assert!(Check::new(&model).record(Cpu, &path).is_err());
        assert!(export_weights(model.name(), Cpu, &path, &|_, _| {}).is_err());
    }
    assert!(Workspace::contents(work.0.path()) == before);
}

#[test]
fn a_git_lfs_pointer_is_named_wherever_a_file_is_read() {
    let work = Workspace::new();
    let pointer =
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 9\n", "0".repeat(64));
    for (file, line) in [
        ("m/tokenizer.json", "record m --prompt Paris -o new"),
        ("m/model-00002-of-00003.safetensors", "check m --backend cpu"),
        ("m/config.json", "weights m"),
        ("model.gguf", "check model.gguf --backend cpu"),
        ("run", "show run"),
        ("dump/logits.bin", "show dump"),
        ("saved.case", "ops --replay saved.case"),
        ("prompt", "check --prompt-file prompt"),
    ] {
        fs::write(work.path(file), &pointer).unwrap();
        let stderr = work.run(line, 2);
        assert!(stderr.contains(file) && stderr.contains("git lfs pull"), "{line}: {stderr}");
    }
}
