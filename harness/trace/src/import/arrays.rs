//! Named arrays, from safetensors, `.npz`, or a folder with a file for each.

use std::path::Path;

use layerdiff_model::{StoredTensor, TensorFile, canonical_path};

use super::dump::Dump;
use super::onnx;
use super::options::ID_NAMES;
use crate::format::{COLUMNS, OUTPUTS};
use crate::integers::integers;
use crate::tensor::{Tensor, Values, checked_count};
use crate::{Trace, TraceError, TraceProblem};

/// What else is saved with the ids, and is no activation.
const OTHER_INPUTS: [&str; 3] = ["positions", "position_ids", "attention_mask"];

/// A file's path within its run, as the key of its array.
pub(super) fn key(relative: &Path) -> String {
    let path = relative.with_extension("");
    Vec::from_iter(path.iter().map(|part| part.to_string_lossy())).join("/")
}

/// The tap that a hook's name for a module's input or output stands for.
pub(super) fn hooked(name: &str) -> Option<String> {
    let strip = |suffixes: &[&str]| suffixes.iter().find_map(|suffix| name.strip_suffix(suffix));
    let input = strip(&[".forward.arg_0_in", "_in"]).map(|module| format!("{module}:in"));
    input.or(strip(&[".forward.out", ".forward.out_0", "_out"]).map(str::to_owned))
}

/// The step and tap of `2/tap`, of `module_out_3`, which counts its steps from 1, or of a bare name.
pub(super) fn step_and_tap(key: &str, dump: &Dump) -> (usize, String) {
    let (folder, name) = key.rsplit_once('/').unwrap_or(("", key));
    let step = folder.rsplit(['/', '_', '-']).next().and_then(|step| step.parse().ok()).unwrap_or(0);
    if let Some(ours) = dump.options.mapped(key).or_else(|| dump.options.mapped(name)) {
        return (step, ours);
    }
    let counted = name.rsplit_once('_').and_then(|(name, call)| Some((name, call.parse::<usize>().ok()?)));
    match counted {
        Some((name, call @ 1..)) if name.contains('.') && hooked(name).is_some() => {
            (call - 1, dump.options.mapped(name).or(hooked(name)).unwrap_or_default())
        }
        _ => (step, hooked(name).filter(|_| name.contains('.')).unwrap_or_else(|| name.to_owned())),
    }
}

/// The step and tap of a key within a file.
///
/// A `/` may be a part of the name there, as in ONNX's `/model/layers.0/mlp/Mul_output_0`. So what comes before it is
/// dropped only if it is a step, or if a name that we know follows.
fn step_and_tap_of_key(key: &str, dump: &Dump) -> (usize, String) {
    let (step, last) = step_and_tap(key, dump);
    if !key.contains('/') {
        return (step, last);
    }
    let (own_step, name) = split_step(key).unwrap_or((0, key));
    match dump.options.mapped(key).or_else(|| dump.options.mapped(name)) {
        Some(ours) => (own_step, ours),
        None if is_known(&last) => (step, last),
        None => (own_step, name.to_owned()),
    }
}

/// The step and the name in `2/name` or `step_2/name`.
fn split_step(key: &str) -> Option<(usize, &str)> {
    let (first, rest) = key.split_once('/')?;
    let number = first.strip_prefix("step").map_or(first, |number| number.trim_start_matches(['_', '-']));
    Some((number.parse().ok()?, rest))
}

fn is_known(name: &str) -> bool {
    canonical_path(name).starts_with("model.")
        || name.starts_with("lm_head")
        || COLUMNS.iter().map(|(column, _)| column).chain(&[OUTPUTS]).any(|known| name == *known)
        || ID_NAMES.iter().chain(&OTHER_INPUTS).chain(&["logits"]).any(|known| name == *known)
}

/// If `file` holds the outputs of an ONNX model, takes out those that have no name of ours. Keys without a step
/// belong to `step`.
fn take_onnx_nodes(file: &mut TensorFile, step: usize, dump: &mut Dump) -> Result<bool, TraceProblem> {
    let node_of = |key: &str, dump: &Dump| {
        let (step, name) = split_step(key).unwrap_or((step, key));
        let is_mapped = [key, name].iter().any(|name| dump.options.mapped(name).is_some());
        (!is_mapped && !is_known(name)).then(|| (step, name.to_owned()))
    };
    let is_onnx = onnx::is_dump(file);
    if is_onnx {
        onnx::take_nodes(file, dump, node_of)?;
    }
    Ok(is_onnx)
}

