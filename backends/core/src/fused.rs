//! Runs of ops that a backend may compute in one kernel.

use crate::{Activation, Matmul, Op, RmsNorm};

/// A run of ops whose inner results need not exist. Only its output is judged.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "few are made, and backends match on the fields")]
pub enum Fused {
    /// `matmul(norm(x))`.
    NormMatmul {
        /// Of the input.
        norm: RmsNorm,
        /// Of the norm's result.
        matmul: Matmul,
    },
    /// `activation(gate) · up`, of inputs `gate` and `up`. With SiLU it is SwiGLU.
    Gate(Activation),
    /// `activation(gate(x)) · up(x)`.
    GatedMatmul {
        /// The projection that is activated.
        gate: Matmul,
        /// The other one.
        up: Matmul,
        /// Of the gate.
        activation: Activation,
    },
    /// Of inputs `x` and `residual`, two results side by side in each row of the output: their sum, and then the norm
    /// of that sum.
    AddNorm(RmsNorm),
}

/// One op of a run of ops.
#[derive(Clone, Debug)]
pub struct Stage {
    /// What is computed.
    pub op: Op,
    /// Indices among the run's inputs, followed by the outputs of its stages.
    pub inputs: Vec<usize>,
}

impl Fused {
    /// The ops that it stands for. The last gives its output.
    pub fn stages(&self) -> Vec<Stage> {
        let stage = |op, inputs: &[usize]| Stage { op, inputs: inputs.to_vec() };
        match self.clone() {
            Self::NormMatmul { norm, matmul } => {
                vec![stage(Op::RmsNorm(norm), &[0]), stage(Op::Matmul(matmul), &[1])]
            }
            Self::Gate(activation) => vec![stage(Op::Activation(activation), &[0]), stage(Op::Mul, &[2, 1])],
            Self::GatedMatmul { gate, up, activation } => vec![
                stage(Op::Matmul(gate), &[0]),
                stage(Op::Matmul(up), &[0]),
                stage(Op::Activation(activation), &[1]),
                stage(Op::Mul, &[3, 2]),
            ],
            Self::AddNorm(norm) => {
                vec![stage(Op::Add, &[0, 1]), stage(Op::RmsNorm(norm), &[2]), stage(Op::Concat, &[2, 3])]
            }
        }
    }

    /// The one whose [`stages`](Self::stages) these are, if there is one.
    pub fn of(stages: &[Stage]) -> Option<Self> {
        let fused = match Vec::from_iter(stages.iter().map(|stage| stage.op.clone())).as_slice() {
            [Op::RmsNorm(norm), Op::Matmul(matmul)] => {
                Self::NormMatmul { norm: norm.clone(), matmul: matmul.clone() }
            }
            [Op::Activation(activation), Op::Mul] => Self::Gate(*activation),
            [Op::Matmul(gate), Op::Matmul(up), Op::Activation(activation), Op::Mul] => {
                Self::GatedMatmul { gate: gate.clone(), up: up.clone(), activation: *activation }
            }
            [Op::Add, Op::RmsNorm(norm), Op::Concat] => Self::AddNorm(norm.clone()),
            _ => return None,
        };
        fused.stages().iter().zip(stages).all(|(own, given)| own.inputs == given.inputs).then_some(fused)
    }
}
