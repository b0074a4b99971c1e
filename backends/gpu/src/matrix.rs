//! How a weight matrix lies on a device: cut by rows to fit a binding, in the planes that its decoder reads.

use std::sync::OnceLock;

use layerdiff_core::{BackendError, Weight};

use crate::decoder::{Decoder, planes, rows_within};
use crate::launcher::Launcher;
use crate::limits::{MAX_GROUPS, TILE_ROWS};
use crate::parameters::Parameters;
use crate::queue::usable_words;

/// A matrix that goes to the device when it is first used, as most of a model's experts never are.
pub(crate) struct DeviceMatrix<M> {
    pub weight: Weight,
    parts: OnceLock<Vec<MatrixPart<M>>>,
}

/// Consecutive rows of a matrix that fit one binding.
pub(crate) struct MatrixPart<M> {
    pub decoder: Decoder,
    /// Those of the decoder, with the `first` row and the `count` of rows.
    pub parameters: Parameters,
    pub planes: Vec<M>,
}

impl<M> DeviceMatrix<M> {
    pub fn new(weight: Weight) -> Self {
        Self { weight, parts: OnceLock::new() }
    }

    /// Its parts, which the first call uploads.
    pub fn parts(&self, device: &mut dyn Launcher<Memory = M>) -> Result<&[MatrixPart<M>], BackendError> {
        if let Some(parts) = self.parts.get() {
            return Ok(parts);
        }
        let (decoder, settings) = Decoder::of(&self.weight);
        if self.weight.columns() > decoder.max_columns() {
            return Err(BackendError::Unsupported);
        }
        // A part's share of an output row must fit a binding too.
        let rows =
            rows_within(&self.weight, usable_words(device.binding_limit())).clamp(1, MAX_GROUPS * TILE_ROWS);
        let mut parts = Vec::new();
        for (index, block) in self.weight.row_chunks(rows).into_iter().enumerate() {
            let block = block.trimmed();
            let planes = planes(&block).iter().map(|plane| device.store(plane)).collect::<Result<_, _>>()?;
            let parameters = Parameters { first: index * rows, count: block.rows(), ..settings };
            parts.push(MatrixPart { decoder, parameters, planes });
        }
        Ok(self.parts.get_or_init(|| parts))
    }
}
