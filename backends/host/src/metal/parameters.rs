//! Binds an entry point's parameters to a dispatch's arguments, and writes the C++ that calls it.

use std::fmt::Write;

use super::declarations::name;
use super::tokens::{Token, attribute, attributes, flatten};

/// The attributes that `entry.h` has a value for.
const BUILT_INS: [&str; 20] = [
    "dispatch_quadgroups_per_threadgroup",
    "dispatch_simdgroups_per_threadgroup",
    "dispatch_threads_per_threadgroup",
    "grid_origin",
    "grid_size",
    "quadgroup_index_in_threadgroup",
    "quadgroups_per_threadgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "thread_execution_width",
    "thread_index_in_quadgroup",
    "thread_index_in_simdgroup",
    "thread_index_in_threadgroup",
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "threads_per_grid",
    "threads_per_simdgroup",
    "threads_per_threadgroup",
];

/// Where a parameter's value comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Buffer,
    Threadgroup,
    BuiltIn(&'static str),
}

/// One parameter of an entry point.
pub(super) struct Binding<'t, 'a> {
    name: String,
    source: Source,
    /// The arguments of `[[buffer(…)]]` or `[[threadgroup(…)]]`.
    pub index: Option<&'t [Token<'a>]>,
    /// The arguments of `[[function_constant(…)]]`.
    pub condition: Option<&'t [Token<'a>]>,
}

impl<'t, 'a> Binding<'t, 'a> {
    pub fn of(tokens: &'t [Token<'a>]) -> Result<Self, String> {
        let name = name(tokens).map(|at| tokens[at].text.to_string()).unwrap_or_default();
        let has = |word| tokens.iter().any(|token| token.is(word));
        let built_in =
            attributes(tokens).find_map(|found| BUILT_INS.into_iter().find(|&known| known == found.0));
        let index = attribute(tokens, "buffer").or(attribute(tokens, "threadgroup"));
        let source = match built_in {
            Some(attribute) => Source::BuiltIn(attribute),
            None if has("threadgroup") || attribute(tokens, "threadgroup").is_some() => Source::Threadgroup,
            None if has("device") || has("constant") || index.is_some() => Source::Buffer,
            None => {
                return Err(format!(
                    "{}: metal-on-host cannot give `{name}` a value, since it is no buffer, no threadgroup memory and no \
                     built-in value of a thread",
                    tokens[0].place
                ));
            }
        };
        Ok(Self { name, source, index, condition: attribute(tokens, "function_constant") })
    }
}

/// The name of a parameter, if it is a reference to a constant.
pub(super) fn reference(tokens: &[Token]) -> Option<String> {
    let all = flatten(tokens);
    let after = all.iter().position(|token| token.is("&"))? + 1;
    let is_constant = tokens.iter().any(|token| token.is_any(&["const", "constant"]));
    all.get(after).filter(|_| is_constant).map(|name| name.text.to_string())
}

/// The call of an entry point.
pub(super) struct Call {
    /// Defines the functions that `call.h` describes.
    pub source: String,
    /// The names of the parameters that take an argument, by their buffer indices.
    pub names: Vec<String>,
    /// How many `threadgroup` parameters take a size.
    pub shared: usize,
}

/// Calls the function that `pointer` names. `value` gives the value of an index or a condition.
pub(super) fn call(
    pointer: &str,
    bindings: &[Binding],
    value: impl Fn(&[Token]) -> usize,
) -> Result<Call, String> {
    let buffers = in_order(bindings, Source::Buffer, &value)?;
    let blocks = in_order(bindings, Source::Threadgroup, &value)?;
    let kind = |at: usize| format!("decltype(::metal::host::parameter_of<{at}>({pointer}))::type");
    let argument = |(at, binding): (usize, &Binding)| {
        let (kind, position) = (kind(at), buffers.iter().chain(&blocks).position(|&taken| taken == at));
        match (binding.source, position) {
            (Source::Buffer, Some(n)) => format!("layerdiff::Argument<{kind}>::of(arguments[{n}])"),
            (Source::Threadgroup, Some(n)) => {
                format!("::metal::host::threadgroup_block<{kind}>(arguments[{n}])")
            }
            (Source::BuiltIn(name), _) => {
                format!("::metal::host::built_in<{kind}>(::metal::host::attributes::{name}())")
            }
            (_, None) => format!("::metal::host::turned_off<{kind}>()"),
        }
    };
    let arguments = Vec::from_iter(bindings.iter().enumerate().map(argument)).join(", ");
    let mut source = format!(
        "LAYERDIFF_EXPORT void layerdiff_run(void* const* arguments) {{ \
         ::metal::host::start_thread(__builtin_frame_address(0)); ::metal::host::Scope scope; {pointer}({arguments}); }} \
         LAYERDIFF_EXPORT void layerdiff_describe(layerdiff::Words* words) {{"
    );
    for &at in &buffers {
        let _ = write!(source, " layerdiff::describe<{}>(*words);", kind(at));
    }
    let names = buffers.iter().map(|&at| bindings[at].name.clone()).collect();
    Ok(Call { source: source + " }\n", names, shared: blocks.len() })
}

/// The positions of the parameters from one source that are turned on, by their indices. As in Metal, a parameter with no
/// index has the first one that is free.
fn in_order(
    bindings: &[Binding],
    source: Source,
    value: impl Fn(&[Token]) -> usize,
) -> Result<Vec<usize>, String> {
    let own = bindings.iter().enumerate().filter(|(_, binding)| binding.source == source);
    let taken = Vec::from_iter(own.clone().filter_map(|(_, binding)| binding.index.map(&value)));
    let mut free = (0..).filter(|index| !taken.contains(index));
    let mut order =
        Vec::from_iter(own.map(|(at, binding)| (binding.index.map(&value).or_else(|| free.next()), at)));
    order.retain(|&(_, at)| bindings[at].condition.is_none_or(|condition| value(condition) != 0));
    order.sort_unstable();
    if let Some(pair) = order.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        let (one, other) = (&bindings[pair[0].1], &bindings[pair[1].1]);
        let place = other.index.and_then(<[_]>::first).map(|token| token.place).unwrap_or_default();
        return Err(format!("{place}: `{}` and `{}` have the same index", one.name, other.name));
    }
    Ok(order.into_iter().map(|(_, at)| at).collect())
}

/// Refuses what only a GPU has. Each kind is known by the start of a template's name.
pub(super) fn refuse_unsupported(tokens: &[Token]) -> Result<(), String> {
    const KINDS: [(&str, &[&str]); 4] = [
        (
            "textures",
            &["texture1d", "texture2d", "texture3d", "texturecube", "texture_buffer", "depth2d", "depthcube"],
        ),
        ("tensors", &["tensor", "cooperative_tensor", "matmul2d", "convolution2d"]),
        ("ray tracing", &["intersector", "intersection_query", "acceleration_structure"]),
        ("function tables or image blocks", &["visible_function_table", "imageblock"]),
    ];
    for pair in flatten(tokens).windows(2).filter(|pair| pair[1].is("<") && pair[1].is_joined) {
        let name = pair[0].text.trim_end_matches("_array").trim_end_matches("_ms");
        if let Some((kind, _)) = KINDS.iter().find(|kind| kind.1.contains(&name)) {
            return Err(format!(
                "{}: metal-on-host has no {kind}, and the entry point needs `{}`",
                pair[0].place, pair[0].text
            ));
        }
    }
    Ok(())
}
