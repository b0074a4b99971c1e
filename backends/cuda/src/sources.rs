//! Puts each routine's CUDA C together.

use include_dir::{Dir, File, include_dir};
use layerdiff_core::BackendError;
use layerdiff_gpu::{Decoder, KernelFile, Variant};

/// The whole text of a variant. Each file is under its own name, so that a compiler's errors point into it.
pub fn source(variant: Variant, replacements: &[KernelFile]) -> String {
    let mut source = variant.routine.decoder().map(choice_of_format).unwrap_or_default();
    for (name, replacement) in variant.files(replacements) {
        let (path, text) = match replacement {
            Some(file) => (file.path.clone(), &*file.text),
            None => (format!("{name}.cu"), built_in(&format!("{name}.cu"))),
        };
        source += &format!("#line 1 {path:?}\n{text}\n");
    }
    source
}

/// A kernel with a signature of its own would take its arguments for other things, and no compiler could tell.
pub fn check_signature(variant: Variant, replacements: &[KernelFile]) -> Result<(), BackendError> {
    let is_signature = |line: &str| line.trim_start().starts_with("KERNEL(");
    match variant.files(replacements).last() {
        Some((_, Some(file))) if !file.text.lines().any(is_signature) => {
            let line = file.text.lines().position(|line| line.contains("__global__")).unwrap_or(0) + 1;
            let remedy = "the kernel's line must start with KERNEL(a, b), which names its two inputs";
            Err(BackendError::Kernel(format!("{}:{line}: {remedy}", file.path)))
        }
        _ => Ok(()),
    }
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
        Decoder::Dense | Decoder::Affine | Decoder::Fp8 | Decoder::Nvfp4 | Decoder::Bnb4 => String::new(),
    }
}

/// The errors in a compiler's log, on one line and without the source that it quotes.
pub fn compile_error(log: &str) -> BackendError {
    const SHOWN: usize = 3;
    let errors = Vec::from_iter(log.lines().filter(|line| line.contains("error:")).take(SHOWN));
    let text = if errors.is_empty() { log.to_owned() } else { errors.join("; ") };
    BackendError::Kernel(Vec::from_iter(text.split_whitespace()).join(" "))
}
