//! Puts each routine's WGSL together.

use include_dir::{Dir, File, include_dir};
use layerdiff_core::Ggml;
use layerdiff_gpu::{Decoder, Routine};

/// The whole text of a routine.
pub(crate) fn source(routine: Routine) -> String {
    routine.with_threads(&files(&routine.files()))
        + &routine.decoder().map(choice_of_format).unwrap_or_default()
}

/// Our files with these names, one after the other.
pub fn files(names: &[&str]) -> String {
    names.iter().map(|name| built_in(&format!("{name}.wgsl"))).collect()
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
        Decoder::Microscaled(mode) => {
            format!("fn decode_chunk(index: u32) -> Chunk {{ return {}(index); }}\n", mode.name())
        }
        // Q6_K has a file of its own.
        Decoder::Ggml(Ggml::Q6_K) => String::new(),
        Decoder::Ggml(format) if !decoder.gives_chunks() => {
            format!(
                "const FORMAT = {};\nconst BLOCK_BYTES = {}u;\n",
                format.kind().name,
                format.kind().block_bytes
            )
        }
        Decoder::Ggml(format) => {
            let kind = format.kind();
            let (name, chunks, bytes) = (kind.name.to_lowercase(), kind.block_values / 8, kind.block_bytes);
            format!(
                "const BLOCK_CHUNKS = {chunks}u;\nconst BLOCK_BYTES = {bytes}u;\n\
                 fn decode_block(block: u32, i: u32) -> Chunk {{ return {name}(block, i); }}\n"
            )
        }
        Decoder::Integers(layout) => format!("const LAYOUT = {};\n", layout.name().to_uppercase()),
        Decoder::Dense(stored) | Decoder::Affine4(stored) => {
            format!("const STORED = {};\n", stored.to_string().to_uppercase())
        }
        Decoder::Affine | Decoder::Fp8 | Decoder::Nvfp4 | Decoder::Bnb4 => String::new(),
    }
}
