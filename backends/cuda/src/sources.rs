//! Puts each routine's CUDA C together.

use layerdiff_core::Ggml;
use layerdiff_core::launch::{Decoder, Routine};

/// The text of kernel files, each under its own name, so that a compiler's errors point into them.
macro_rules! files {
    ($($path:literal),+) => {
        concat!($("#line 1 \"", $path, "\"\n", include_str!(concat!("kernels/", $path))),+)
    };
}

pub(crate) fn source(routine: Routine) -> String {
    let (helpers, kernel) = match routine {
        Routine::Embed(decoder) => (&*decoding(decoder), files!("embed.cu")),
        Routine::Matmul(decoder) => (&*decoding(decoder), files!("matmul.cu")),
        Routine::RmsNorm => (files!("reduce.cu"), files!("rms_norm.cu")),
        Routine::Rope => ("", files!("rope.cu")),
        Routine::Scores => ("", files!("scores.cu")),
        Routine::Softmax => (files!("reduce.cu"), files!("softmax.cu")),
        Routine::Mix => ("", files!("mix.cu")),
        Routine::TopK => ("", files!("top_k.cu")),
        Routine::RouterWeights => ("", files!("router_weights.cu")),
        Routine::DeltaWrite => ("", files!("delta_write.cu")),
        Routine::DeltaRead => ("", files!("delta_read.cu")),
        Routine::Elementwise => ("", files!("elementwise.cu")),
    };
    [files!("common.cu"), helpers, kernel].concat()
}

/// The text that defines `decode` for a weight format.
fn decoding(decoder: Decoder) -> String {
    let own = match decoder {
        Decoder::Dense => files!("decoders/dense.cu").to_owned(),
        Decoder::Affine => files!("decoders/affine.cu").to_owned(),
        Decoder::Fp8 => files!("decoders/minifloats.cu", "decoders/fp8.cu").to_owned(),
        Decoder::Microscaled(mode) => {
            format!("#define FORMAT {}\n", mode.name())
                + files!("decoders/minifloats.cu", "decoders/microscaled.cu")
        }
        Decoder::Ggml(format) => {
            let kind = format.kind();
            let (name, values, bytes) = (kind.name.to_lowercase(), kind.block_values, kind.block_bytes);
            format!(
                "#define FORMAT {name}\nconstexpr unsigned BLOCK_VALUES = {values}, BLOCK_BYTES = {bytes};\n"
            ) + files!("decoders/ggml/common.cu")
                + family(format)
        }
    };
    files!("decoders/common.cu").to_owned() + &own
}

fn family(format: Ggml) -> &'static str {
    use Ggml::*;
    match format {
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 => files!("decoders/ggml/legacy.cu"),
        Q2_K | Q3_K | Q4_K | Q5_K | Q6_K => files!("decoders/ggml/k.cu"),
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS => {
            files!("decoders/ggml/iq.cu")
        }
        TQ1_0 | TQ2_0 => files!("decoders/ggml/ternary.cu"),
        MXFP4 | NVFP4 => files!("decoders/minifloats.cu", "decoders/ggml/fp4.cu"),
    }
}
