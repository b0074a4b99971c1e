//! Puts together the WGSL that defines `decode` for a weight format.

use layerdiff_core::Ggml;
use layerdiff_core::launch::Decoder;

macro_rules! files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("kernels/decoders/", $name, ".wgsl"))),+)
    };
}

pub(crate) fn source(decoder: Decoder) -> String {
    match decoder {
        Decoder::Dense => files!("common", "dense").to_owned(),
        Decoder::Affine => files!("common", "affine").to_owned(),
        Decoder::Fp8 => files!("common", "minifloats", "fp8").to_owned(),
        Decoder::Microscaled(mode) => format!(
            "{}fn decode_chunk(index: u32) -> Chunk {{ return {}(index); }}\n",
            files!("common", "minifloats", "microscaled"),
            mode.name()
        ),
        Decoder::Ggml(format) => {
            let kind = format.kind();
            let (name, chunks, bytes) = (kind.name.to_lowercase(), kind.block_values / 8, kind.block_bytes);
            let choice = format!(
                "const BLOCK_CHUNKS = {chunks}u;\nconst BLOCK_BYTES = {bytes}u;\n\
                 fn decode_block(block: u32, i: u32) -> Chunk {{ return {name}(block, i); }}\n"
            );
            [files!("common", "ggml/common"), family(format), &choice].concat()
        }
    }
}

fn family(format: Ggml) -> &'static str {
    use Ggml::*;
    match format {
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 => files!("ggml/legacy"),
        Q2_K | Q3_K | Q4_K | Q5_K | Q6_K => files!("ggml/k"),
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS => files!("ggml/iq"),
        TQ1_0 | TQ2_0 => files!("ggml/ternary"),
        MXFP4 | NVFP4 => files!("minifloats", "ggml/fp4"),
    }
}
