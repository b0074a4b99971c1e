//! Puts each routine's CUDA C together.

use include_dir::{Dir, File, include_dir};
use layerdiff_core::BackendError;
use layerdiff_gpu::{Decoder, Routine};

/// The whole text of a routine.
pub fn source(routine: Routine) -> String {
    routine.decoder().map(choice_of_format).unwrap_or_default()
        + &routine.with_threads(&files(&routine.files()))
}

/// Our files with these names, one after the other. Each is under its own name, so that a compiler's errors point into it.
pub fn files(names: &[&str]) -> String {
    let text = |name: &&str| format!("#line 1 \"{name}.cu\"\n{}\n", built_in(&format!("{name}.cu")));
    names.iter().map(text).collect()
}

/// The text of our own file at `path` under `src/kernels`.
fn built_in(path: &str) -> &'static str {
    static KERNELS: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/kernels");
    KERNELS
        .get_file(path)
        .and_then(File::contents_utf8)
        .unwrap_or_else(|| panic!("src/kernels has no {path}"))
}

/// Tells a file that decodes several formats which of them is meant.
fn choice_of_format(decoder: Decoder) -> String {
    match decoder {
        Decoder::Microscaled(mode) => format!("#define FORMAT {}\n", mode.name()),
        Decoder::Ggml(format) => {
            let kind = format.kind();
            let (name, values, bytes) = (kind.name.to_lowercase(), kind.block_values, kind.block_bytes);
            format!(
                "#define FORMAT {name}\nconstexpr unsigned BLOCK_VALUES = {values}, BLOCK_BYTES = {bytes};\n"
            )
        }
        Decoder::Integers(layout) => format!("#define LAYOUT {}\n", layout.name().to_uppercase()),
        Decoder::Dense(stored) | Decoder::Affine4(stored) => {
            format!("#define STORED {}\n", stored.to_string().to_uppercase())
        }
        Decoder::Affine | Decoder::Fp8 | Decoder::Nvfp4 | Decoder::Bnb4 => String::new(),
    }
}

/// The errors in a compiler's log, on one line and without the source that it quotes.
pub fn compile_error(log: &str) -> BackendError {
    const SHOWN: usize = 3;
    let mut errors = Vec::from_iter(log.lines().filter(|line| line.contains("error:")));
    // Each instance of a template repeats its errors.
    errors.dedup();
    errors.truncate(SHOWN);
    // An error inside a template of ours or of the system's is of no use without the line that led to it.
    let is_library = |line: &str| ["layerdiff/", "/usr/"].iter().any(|start| line.starts_with(start));
    let is_origin = |line: &&str| line.contains("required from") || line.contains("requested here");
    if errors.first().is_some_and(|first| is_library(first)) {
        errors.splice(..0, log.lines().filter(is_origin).find(|line| !is_library(line)));
    }
    let text = if errors.is_empty() { log.to_owned() } else { errors.join("; ") };
    BackendError::Kernel(Vec::from_iter(text.split_whitespace()).join(" "))
}
