//! `--kernel`, as far as it needs no device. tests/suite runs replaced kernels.

use tempfile::tempdir;

use crate::program::{assert_refused, path_in};

#[test]
fn a_kernel_that_would_not_run_is_refused() {
    let folder = tempdir().unwrap();
    let [wgsl, cu] = ["mine.wgsl", "mine.cu"].map(|name| path_in(&folder, name));
    let [norm, cuda_norm] = [&wgsl, &cu].map(|path| format!("rms_norm={path}"));
    assert_refused(&["ops", "--kernel", &norm], &["mine.wgsl"]);
    [&wgsl, &cu].iter().for_each(|path| std::fs::write(path, "").unwrap());
    assert_refused(&["ops", "--kernel", "rms_norm=mine.metal"], &["NAME=FILE.wgsl"]);
    assert_refused(&["ops", "--kernel", &format!("attention={wgsl}")], &["scores, softmax or mix"]);
    assert_refused(&["ops", "--kernel", &norm, "--kernel", &norm], &["give one"]);
    assert_refused(&["ops", "--kernel", &cuda_norm], &["--backend cuda-on-host"]);
    assert_refused(&["ops", "rope", "--kernel", &norm], &["none of these ops uses rms_norm"]);
    for command in ["ops", "check"] {
        assert_refused(&[command, "--backend", "cpu", "--kernel", &norm], &["needs --backend wgpu"]);
    }
}
