//! The launches of a mixture of experts.

use std::sync::OnceLock;

use layerdiff_core::{BackendError, Op, Precision, View, Weight, expert_index};

use super::{
    Block, Launcher, MAX_TURNS, Operand, Parameters, Routine, Values, launch_rows, store_blocks, sum_products,
};

/// Launches a routine in which each thread loops over the logits of all experts, which are the first input.
pub(super) fn route<L: Launcher>(
    device: &mut L,
    routine: Routine,
    p: Parameters,
    y: &Operand<'_, L::Memory>,
    inputs: &[Operand<'_, L::Memory>],
) -> Result<(), BackendError> {
    let count = inputs[0].layout.columns;
    if count > MAX_TURNS {
        return Err(BackendError::Unsupported);
    }
    launch_rows(
        device,
        routine,
        Parameters { count, ..p },
        &Vec::from_iter([y].into_iter().chain(inputs)),
        &[],
    )
}

pub(super) fn weighted_sum<L: Launcher>(
    device: &mut L,
    rounding: Precision,
    y: &Operand<'_, L::Memory>,
    inputs: &[Operand<'_, L::Memory>],
) -> Result<(), BackendError> {
    let (x, weights, width) = (&inputs[0], &inputs[1], y.layout.columns);
    let term = |slot| [x.columns(slot * width, width), weights.columns(slot, 1)];
    sum_products(device, rounding, y, weights.layout.columns, term)
}

/// The matrices of one op's experts. Each goes to the device when a token first chooses it.
pub(super) struct Stored<M>(Vec<OnceLock<Vec<Block<M>>>>);

impl<M> Stored<M> {
    pub fn new(op: &Op) -> Self {
        let count = if let Op::ExpertMatmul(experts) = op { experts.len() } else { 0 };
        Self((0..count).map(|_| OnceLock::new()).collect())
    }

    /// Reads the ids back, and launches the plain matmul for each. An id that is no expert's writes nothing.
    pub fn project(
        &self,
        device: &mut impl Launcher<Memory = M>,
        experts: &[Weight],
        rounding: Precision,
        y: &Operand<'_, M>,
        x: &Operand<'_, M>,
        ids: &View<'_, Values<M>>,
    ) -> Result<(), BackendError> {
        let (at, ids) = (ids.layout, ids.buffer.download(device)?);
        for (token, slot) in (0..at.rows).flat_map(|token| (0..at.columns).map(move |slot| (token, slot))) {
            let id = ids[at.offset + token * at.stride + slot];
            let Some(expert) = expert_index(id.into(), experts.len()) else { continue };
            let (weight, stored, row) = (&experts[expert], &self.0[expert], token..token + 1);
            let blocks = match stored.get() {
                Some(blocks) => blocks,
                None => store_blocks(device, weight, rounding).map(|blocks| stored.get_or_init(|| blocks))?,
            };
            let x = x.rows(&row).columns(slot * weight.columns() % x.layout.columns, weight.columns());
            for Block { decoder, parameters: p, planes } in blocks {
                let y = y.rows(&row).columns(slot * weight.rows() + p.first, p.count);
                launch_rows(device, Routine::Matmul(*decoder), *p, &[&y, &x], planes)?;
            }
        }
        Ok(())
    }
}
