//! The cases of the fused kernels that hold a matmul.

use layerdiff_core::{Fused, Ggml, Precision};

use super::elementwise::GATES;
use super::matmul::MatmulShape;
use super::rms_norm::{RmsNormShape, rms_norm};
use crate::suite::fill::{Fill, ORDINARY};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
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
pub(super) struct FusedMatmulShape {
    /// Whether it is `activation(gate(x)) · up(x)`, and not `matmul(norm(x))`.
    is_gated: bool,
    inputs: usize,
    outputs: usize,
}

impl FusedMatmulShape {
    pub const NORM: Self = Self { is_gated: false, inputs: 1, outputs: 1 };
    pub const GATED: Self = Self { is_gated: true, ..Self::NORM };
}

impl CaseShape for FusedMatmulShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![(&mut self.inputs, 1..=600), (&mut self.outputs, 1..=40)]
    }

    fn fills(&self) -> Vec<&'static Fill> {
        if self.is_gated { vec![&ORDINARY] } else { RmsNormShape::default().fills() }
    }

    fn listed(&self) -> Vec<CaseSpec> {
        let ordinary = case(Self { inputs: 544, outputs: 35, ..*self }).widths(&[33, 1]);
        let small = case(Self { inputs: 64, outputs: 7, ..*self }).widths(&[1, 2, 9]);
        let formats = [ordinary, small].into_iter().flat_map(|spec| spec.each_variant(FORMATS.len()));
        formats.chain(case(Self { inputs: 132, outputs: 96, ..*self }).widths(&[9, 1]).each_fill()).collect()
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

    fn trial_name(&self) -> Option<&'static str> {
        Some(if self.is_gated { "fused::gated_matmul" } else { "fused::norm_matmul" })
    }
}