/// Reads a file that is a run by itself. With steps in its keys, it is in the trace format.
pub(super) fn open(path: &Path, mut file: TensorFile, mut dump: Dump) -> Result<Trace, TraceError> {
    dump.file = path.to_owned();
    let is_onnx = take_onnx_nodes(&mut file, 0, &mut dump).map_err(|problem| problem.at(path))?;
    let has_step = |key: &String| key.split_once('/').is_some_and(|(step, _)| step.parse::<usize>().is_ok());
    let has_ids = |key: &String| matches!(step_and_tap_of_key(key, &dump), (0, name) if ID_NAMES.contains(&name.as_str()));
    // This is a common name for the ids, but beside other ids it may as well be the generated ones.
    if dump.options.tokens.is_none()
        && !file.tensors.keys().any(|key| has_step(key) || has_ids(key))
        && let Some(ids) = file.tensors.remove("ids")
    {
        file.tensors.insert("tokens".to_owned(), ids);
    }
    let needs_no_help = !is_onnx
        && dump.options.tokens.is_none()
        && file.tensors.keys().any(has_step)
        && !file.tensors.keys().any(has_ids);
    if !needs_no_help && !file.tensors.contains_key("0/tokens") {
        add_all(file, Path::new(""), &mut dump).map_err(|problem| problem.at(path))?;
        return dump.finish(path);
    }
    for key in Vec::from_iter(file.tensors.keys().cloned()) {
        if let Some((step, name)) = key.split_once('/')
            && let Some(ours) = dump.options.mapped(name)
            && let Some(tensor) = file.tensors.remove(&key)
            && file.tensors.insert(format!("{step}/{ours}"), tensor).is_some()
        {
            return Err(TraceProblem::Twice { what: format!("{ours:?}"), other: path.to_owned() }.at(path));
        }
    }
    let mut trace = Trace::from_tensors(path, file)?;
    trace.add_nodes(&dump.nodes);
    Ok(trace)
}

/// `relative` is the file's path within a folder. Each run of an ONNX model may have a file that ends with its step.
pub(super) fn add_all(mut file: TensorFile, relative: &Path, dump: &mut Dump) -> Result<(), TraceProblem> {
    if file.tensors.contains_key("0/tokens") {
        return Err(TraceProblem::TraceInFolder);
    }
    let number =
        key(relative).rsplit(|it: char| !it.is_ascii_digit()).next().and_then(|digits| digits.parse().ok());
    let number = number.unwrap_or(0);
    let default_step = if take_onnx_nodes(&mut file, number, dump)? { number } else { 0 };
    file.tensors.iter().try_for_each(|(key, tensor)| {
        let (step, name) = step_and_tap_of_key(key, dump);
        add(key, (if split_step(key).is_some() { step } else { step.max(default_step) }, name), tensor, dump)
    })
}

pub(super) fn add(
    key: &str,
    (step, name): (usize, String),
    tensor: &StoredTensor,
    dump: &mut Dump,
) -> Result<(), TraceProblem> {
    if ID_NAMES.contains(&name.as_str()) {
        let ids = integers(key, tensor)?;
        if step == 0 {
            return dump.set_prompt(ids);
        }
        dump.later_ids.insert(step, ids);
        return Ok(());
    }
    match Values::of(tensor).filter(|_| checked_count(&tensor.shape).is_some()) {
        Some(values) if name == "attention_mask" && hides_tokens(&values, &tensor.shape) => {
            dump.import_info.unmodelled =
                Some("its attention_mask hides padding; run the sequence without that".to_owned());
        }
        _ if OTHER_INPUTS.contains(&name.as_str()) => {}
        Some(values) => dump.add(step, &name, Tensor { shape: tensor.shape.clone(), values })?,
        None => dump.note(format!("left out {key}: it is empty, or of a type that holds no activations")),
    }
    Ok(())
}

/// Whether a mask with a 1 or a 0 for each token has both.
fn hides_tokens(mask: &Values, shape: &[usize]) -> bool {
    let ([tokens] | [1, tokens]) = *shape else { return false };
    [0.0, 1.0].iter().all(|&flag| (0..tokens).any(|token| mask.get(token) == Some(flag)))
}
