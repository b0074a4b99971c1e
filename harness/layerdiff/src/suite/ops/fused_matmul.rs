//! The cases of the fused kernels that hold a matmul.

use layerdiff_core::{Fused, Ggml, Precision};

use super::elementwise::GATES;
use super::matmul::MatmulShape;
use super::rms_norm::{self, rms_norm};
use crate::suite::fill::ORDINARY;
use crate::suite::spec::{CaseShape, Computation, Draw, Size, case};
use crate::suite::trial::Trial;
use crate::weight_format::WeightFormat;

/// The formats that fused kernels are most often written for. Each is a variant.
const FORMATS: [WeightFormat; 7] = [
    WeightFormat::Dense(Precision::F32),
    WeightFormat::Dense(Precision::F16),
    WeightFormat::Dense(Precision::Bf16),
    WeightFormat::Affine { bits: 4 },
    WeightFormat::Ggml(Ggml::Q4_0),
    WeightFormat::Ggml(Ggml::Q8_0),
    WeightFormat::Ggml(Ggml::Q4_K),
];

#[derive(Clone, Copy, Debug)]
struct FusedMatmulShape {
    is_gated: bool,
    inputs: usize,
    outputs: usize,
}

/// The trial of `activation(gate(x)) · up(x)` if `is_gated`, and else that of `matmul(norm(x))`.
pub(super) fn trial(is_gated: bool) -> Trial {
    let fills = if is_gated { vec![&ORDINARY] } else { rms_norm::FILLS.to_vec() };
    let sized = |inputs, outputs| case(FusedMatmulShape { is_gated, inputs, outputs });
    let cases = [sized(544, 35).widths(&[33, 1]), sized(64, 7).widths(&[1, 2, 9])];
    let real = [sized(14_336, 2).widths(&[1, 2]), sized(32, 2).widths(&[513]), sized(32, 14_336)];
    let real = real.into_iter().flat_map(|spec| spec.each_variant(FORMATS.len()));
    let formats = cases.into_iter().flat_map(|spec| spec.each_variant(FORMATS.len()));
    let trial =
        Trial::new(&fills, formats.chain(sized(132, 96).widths(&[9, 1]).each_fill(&fills)).chain(real));
    trial.named(if is_gated { "fused::gated_matmul" } else { "fused::norm_matmul" })
}

impl CaseShape for FusedMatmulShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("inputs", &mut self.inputs, 1..=600), ("outputs", &mut self.outputs, 1..=40)]
    }

    fn fit(&mut self, variant: usize) {
        self.inputs = self.inputs.next_multiple_of(FORMATS[variant % FORMATS.len()].block_values(variant));
    }

    fn build(&self, draw: &Draw) -> Computation {
        let shape = MatmulShape { format: draw.pick(&FORMATS), inputs: self.inputs, outputs: self.outputs };
        let matmul = shape.draw(draw, 0);
        let width = matmul.weight.columns();
        let fused = if self.is_gated {
            Fused::GatedMatmul { gate: matmul, up: shape.draw(draw, 2), activation: draw.pick(&GATES) }
        } else {
            Fused::NormMatmul { norm: rms_norm(draw, width), matmul }
        };
        Computation { stages: fused.stages(), widths: vec![width] }
    }
}
