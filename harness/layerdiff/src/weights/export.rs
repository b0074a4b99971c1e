//! Writes a checkpoint's tensors in f32, as a backend decodes them.

use std::collections::HashMap;
use std::path::Path;

use layerdiff_core::{Backend, Op, Precision, Schedule};
use layerdiff_judge::OpRun;
use layerdiff_model::{Stored, StoredWeight, TensorFile, dtype_of};
use layerdiff_trace::{TensorWriter, check_outputs};

use super::{Weights, blocks};
use crate::{Error, Progress, run_op};

/// Marks a file as an export, which another export may replace.
const DECODED_BY: &str = "layerdiff_decoded_by";

/// Writes each floating-point tensor of `model`, of any family, to a safetensors file under its stored name.
///
/// Gives the names of the tensors that were left out because they hold no such values.
pub fn export_weights(
    model: &str,
    backend: impl Backend,
    path: &Path,
    progress: Progress,
) -> Result<Vec<String>, Error> {
    Weights::default().export(model, backend, path, progress)
}

impl Weights {
    /// [`export_weights`], with these options.
    pub fn export(
        &self,
        model: &str,
        mut backend: impl Backend,
        path: &Path,
        progress: Progress,
    ) -> Result<Vec<String>, Error> {
        check_outputs(&[path], &[Path::new(model)])?;
        let (Stored { weights, others, .. }, precision) =
            (Stored::with_graph(model, self.graph.as_deref())?, Precision::F32);
        let decoder = backend.describe().to_string();
        let metadata = HashMap::from([(DECODED_BY.to_owned(), decoder.clone())]);
        let entry =
            |each: &StoredWeight| (each.weight.name().to_owned(), dtype_of(precision), each.shape.clone());
        let is_export = |old: &TensorFile| old.metadata.contains_key(DECODED_BY);
        let mut file = TensorWriter::create(path, metadata, weights.iter().map(entry).collect(), is_export)?;
        for (index, StoredWeight { weight, .. }) in weights.iter().enumerate() {
            for block in blocks(weight) {
                // Looking up every row of a table decodes it.
                let schedule = Schedule::consecutive([&Vec::from_iter(0..block.rows() as u32)[..]]);
                let lookup = OpRun { op: &Op::Embed(block), schedule: &schedule, inputs: &[], precision };
                let failed = |cause| Error::of_backend(&decoder, weight.name(), cause);
                let values = run_op(&mut backend, &lookup).map_err(failed)?;
                file.write(&precision.encode(values.as_slice().expect("a download is contiguous")))?;
            }
            progress(index + 1, weights.len());
        }
        file.finish()?;
        Ok(others)
    }
}
