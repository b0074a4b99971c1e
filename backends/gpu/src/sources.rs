//! Which source files make each routine, and the files that a user puts in their place.
//!
//! WGSL and CUDA have the same files, so a name here is a path under `src/kernels` with no extension.

use std::collections::BTreeSet;

use layerdiff_core::{Ggml, Op, Weight};

use super::planes::decoder;
use super::{Decoder, Routine};

/// The ops that share the file `elementwise`. A replacement may take one of them over on its own.
const ELEMENTWISE_OPS: [&str; 9] =
    ["add", "mul", "silu", "gelu", "gelu_tanh", "sigmoid", "scale", "soft_cap", "select"];

/// Source code that takes the place of one of a backend's own files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelFile {
    /// What it replaces: one of [`KernelFile::names`].
    pub name: String,
    /// What compile errors call it.
    pub path: String,
    /// The source.
    pub text: String,
}

impl KernelFile {
    /// Everything that can be replaced.
    pub fn names() -> BTreeSet<&'static str> {
        Routine::all().flat_map(Routine::files).chain(ELEMENTWISE_OPS).collect()
    }

    /// Whether running `op` runs this file.
    pub fn is_used_by(&self, op: &Op) -> bool {
        Routine::of(op).into_iter().flat_map(Routine::files).any(|file| self.replaces(file, op.name()))
    }

    /// The variants that hold this file.
    pub fn variants(&self) -> Vec<Variant> {
        let op = ELEMENTWISE_OPS.into_iter().find(|&op| op == self.name).unwrap_or_default();
        let holds = |routine: &Routine| routine.files().iter().any(|file| self.replaces(file, op));
        Routine::all().filter(holds).map(|routine| Variant { routine, op }).collect()
    }

    fn replaces(&self, file: &str, op: &str) -> bool {
        self.name == file || file == "elementwise" && self.name == op && ELEMENTWISE_OPS.contains(&op)
    }
}

/// A routine as it is compiled: for all ops, or for one that has a file of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The kernel.
    pub routine: Routine,
    /// Empty for all ops.
    op: &'static str,
}

impl Variant {
    /// The variant of `routine` that the op with this name runs.
    pub fn new(routine: Routine, op: &'static str, replacements: &[KernelFile]) -> Self {
        let is_own = routine == Routine::Elementwise && replacements.iter().any(|file| file.name == op);
        Self { routine, op: if is_own { op } else { "" } }
    }

    /// The names of its files, each with its replacement if there is one.
    pub fn files(self, replacements: &[KernelFile]) -> Vec<(&'static str, Option<&KernelFile>)> {
        let replacement = |name: &str| {
            let fitting = replacements.iter().filter(|file| file.replaces(name, self.op));
            fitting.max_by_key(|file| file.name == self.op)
        };
        self.routine.files().into_iter().map(|name| (name, replacement(name))).collect()
    }
}

impl From<Routine> for Variant {
    fn from(routine: Routine) -> Self {
        Self { routine, op: "" }
    }
}

impl Routine {
    fn of(op: &Op) -> Vec<Self> {
        let matmul = |weight: &Weight| Self::Matmul(decoder(weight).0);
        match op {
            Op::Embed(table) => vec![Self::Embed(decoder(table).0)],
            Op::Matmul(op) => vec![matmul(&op.weight)],
            Op::ExpertMatmul(experts) => experts.iter().map(matmul).collect(),
            Op::RmsNorm(_) => vec![Self::RmsNorm],
            Op::Rope(_) => vec![Self::Rope],
            Op::Attention(_) => vec![Self::Elementwise, Self::Scores, Self::Softmax, Self::Mix],
            Op::TopK(_) => vec![Self::TopK],
            Op::RouterWeights { .. } | Op::Softmax => vec![Self::RouterWeights],
            Op::GatedDelta(_) => vec![Self::Elementwise, Self::DeltaWrite, Self::DeltaRead],
            _ => vec![Self::Elementwise],
        }
    }

    /// Each uses only those before it, and the last has the entry point.
    fn files(self) -> Vec<&'static str> {
        let own: &[&str] = match self {
            Self::Embed(_) => &["embed"],
            Self::Matmul(_) => &["matmul"],
            Self::RmsNorm => &["reduce", "rms_norm"],
            Self::Rope => &["rope"],
            Self::Scores => &["scores"],
            Self::Softmax => &["reduce", "softmax"],
            Self::Mix => &["mix"],
            Self::Elementwise => &["elementwise"],
            Self::TopK => &["top_k"],
            Self::RouterWeights => &["router_weights"],
            Self::DeltaWrite => &["delta_write"],
            Self::DeltaRead => &["delta_read"],
        };
        let decoding = self.decoder().map(|decoder| [&["decoders/common"], decoder_files(decoder)].concat());
        [&["common"], &*decoding.unwrap_or_default(), own].concat()
    }
}

fn decoder_files(decoder: Decoder) -> &'static [&'static str] {
    use Ggml::*;
    match decoder {
        Decoder::Dense => &["decoders/dense"],
        Decoder::Affine => &["decoders/affine"],
        Decoder::Fp8 => &["decoders/minifloats", "decoders/fp8"],
        Decoder::Microscaled(_) => &["decoders/minifloats", "decoders/microscaled"],
        Decoder::Ggml(Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0) => &["decoders/ggml/common", "decoders/ggml/legacy"],
        Decoder::Ggml(Q2_K | Q3_K | Q4_K | Q5_K | Q6_K) => &["decoders/ggml/common", "decoders/ggml/k"],
        Decoder::Ggml(IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS) => {
            &["decoders/ggml/common", "decoders/ggml/iq"]
        }
        Decoder::Ggml(TQ1_0 | TQ2_0 | Q1_0 | Q2_0) => &["decoders/ggml/common", "decoders/ggml/ternary"],
        Decoder::Ggml(MXFP4 | NVFP4) => &["decoders/ggml/common", "decoders/minifloats", "decoders/ggml/fp4"],
    }
}

/// The text of the file `$name` in the calling crate's `src/kernels`, whose files end in `$extension`.
#[macro_export]
macro_rules! kernel_text {
    ($name:expr, $extension:literal) => {
        $crate::kernel_text!($name, $extension;
            "common" "reduce" "embed" "matmul" "rms_norm" "rope" "scores" "softmax" "mix" "elementwise" "top_k"
            "router_weights" "delta_write" "delta_read" "decoders/common" "decoders/dense" "decoders/affine"
            "decoders/minifloats" "decoders/fp8" "decoders/microscaled" "decoders/ggml/common"
            "decoders/ggml/legacy" "decoders/ggml/k" "decoders/ggml/iq" "decoders/ggml/ternary"
            "decoders/ggml/fp4")
    };
    ($name:expr, $extension:literal; $($file:literal)+) => {
        match $name {
            $($file => include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels/", $file, ".", $extension)),)+
            other => unreachable!("no routine has a file {other}"),
        }
    };
}
