//! Puts each routine's CUDA C together.

use layerdiff_core::launch::{Decoder, Routine};

/// The text of kernel files, each under its own name, so that a compiler's errors point into them.
macro_rules! files {
    ($($path:literal),+) => {
        concat!($("#line 1 \"", $path, "\"\n", include_str!(concat!("kernels/", $path))),+)
    };
}

pub(crate) fn source(routine: Routine) -> String {
    let decoding = |decoder| match decoder {
        Decoder::Dense => files!("decoders/common.cu", "decoders/dense.cu"),
        Decoder::Affine => files!("decoders/common.cu", "decoders/affine.cu"),
    };
    let (helpers, kernel) = match routine {
        Routine::Embed(decoder) => (decoding(decoder), files!("embed.cu")),
        Routine::Matmul(decoder) => (decoding(decoder), files!("matmul.cu")),
        Routine::RmsNorm => (files!("reduce.cu"), files!("rms_norm.cu")),
        Routine::Rope => ("", files!("rope.cu")),
        Routine::Scores => ("", files!("scores.cu")),
        Routine::Softmax => (files!("reduce.cu"), files!("softmax.cu")),
        Routine::Mix => ("", files!("mix.cu")),
        Routine::Elementwise => ("", files!("elementwise.cu")),
    };
    [files!("common.cu"), helpers, kernel].concat()
}
