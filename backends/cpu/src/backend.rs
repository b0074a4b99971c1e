//! The [`Backend`] over host memory.

use layerdiff_core::{Backend, BackendError, Call, Description, Matmul, Op, Precision};
use rayon::prelude::*;

use crate::fast::{compute, for_each_row, view_mut};
use crate::simd::vectorised;

/// The fewest values that are worth writing on another thread. Most of the time goes to faulting in their pages.
const COPIED_AT_ONCE: usize = 1 << 16;

/// The ndarray backend. It runs every op, on all cores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

impl Backend for Cpu {
    type Buffer = Vec<f32>;
    type Kernel = (Op, Precision);

    fn describe(&self) -> Description {
        Description { name: "cpu".to_owned(), device: format!("ndarray, {}", std::env::consts::ARCH) }
    }

    fn is_gpu(&self) -> Option<bool> {
        Some(false)
    }

    fn is_baseline(&self) -> bool {
        true
    }

    fn takes_segments(&self) -> bool {
        true
    }

    fn prepare(&mut self, op: &Op, precision: Precision) -> Result<Self::Kernel, BackendError> {
        let mut own = op.clone();
        // The kernel keeps one copy of a transposed matrix for all steps.
        if let Op::Matmul(Matmul { weight, .. }) = &mut own {
            *weight = weight.row_major().into_owned();
        }
        Ok((own, op.output_precision(precision)))
    }

    fn upload(&mut self, values: &[f32], _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok(values.to_vec())
    }

    fn allocate(&mut self, length: usize, _: Precision) -> Result<Vec<f32>, BackendError> {
        Ok((0..length).into_par_iter().with_min_len(COPIED_AT_ONCE).map(|_| f32::NAN).collect())
    }

    fn run(
        &mut self,
        (op, precision): &Self::Kernel,
        mut call: Call<'_, Vec<f32>>,
    ) -> Result<(), BackendError> {
        call.validate(op, Vec::len)?;
        compute(op, &mut call);
        if *precision != Precision::F32 {
            for_each_row(view_mut(call.output.buffer, call.output.layout), &|_, y| round(*precision, y));
        }
        Ok(())
    }

    fn download(&mut self, buffer: &Vec<f32>) -> Result<Vec<f32>, BackendError> {
        Ok(buffer.par_iter().with_min_len(COPIED_AT_ONCE).copied().collect())
    }
}

fn round(precision: Precision, values: &mut [f32]) {
    vectorised(
        #[inline(always)]
        move || {
            for value in values {
                *value = precision.round(*value);
            }
        },
    );
}
