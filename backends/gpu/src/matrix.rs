//! How a weight matrix lies on a device: cut by rows to fit a binding, in the planes that its decoder reads.

use std::sync::OnceLock;

use layerdiff_core::{BackendError, Weight};

use crate::decoder::{Decoder, planes, rows_within};
use crate::launcher::Launcher;
use crate::limits::{CHUNK, MATMUL_THREADS, MAX_GROUPS, MAX_TEAM, TEAM_ROWS};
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

    /// The rows of every part but the last, under a binding limit of so many bytes.
    pub fn rows_in_part(&self, limit: usize) -> usize {
        const MAX_ROWS: usize = MAX_GROUPS * (MATMUL_THREADS / MAX_TEAM) * TEAM_ROWS;
        // A part's share of an output row must fit a binding too.
        rows_within(&self.weight, usable_words(limit)).clamp(1, MAX_ROWS)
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
        let rows = self.rows_in_part(device.binding_limit());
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

impl<M> MatrixPart<M> {
    /// The parameters of `Routine::Matmul` and `Routine::Matvec`, where one matrix has this many `outputs`.
    ///
    /// A team's size sets the order of its sums, so it depends on the length of a row alone. Every member gets a span.
    pub fn for_matmul(&self, outputs: usize) -> Parameters {
        const LONGEST_SPAN: usize = 4 * CHUNK;
        /// The members of a smaller team would not cover a run of Q6_K's spans.
        const MIN_TEAM: usize = 4;
        let spans = (self.parameters.depth / LONGEST_SPAN).max(1);
        // With one span of a short row for each member, adding up their sums would cost as much as the products.
        let team = if spans >= MAX_TEAM { MAX_TEAM } else { (spans / 4).max(MIN_TEAM).min(spans) };
        Parameters { heads: team.ilog2() as usize, window: outputs, ..self.parameters }
    }
}
