//! Tensors that were recorded as attention holds them, `[1, heads, tokens, head]`.

use std::collections::BTreeMap;

use layerdiff_core::Schedule;
use layerdiff_model::StoredTensor;

use crate::step_tensor::is_state;
use crate::steps::StepRows;
use crate::tensor::{Values, without_batch};

/// The taps that have heads. Only here is a first axis of another length than 1 not taken for a batch.
const WITH_HEADS: [&str; 7] = ["q_rope", "k_rope", "q_norm", "k_norm", "v_norm", "k_cache", "v_cache"];

const UNKNOWN_ORDER: &str = "with as many tokens as heads, nothing tells which come first; flatten the heads, or add a step of another width";

/// Gives a tap's tensors one row a token, if their heads come before their tokens. Fails with the reason if
/// nothing shows which come first.
pub(crate) fn put_tokens_first(
    name: &str,
    by_step: &mut BTreeMap<usize, StoredTensor>,
    schedule: &Schedule,
    step_rows: &[StepRows],
) -> Result<(), &'static str> {
    let has_heads = WITH_HEADS.iter().any(|end| name.trim_end_matches(":in").ends_with(end));
    let split = |step: usize, tensor: &StoredTensor| {
        let tokens =
            if name.ends_with("_cache") { schedule.steps[step].end() } else { step_rows[step].width() };
        let shape = <[usize; 3]>::try_from(without_batch(&tensor.shape)).ok()?;
        let is_split = (has_heads || tensor.shape.len() == 4) && !is_state(name);
        (is_split && shape[1] == tokens && !shape.contains(&0)).then_some(shape)
    };
    // A step with as many tokens as heads shows nothing, so the other steps speak for it.
    let shapes = Vec::from_iter(by_step.iter().map(|(&step, tensor)| split(step, tensor)));
    if shapes.iter().all(|shape| shape.is_some_and(|[heads, tokens, _]| heads == tokens && heads > 1)) {
        return Err(UNKNOWN_ORDER);
    }
    if !shapes.iter().flatten().any(|&[heads, tokens, _]| heads != tokens && heads > 1) {
        return Ok(());
    }
    for (tensor, shape) in by_step.values_mut().zip(shapes) {
        if let (Some([heads, tokens, head]), Some(values)) = (shape, Values::of(tensor))
            && let Some(swapped) = values.swapped(heads, tokens, head).stored(&[tokens, heads * head])
        {
            *tensor = swapped;
        }
    }
    Ok(())
}
