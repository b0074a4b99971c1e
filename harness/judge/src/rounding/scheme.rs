//! The ways in which engines are known to do each rounding.

use layerdiff_core::{Precision, Rounding};

use crate::rounding::grid::{Extent, Grid};

/// What one kind of engine rounds an op's operands to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scheme {
    pub inputs: Option<Grid>,
    pub weights: Option<Grid>,
}

const F32_TINY: f64 = f32::MIN_POSITIVE as f64;
const F16: Grid = float(10, 1.0 / 16_384.0);
const BF16: Grid = float(7, F32_TINY);
const Q8_0: Grid = int8(32, Precision::F16);
/// PyTorch's weights reach from −128 to 127.
const TORCH_ROWS: Grid = Grid::Symmetric { top: 127.5, extent: Extent::Row };
const INT8_ROWS: Grid = Grid::Symmetric { top: 127.0, extent: Extent::Row };
/// The groups that MLX quantizes in.
const GROUPS: [usize; 3] = [32, 64, 128];

const fn float(bits: i32, tiny: f64) -> Grid {
    Grid::Float { bits, tiny, toward_zero: false }
}

const fn int8(length: usize, scale: Precision) -> Grid {
    Grid::Blocks { length, top: 127.0, highest: 127.0, scale }
}

/// The schemes of `rounding` in an op that it affects, with the coarsest weights last. There are none if it happens
/// inside the op, where it cannot be replayed.
pub(crate) fn schemes(rounding: Rounding, has_matrix: bool, head_width: Option<usize>) -> Vec<Scheme> {
    let of_inputs =
        |grids: &[Grid]| grids.iter().map(|&grid| Scheme { inputs: Some(grid), weights: None }).collect();
    let of_weights =
        |grids: &[Grid]| grids.iter().map(|&grid| Scheme { inputs: None, weights: Some(grid) }).collect();
    let of_cache = |ggml: Grid, highest: f64| {
        let fits = |length: &usize| head_width.is_some_and(|width| width % length == 0);
        let mlx = GROUPS.into_iter().filter(fits).map(|length| Grid::Affine { length, highest });
        of_inputs(&Vec::from_iter([ggml].into_iter().chain(mlx)))
    };

    match rounding {
        Rounding::F16Cache | Rounding::F16Attention | Rounding::F16Activations => of_inputs(&[F16]),
        Rounding::Tf32 => {
            of_inputs(&[float(10, F32_TINY), Grid::Float { bits: 10, tiny: F32_TINY, toward_zero: true }])
        }
        Rounding::Bf16Cache | Rounding::Bf16Activations => of_inputs(&[BF16]),
        Rounding::Fp8Cache => of_inputs(&[float(3, 1.0 / 64.0)]),
        Rounding::Int8Cache => of_cache(Q8_0, 255.0),
        Rounding::Int4Cache => {
            of_cache(Grid::Blocks { length: 32, top: 8.0, highest: 7.0, scale: Precision::F16 }, 15.0)
        }
        // ggml's Q8_0 and Q8_1, groups of 128, ggml's Q8_K, and one scale a token.
        Rounding::Int8Activations => {
            let [groups, q8_k, rows] = [128, 256, usize::MAX].map(|length| int8(length, Precision::F32));
            of_inputs(&[Q8_0, groups, q8_k, rows])
        }
        Rounding::Fp8Activations => of_inputs(&[128, usize::MAX].map(|length| Grid::Fp8Blocks { length })),
        Rounding::Fp4Activations => of_inputs(&[Grid::Nvfp4, Grid::Mxfp4]),
        Rounding::F16Weights if has_matrix => of_weights(&[F16]),
        Rounding::Bf16Weights if has_matrix => of_weights(&[BF16]),
        Rounding::Int8Weights => {
            of_weights(&[Grid::Affine { length: 64, highest: 255.0 }, Q8_0, TORCH_ROWS, INT8_ROWS])
        }
        Rounding::Int8Dynamic => dynamic_schemes(),
        _ => Vec::new(),
    }
}

fn dynamic_schemes() -> Vec<Scheme> {
    let scheme = |weights, inputs| Scheme { inputs: Some(inputs), weights: Some(weights) };
    // torchao, and others that scale each row of both operands.
    let mut schemes = vec![scheme(TORCH_ROWS, INT8_ROWS), scheme(INT8_ROWS, INT8_ROWS)];
    // `quantize_dynamic` gives up one bit of the inputs on x86. An output head may get only a step's last row.
    for weights in [TORCH_ROWS, Grid::Symmetric { top: 127.5, extent: Extent::Tensor }] {
        for extent in [Extent::Row, Extent::Tensor] {
            schemes.extend([255.0, 127.0].map(|steps| scheme(weights, Grid::Asymmetric { steps, extent })));
        }
    }
    schemes
}
