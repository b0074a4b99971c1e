//! The default launch files, for a kernel that is written as our own are: with `p`, `y`, `a` and `b`, and all in f32.

use layerdiff_core::{Binary, Unary};

use super::launch::Language;

/// The operations of `common.wgsl` and `common.cu`, in the order of their numbers, which start at 1.
const OPERATIONS: [&str; 9] =
    ["add", "mul", "silu", "gelu", "gelu_tanh", "sigmoid", "scale", "soft_cap", "select"];
/// The other ops that have a default.
const OTHERS: [&str; 6] = ["rms_norm", "layer_norm", "rope", "unary", "binary", "where"];

pub(super) fn ops() -> Vec<&'static str> {
    [&OTHERS[..], &OPERATIONS].concat()
}

/// The launch file for the source at `path`, and the names of our files that the source is compiled with.
pub(super) fn launch_file(
    op: &str,
    path: &str,
    language: Language,
) -> Option<(String, &'static [&'static str])> {
    ops().contains(&op).then_some(())?;
    let number = |names: Vec<&str>| {
        let choice = |(number, name)| format!("function == '{name}' ? {number} : ");
        String::from_iter(names.into_iter().enumerate().map(choice)) + "0"
    };
    let (a, b, b_stride) = match op {
        "add" | "mul" | "binary" => ("a", "b: f32", "b.offset, b.stride"),
        "where" => ("condition", "a: f32", "a.offset, a.stride"),
        "rms_norm" => ("x", "weight: f32", "0, 0"),
        "select" => ("x", "columns: f32", "0, 0"),
        "rope" => ("x", "second", "0, rotary_dim"),
        _ => ("x", "second", "0, 0"),
    };
    let more = match op {
        "layer_norm" => {
            "buffers.second = 'f32[i: 2 * head_dim] = i < head_dim ? weight[i] : bias ? bias[i - head_dim] : 0'"
        }
        "rope" => {
            "buffers.second = 'f32[t: tokens, half: 2, i: rotary_dim / 2] = half ? sin[t, i] : cos[t, i]'"
        }
        "where" => "in_place.y = 'b'",
        _ => "buffers.second = 'f32[y.width]'",
    };
    let (is_norm, operation) =
        (op.ends_with("_norm"), OPERATIONS.iter().position(|&each| each == op).map_or(0, |at| at + 1));
    let depth = if is_norm || op == "rope" { "head_dim" } else { "y.width" };
    let (first, count, factor) = match op {
        "unary" => (number(Vec::from_iter(Unary::all().map(Into::into))), "0", "0"),
        "binary" => (number(Vec::from_iter(Binary::all().map(Into::into))), "0", "0"),
        "rope" => ("0".to_owned(), "rotary_dim", "0"),
        "scale" => ("0".to_owned(), "0", "factor"),
        "soft_cap" => ("0".to_owned(), "0", "cap"),
        _ => ("0".to_owned(), "0", if is_norm { "eps" } else { "0" }),
    };
    let parameters = format!(
        "u32: y.offset, y.stride, {a}.offset, {a}.stride, {b_stride}, tokens, y.width, T == 'f32' ? 0 : T == 'f16' ? 1 : 2, \
         {depth}, {operation}, 0, 0, 0, {first}, {count}, 0, 0, 0, f32: {factor}"
    );
    let groups = if is_norm { "heads" } else { "ceil(y.width / 64)" };
    let (planes, entry) = match language {
        Language::Cuda => ("'u64: 0, 0, 0',", "entry = 'run'\nthreads = [64]"),
        Language::Wgsl => ("", ""),
        Language::Metal => return None,
    };
    let text = format!(
        "op = '{op}'\ntypes = ['f32', 'f16', 'bf16']\ngroups = ['{groups}', 'tokens']\n{entry}\n{more}\n\
         arguments = [\"{parameters}\", {planes} 'y: f32', '{a}: f32', '{b}']\nsource = {}",
        serde_json::Value::from(path)
    );
    let files: &[&str] = match op {
        _ if is_norm => &["common", "reduce"],
        "unary" | "binary" => &["common", "logarithm"],
        _ => &["common"],
    };
    Some((text, files))
}
