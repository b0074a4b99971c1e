//! The outputs of all nodes of an ONNX model, under the names that its exporter gave them.

use std::collections::BTreeMap;

use layerdiff_model::TensorFile;

use super::dump::{Dump, check_step};
use crate::TraceProblem;
use crate::format::ENGINE_KEY;
use crate::tensor::{Tensor, Values, checked_count};

/// What our recorder calls the engine.
const ENGINE: &str = "onnxruntime";

/// Whether `file` comes from our recorder, or has the names of one of the exporters.
pub(super) fn is_dump(file: &TensorFile) -> bool {
    let stems =
        || file.tensors.keys().filter_map(|key| key.trim_end_matches(char::is_numeric).strip_suffix('_'));
    let has = |name: &str| stems().any(|stem| stem.rsplit('/').next() == Some(name));
    file.metadata.get(ENGINE_KEY).is_some_and(|engine| engine == ENGINE)
        // TorchScript's exporter writes `/lm_head/MatMul_output_0`, and ONNX Runtime's `/lm_head/MatMul/output_0`.
        || stems().any(|stem| stem.ends_with("output") && (stem.starts_with('/') || stem.contains("//")))
        // `torch.export` numbers the calls of each function.
        || ["val", "add", "mul"].into_iter().all(has)
}

/// Moves the tensors for which `node_of` gives a step and a name from `file` to the dump's nodes.
pub(super) fn take_nodes(
    file: &mut TensorFile,
    dump: &mut Dump,
    node_of: impl Fn(&str, &Dump) -> Option<(usize, String)>,
) -> Result<(), TraceProblem> {
    dump.metadata.engine = Some(ENGINE.to_owned());
    let mut widths = BTreeMap::<(usize, usize), usize>::new();
    for (key, stored) in std::mem::take(&mut file.tensors) {
        let Some((step, name)) = node_of(&key, dump) else {
            file.tensors.insert(key, stored);
            continue;
        };
        check_step(step, &key)?;
        // Shapes, indices and flags are no activations.
        let is_float = stored.precision().is_some() || stored.dtype == crate::Dtype::F64;
        let values = checked_count(&stored.shape).filter(|_| is_float).and_then(|_| Values::of(&stored));
        let Some(values) = values else { continue };
        if let [1, tokens, (2..)] | [tokens, (2..)] = stored.shape[..] {
            *widths.entry((step, tokens)).or_default() += 1;
        }
        let node = dump.nodes.entry(name.clone()).or_default();
        (node.layer, node.is_move) = (layer_in(&name), is_move(&name));
        if node.by_step.insert(step, Tensor { shape: stored.shape, values }).is_some() {
            return Err(TraceProblem::Twice {
                what: format!("{name:?} of step {step}"),
                other: dump.file.clone(),
            });
        }
    }
    let mut widths = Vec::from_iter(widths);
    widths.sort_by_key(|&(_, count)| count);
    dump.widths.extend(widths.into_iter().map(|(step_and_tokens, _)| step_and_tokens));
    Ok(())
}

/// Whether the op in `name` computes nothing. Exporters name a node after its op, or after PyTorch's function.
fn is_move(name: &str) -> bool {
    const MOVES: &str =
        "cast concat expand flatten identity present reshape slice split squeeze transpose unsqueeze view";
    let mut words = name.split(['/', '_', '.']);
    words.any(|word| MOVES.split(' ').any(|known| known.eq_ignore_ascii_case(word)))
}

/// The layer in `/model/layers.3/mlp/Mul_output_0` or `present.3.key`. Other numbers count nodes and outputs.
fn layer_in(name: &str) -> Option<usize> {
    let number = |(at, _): (usize, &str)| name[at + 1..].split_once(['.', '/'])?.0.parse().ok();
    name.match_indices('.').find_map(number)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_number_in_a_modules_path_is_a_layer() {
        let layers =
            ["/h.12/attn/Mul_1_output_0", "present.3.key", "/model/norm/Mul_1_output_0", "input.7", "add_5"];
        assert_eq!(layers.map(super::layer_in), [Some(12), Some(3), None, None, None]);
    }
}
