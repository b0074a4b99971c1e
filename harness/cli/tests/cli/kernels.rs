//! `--kernel`, as far as it needs no device. tests/suite runs the kernels.

use tempfile::tempdir;

use crate::program::{assert_refused, path_in};

const LAUNCH: &str = r#"op = "rms_norm"
source = "mine.wgsl"
arguments = ["x: f32", "weight: f32", "y: f32", "u32: width, f32: eps"]
groups = ["tokens"]
"#;

#[test]
fn a_launch_file_that_is_wrong_in_itself_is_refused_with_its_line() {
    let folder = tempdir().unwrap();
    let launch = path_in(&folder, "mine.toml");
    std::fs::write(path_in(&folder, "mine.wgsl"), "").unwrap();
    for (old, new, words) in [
        ("rms_norm", "rmsnorm", "mine.toml:1: there is no op `rmsnorm`"),
        ("mine.wgsl", "other.wgsl", "mine.toml:2: there is no file"),
        ("mine.wgsl", "mine.toml", "mine.toml:2: the source must be a .metal, .cu or .wgsl file"),
        ("x: f32", "x: float", "mine.toml:3: "),
        ("\"y: f32\", ", "", "mine.toml:3: no argument is `y`"),
        ("u32: width, ", "width + 1, ", "mine.toml:3: a number needs its type first"),
        ("groups =", "group =", "mine.toml:4: unknown field `group`"),
        ("\"tokens\"", "\"ceil(tokens\"", "mine.toml:4: expected `)`"),
        ("\"tokens\"", "1, 1, 1, 1", "mine.toml:4: give from 1 to 3 sizes"),
        ("[\"tokens\"]", "[\"tokens\"]\nallow = [\"f8\"]", "mine.toml:5: \"f8\" is not a rounding"),
        ("[\"tokens\"]", "[\"tokens\"]\nin_place = { x = \"y\" }", "mine.toml:5: `x` does not belong here"),
        ("[\"tokens\"]", "[\"tokens\"]\n[[launch]]\nzeroed = [\"y\"]", "mine.toml:5: op, types"),
    ] {
        std::fs::write(&launch, LAUNCH.replace(old, new)).unwrap();
        assert_refused(&["ops", "--kernel", &launch], &[words]);
    }
}

#[test]
fn a_kernel_that_would_not_run_is_refused() {
    let folder = tempdir().unwrap();
    let [wgsl, launch] = ["mine.wgsl", "mine.toml"].map(|name| path_in(&folder, name));
    assert_refused(&["ops", "--kernel", &format!("rms_norm={wgsl}")], &["there is no file", "mine.wgsl"]);
    std::fs::write(&wgsl, "").unwrap();
    // Editors on Windows save a file like this.
    std::fs::write(&launch, format!("\u{FEFF}{}", LAUNCH.replace('\n', "\r\n"))).unwrap();
    for source in ["mine.metal", "rms_norm=mine.metal", &wgsl, &format!("matmul={wgsl}")] {
        assert_refused(&["ops", "--kernel", source], &["needs a launch file"]);
    }
    assert_refused(&["ops", "--kernel", &launch, "--kernel", &launch], &["give one"]);
    assert_refused(&["check", "--kernel", &launch, "--html", &wgsl], &["would replace the input"]);
    for command in ["ops", "check"] {
        assert_refused(&[command, "--backend", "cpu", "--kernel", &launch], &["needs --backend wgpu"]);
    }
}
