//! Files of bare f32: a tensor after four int64 of shape, a KV cache, or each step's last logits.

use layerdiff_core::Bytes;

use super::dump::{Dump, check_step};
use super::{arrays, caches, ids, llama};
use crate::TraceProblem;
use crate::tensor::{Tensor, checked_count};

const SHAPE_BYTES: usize = 4 * size_of::<u64>();

/// `bytes` are those of the file that `dump` is reading.
pub(super) fn add(key: &str, bytes: Bytes, in_folder: bool, dump: &mut Dump) -> Result<(), TraceProblem> {
    if let Some((name, step)) = caches::parse_key(&arrays::key(&dump.file)) {
        check_step(step, &name)?;
        dump.caches.insert((name, step), bytes);
        return Ok(());
    }
    let (step, name) = arrays::step_and_tap(key, dump);
    if let Some((shape, count)) = shape(&bytes) {
        let (expected, found) = (count * size_of::<f32>(), bytes.len() - SHAPE_BYTES);
        if expected != found {
            return Err(TraceProblem::Size { what: format!("its shape {shape:?}"), expected, found });
        }
        return dump.add(step, &name, Tensor::f32(shape, bytes.slice(SHAPE_BYTES..)));
    }
    if in_folder && !name.contains("logits") && ids::neighbours(&dump.file).all(|file| file == dump.file) {
        dump.leave_out("it has no shape, and nothing beside it says that it holds logits", key);
        return Ok(());
    }
    if key.starts_with("llamacpp-") {
        llama::declare_defaults(dump);
    }
    // With ids beside it, the file has a row for each id that was generated, or else the prompt's one row.
    let rows = match &dump.options.steps {
        _ if !dump.later_ids.is_empty() => dump.later_ids.len(),
        Some(steps) if dump.prompt.is_empty() && !key.contains('/') => steps.len(),
        _ => 1,
    };
    if bytes.is_empty() || !bytes.len().is_multiple_of(rows * size_of::<f32>()) {
        return Err(TraceProblem::RawSize { bytes: bytes.len(), rows });
    }
    bytes.chunks(bytes.len() / rows).enumerate().try_for_each(|(index, row)| {
        let logits = Tensor::f32(vec![1, row.len() / size_of::<f32>()], bytes.slice_ref(row));
        dump.add(step.saturating_add(index), "logits", logits)
    })
}

/// Read as floats, a shape would be subnormals with zeros between them, which no logits begin with.
fn shape(bytes: &[u8]) -> Option<(Vec<usize>, usize)> {
    let lengths = bytes.get(..SHAPE_BYTES)?.as_chunks().0.iter().map(|&length| u64::from_le_bytes(length));
    let lengths =
        lengths.skip_while(|&length| length == 0).map(|length| (length < 1 << 23).then_some(length as usize));
    let shape: Vec<usize> = lengths.collect::<Option<_>>()?;
    let count = checked_count(&shape).filter(|_| !shape.is_empty())?;
    Some((shape, count))
}
