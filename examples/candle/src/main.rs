//! candle's CPU ops as a backend: the quantized matmul, RMSNorm and RoPE.
//!
//! `cargo run` gives a test for each op and format, and `cargo run -- rms_norm` picks some.

use std::process::ExitCode;

use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{DType, Device, Module, Tensor};
use layerdiff::{
    Backend, BackendError, Call, Description, Encoding, Ggml, Matmul, Op, Precision, Rope, Rounding, Suite,
};

struct Candle;

enum Kernel {
    Matmul(QMatMul),
    RmsNorm { weight: Tensor, eps: f32 },
    Rope(Rope),
}

impl Backend for Candle {
    type Buffer = Vec<f32>;
    type Kernel = (Kernel, DType);

    fn describe(&self) -> Description {
        Description { name: "candle".into(), device: "cpu".into() }
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        let dtype = match precision {
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::Bf16 => DType::BF16,
        };
        let kernel = match op {
            Op::Matmul(Matmul { weight, bias: None }) => {
                let Encoding::Ggml(format, blocks) = weight.encoding() else {
                    return Err(BackendError::Unsupported);
                };
                let (format, shape) = (quantized_type(*format)?, vec![weight.rows(), weight.columns()]);
                let weight = qtensor_from_ggml(format, blocks, shape, &Device::Cpu);
                Kernel::Matmul(weight.and_then(QMatMul::from_qtensor).map_err(failure)?)
            }
            Op::RmsNorm(norm) => {
                let weight = Tensor::new(&*norm.weight, &Device::Cpu).and_then(|all| all.to_dtype(dtype));
                Kernel::RmsNorm { weight: weight.map_err(failure)?, eps: norm.eps as f32 }
            }
            Op::Rope(rope) if rope.rotary_dim == rope.head_dim => Kernel::Rope(rope.clone()),
            _ => return Err(BackendError::Unsupported),
        };
        Ok((kernel, dtype))
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn run(&mut self, (kernel, dtype): &Self::Kernel, call: Call<'_, Vec<f32>>) -> Result<(), BackendError> {
        let (x, y) = (&call.inputs[0], call.output);
        let rows = Vec::from_iter((0..x.layout.rows).map(|row| x.buffer[x.layout.row(row)].to_vec()));
        for (row, values) in compute(kernel, *dtype, rows, call.start).map_err(failure)?.iter().enumerate() {
            y.buffer[y.layout.row(row)].copy_from_slice(values);
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.clone())
    }
}

fn compute(
    kernel: &Kernel,
    dtype: DType,
    rows: Vec<Vec<f32>>,
    start: usize,
) -> candle_core::Result<Vec<Vec<f32>>> {
    let (tokens, x) = (rows.len(), Tensor::new(rows, &Device::Cpu)?.to_dtype(dtype)?);
    let y = match kernel {
        Kernel::Matmul(weight) => weight.forward(&x)?,
        Kernel::RmsNorm { weight, eps } => {
            candle_nn::ops::rms_norm(&x.reshape(((), weight.elem_count()))?, weight, *eps)?
        }
        Kernel::Rope(rope) => {
            // The op takes its tables from the caller.
            let angles = (start..start + tokens)
                .map(|position| Vec::from_iter(rope.frequencies().iter().map(|each| position as f64 * each)));
            let angles = Tensor::new(Vec::from_iter(angles), &Device::Cpu)?;
            let table = |wave: Tensor| (wave * rope.amplitude())?.to_dtype(dtype);
            let heads = x.reshape((1, tokens, (), rope.head_dim))?.transpose(1, 2)?.contiguous()?;
            candle_nn::rotary_emb::rope(&heads, &table(angles.cos()?)?, &table(angles.sin()?)?)?
                .transpose(1, 2)?
        }
    };
    y.reshape((tokens, ()))?.to_dtype(DType::F32)?.to_vec2()
}

fn quantized_type(format: Ggml) -> Result<GgmlDType, BackendError> {
    Ok(match format {
        Ggml::Q4_0 => GgmlDType::Q4_0,
        Ggml::Q4_1 => GgmlDType::Q4_1,
        Ggml::Q5_0 => GgmlDType::Q5_0,
        Ggml::Q5_1 => GgmlDType::Q5_1,
        Ggml::Q8_0 => GgmlDType::Q8_0,
        Ggml::Q2_K => GgmlDType::Q2K,
        Ggml::Q3_K => GgmlDType::Q3K,
        Ggml::Q4_K => GgmlDType::Q4K,
        Ggml::Q5_K => GgmlDType::Q5K,
        Ggml::Q6_K => GgmlDType::Q6K,
        _ => return Err(BackendError::Unsupported),
    })
}

fn failure(error: candle_core::Error) -> BackendError {
    BackendError::Kernel(error.to_string())
}

fn main() -> ExitCode {
    // Like ggml, candle rounds a quantized matmul's inputs to 8 bits.
    Suite::default().allow(Rounding::Int8Activations).main(|| Ok(Candle))
}
