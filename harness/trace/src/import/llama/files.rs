//! The three kinds of file that come from llama.cpp.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use layerdiff_core::{Bytes, Precision};
use layerdiff_model::GgufFile;
use serde::Deserialize;

use super::graph::{GgmlNode, NodeInput};
use super::{add_graphs, declare_defaults, own_names, roundings, tokens_of};
use crate::import::dump::Dump;
use crate::import::text::TextBlock;
use crate::import_info::CUT_SHORT;
use crate::tensor::{ConvertedRun, Tensor, checked_count};
use crate::{TraceError, TraceProblem, Values};

/// A warm-up feeds BOS and EOS, or the one that the model has.
const MAX_WARM_UP_WIDTH: usize = 2;

/// The text of `llama-eval-callback` and `llama-debug`.
pub(in crate::import) fn add_text(blocks: &[TextBlock], dump: &mut Dump) -> Result<(), TraceProblem> {
    declare_defaults(dump);
    let (mut graphs, mut latest) = (Vec::<Vec<GgmlNode>>::new(), HashMap::new());
    // A graph starts where the first block comes again, with the same op on the same operand.
    let (first_name, first_call) = (blocks[0].name, blocks[0].call.split('{').next());
    for block in blocks {
        let [ne3, ne2, ne1, ne0] = block.shape[..] else { continue };
        if graphs.is_empty() || (block.name == first_name && block.call.split('{').next() == first_call) {
            graphs.push(Vec::new());
            latest.clear();
        }
        let (op, operands) = block.call.split_once('(').unwrap_or_default();
        let names = operands.split('}').filter_map(|operand| operand.split_once('{'));
        let names = names.map(|(name, _)| name.trim_start_matches([',', ' ']));
        let sources =
            names.map(|name| NodeInput { name: name.to_owned(), node: latest.get(name).copied() }).collect();
        if let Some(graph) = graphs.last_mut().filter(|_| !block.shape.contains(&0)) {
            latest.insert(block.name, graph.len());
            let (name, op, ne) = (block.name.to_owned(), op.to_owned(), [ne0, ne1, ne2, ne3]);
            graph.push(GgmlNode { name, op, ne, sources, values: block.values(dump) });
        }
    }
    if is_warm_up(&Vec::from_iter(graphs.iter().map(|graph| tokens_of(graph))), dump) {
        graphs.remove(0);
        dump.note("its first graph is llama.cpp's warm-up, and was left out");
    }
    add_graphs(&graphs, dump)
}

fn is_warm_up(widths: &[usize], dump: &Dump) -> bool {
    let &[first @ ..=MAX_WARM_UP_WIDTH, second, ..] = widths else { return false };
    let total = widths.iter().fold(0_usize, |total, &width| total.saturating_add(width));
    match (&dump.options.steps, dump.known_tokens()) {
        (Some(steps), _) if steps.len() + 1 == widths.len() => true,
        (Some(steps), _) if steps == widths => false,
        // llama.cpp's tools feed a prompt at once, so graphs that show only its last row are one too many.
        _ if !dump.prompt.is_empty() && widths == [1, 1] => true,
        (_, Some(tokens)) => total != tokens && (second > first || second == tokens),
        (_, None) => second > first,
    }
}

#[derive(Deserialize)]
struct IndexLine {
    step: usize,
    id: i64,
    name: String,
    op: String,
    backend: Option<String>,
    ne: [usize; 4],
    offset: Option<usize>,
    src: Vec<IndexOperand>,
    parents: Option<Vec<i64>>,
}

#[derive(Deserialize)]
struct IndexOperand {
    id: i64,
    name: String,
    #[serde(rename = "type")]
    kind: String,
}

/// A JSON line for each node, beside a file with the f32 values of all.
pub(in crate::import) fn add_index(index: &[u8], data: &Bytes, dump: &mut Dump) -> Result<(), TraceProblem> {
    let (mut graphs, mut made) = (Vec::<Vec<GgmlNode>>::new(), HashMap::new());
    let (mut allow, mut weight_types, mut step) = (BTreeSet::new(), BTreeSet::new(), None);
    for line in serde_json::Deserializer::from_slice(index).into_iter::<IndexLine>() {
        let line = match line {
            Err(cause) if cause.is_eof() => {
                dump.note(format!("its index is cut short in line {}", cause.line()));
                break;
            }
            line => line
                .map_err(|cause| TraceProblem::IndexLine { line: cause.line(), cause: cause.to_string() })?,
        };
        if step.replace(line.step) != Some(line.step) {
            graphs.push(Vec::new());
            made.clear();
        }
        dump.parents.extend(line.parents.map(|parents| (graphs.len() - 1, parents)));
        let (Some(graph), Some(count)) = (graphs.last_mut(), checked_count(&line.ne)) else { continue };
        let range = line.offset.map(|start| start..start.saturating_add(count * size_of::<f32>()));
        let bytes = range.clone().and_then(|range| data.get(range));
        if range.is_some() && bytes.is_none() {
            dump.leave_out(CUT_SHORT, &line.name);
        }
        let backend = line.backend.as_deref();
        allow.extend(line.src.iter().flat_map(|src| roundings::of(backend, &line.op, &src.name, &src.kind)));
        let weights = line.src.iter().filter(|src| src.name.ends_with(".weight"));
        weight_types.extend(weights.map(|weight| weight.kind.to_uppercase()));
        let source =
            |operand: IndexOperand| NodeInput { name: operand.name, node: made.get(&operand.id).copied() };
        let sources = line.src.into_iter().map(source).collect();
        let values = bytes.map(|bytes| Values::Whole(Precision::F32, data.slice_ref(bytes)));
        made.insert(line.id, graph.len());
        graph.push(GgmlNode { name: line.name, op: line.op, ne: line.ne, sources, values });
    }
    declare_defaults(dump);
    if graphs.iter().any(|graph| graph.len() > 1) {
        dump.metadata.allow = allow.into_iter().map(str::to_owned).collect();
    }
    dump.converted_run = Some(ConvertedRun { nodes: own_names::nodes(&graphs, &dump.options), weight_types });
    add_graphs(&graphs, dump)
}

/// The GGUF that `llama-results` writes. Its `logits` has a row for each token, whatever its shape says.
pub(in crate::import) fn add_results(path: &Path, dump: &mut Dump) -> Result<(), TraceError> {
    let file = GgufFile::open(path)?;
    let bytes = |name, kind| {
        file.tensors.get(name).filter(|tensor| tensor.kind.name == kind).map(|tensor| &tensor.bytes)
    };
    let results = bytes("tokens", "I32").zip(bytes("logits", "F32"));
    let fits =
        |(ids, logits): &(&Bytes, &Bytes)| !logits.is_empty() && logits.len().is_multiple_of(ids.len());
    let (ids, logits) = results.filter(fits).ok_or_else(|| TraceProblem::NotResults.at(path))?;
    let shape = vec![ids.len() / size_of::<u32>(), logits.len() / ids.len()];
    declare_defaults(dump);
    dump.set_prompt(ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect())
        .and_then(|()| dump.add(0, "logits", Tensor::f32(shape, logits.clone())))
        .map_err(|problem| problem.at(path))
}
