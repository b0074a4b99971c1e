//! Decides which node a tap stands for, where that depends on the engine.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use layerdiff_core::{Activation, Op, Order, Weight};
use layerdiff_cpu::reference::embed;
use layerdiff_model::{Graph, Node, NodeId, canonical_path};
use layerdiff_trace::{Trace, TraceError};

use crate::taps::mismatch::is_cast;

/// Ends the name of a node that some engines record under a name which the graph gives to another.
const SECOND_MEANING: &str = "~2";

/// The names under which `trace` may hold each node's output, innermost first.
pub(crate) fn names<'a>(graph: &'a Graph, trace: &Trace) -> Result<Vec<Vec<&'a str>>, TraceError> {
    let mut names = in_graph(graph);
    name_second_meanings(graph, trace, &mut names)?;
    for (id, choices) in choices_followed(graph).into_iter().enumerate() {
        name_scaled_lookup(graph, trace, id, &mut names)?;
        // Without the ids, nobody knows in which order the engine laid its experts out.
        for choice in choices.into_iter().map(|choice| &graph.nodes[choice]) {
            let mut recorded =
                choice.names.iter().filter_map(|name| trace.present(name, choice.width).transpose());
            let known = recorded.next().transpose()?.unwrap_or_default();
            for name in std::mem::take(&mut names[id]) {
                let rows = trace.present(name, graph.nodes[id].width)?.unwrap_or_default();
                let is_ordered = (0..rows.len()).all(|row| !rows[row] || known.get(row) == Some(&true));
                names[id].extend(is_ordered.then_some(name));
            }
        }
    }
    Ok(names)
}

/// The names that the graph gives to each node's output.
pub(crate) fn in_graph(graph: &Graph) -> Vec<Vec<&str>> {
    graph.nodes.iter().map(|node| node.names.iter().map(String::as_str).collect()).collect()
}

/// Each node's `own` names, followed by those of its copies as the input of later ops.
pub(crate) fn with_copies<'a>(graph: &'a Graph, own: &[Vec<&'a str>]) -> Vec<Vec<&'a str>> {
    let mut names = own.to_vec();
    for node in &graph.nodes {
        if let Some(&input) = node.inputs.first() {
            names[input].extend(node.fed.iter().map(String::as_str));
        }
    }
    names
}

/// Moves each name that has two meanings to the second, if the trace shows that it does not hold the first.
///
/// It shows that by the tap's width, or where the two are equally wide, by its values. The first node is then
/// judged through later taps, so a wrong choice hides no fault.
fn name_second_meanings<'a>(
    graph: &'a Graph,
    trace: &Trace,
    names: &mut [Vec<&'a str>],
) -> Result<(), TraceError> {
    let all = graph.nodes.iter().enumerate();
    let owners =
        BTreeMap::from_iter(all.flat_map(|(id, node)| node.names.iter().map(move |name| (&**name, id))));
    for (marked, &second) in &owners {
        let Some((&name, &first)) =
            marked.strip_suffix(SECOND_MEANING).and_then(|it| owners.get_key_value(it))
        else {
            continue;
        };
        let fits = |id: NodeId| matches!(trace.present(name, graph.nodes[id].width), Ok(Some(_)));
        if fits(second) && (!fits(first) || is_something_else(graph, trace, name, first)?) {
            names[first].retain(|&own| own != name);
            names[second].insert(0, name);
        }
    }
    Ok(())
}

/// Whether the values of the tap `name` show that it is not node `id`: they are negative where it gives probabilities,
/// or an op that reads the node was recorded with another input.
fn is_something_else(graph: &Graph, trace: &Trace, name: &str, id: NodeId) -> Result<bool, TraceError> {
    let node = &graph.nodes[id];
    let Some(tap) = trace.read(name, node.width)? else { return Ok(false) };
    if matches!(node.op, Op::Softmax | Op::Activation(Activation::Sigmoid)) {
        return Ok(tap.values.iter().any(|&value| value < 0.0));
    }
    let readers = graph.readers(id).iter().map(|&reader| &graph.nodes[reader]);
    for fed in readers.filter(|reader| reader.inputs[0] == id).flat_map(|reader| &reader.fed) {
        if let Some(got) = trace.read(fed, node.width)? {
            return Ok(!is_cast(&tap, &got));
        }
    }
    Ok(false)
}

/// For each node, the choices of experts whose order its columns follow.
fn choices_followed(graph: &Graph) -> Vec<BTreeSet<NodeId>> {
    let outputs = BTreeSet::from_iter(graph.blocks.iter().map(|block| block.output()));
    let mut followed: Vec<BTreeSet<NodeId>> = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        let mut choices =
            BTreeSet::from_iter(node.inputs.iter().flat_map(|&input| &followed[input]).copied());
        match node.op.order() {
            // One expert has only one order.
            Order::Chosen => choices.extend((node.width > 1).then_some(id)),
            Order::Fixed => choices.clear(),
            Order::Joined(run) => {
                let input = &graph.nodes[node.inputs[0]];
                choices.retain(|&choice| !has_every_expert(graph, input, run, graph.nodes[choice].width));
            }
            Order::OfInputs => {}
        }
        // No model's layer depends on the order, in whichever way its experts are summed.
        if outputs.contains(&id) {
            choices.clear();
        }
        followed.push(choices);
    }
    followed
}

/// Whether the first `run` columns of `node` come from all of the `chosen` experts, whose results lie side by side.
fn has_every_expert(graph: &Graph, node: &Node, run: usize, chosen: usize) -> bool {
    let (columns, width) = match &node.op {
        Op::Select(columns) => (columns[..run].to_vec(), graph.nodes[node.inputs[0]].width),
        _ => ((0..run).collect(), node.width),
    };
    BTreeSet::from_iter(columns.into_iter().map(|column| column * chosen / width)).len() == chosen
}

/// The one op of a kind in `module`, which the module's cache or state belongs to.
pub(crate) fn owner(graph: &Graph, module: &str, is_kind: fn(&Op) -> bool) -> Option<NodeId> {
    let is_inside = |name: &str| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'));
    let nodes = graph.nodes.iter().enumerate();
    let mut found = nodes.filter(|(_, node)| is_kind(&node.op) && is_inside(node.name())).map(|(id, _)| id);
    found.next().filter(|_| found.next().is_none())
}

/// If node `id` scales an embedding, gives the embedding module's name to whichever of the two the engine recorded under it.
///
/// Gemma's module scales its result in transformers, and leaves that to its caller in MLX. A graph may have it either way.
fn name_scaled_lookup(
    graph: &Graph,
    trace: &Trace,
    id: NodeId,
    names: &mut [Vec<&str>],
) -> Result<(), TraceError> {
    let scaled = &graph.nodes[id];
    let Op::Scale(factor) = scaled.op else { return Ok(()) };
    let (plain_id, plain) = (scaled.inputs[0], &graph.nodes[scaled.inputs[0]]);
    let Op::Embed(table) = &plain.op else { return Ok(()) };
    let is_around = |module: &str| {
        let holds = |inner: &str| inner.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'));
        holds(plain.name()) || holds(&canonical_path(table.name())) || canonical_path(table.name()) == module
    };
    match vote(trace, plain.name(), table, factor)? {
        Some(Ordering::Greater) => {
            let lookup = std::mem::take(&mut names[plain_id]);
            names[id].splice(0..0, lookup);
        }
        None if is_around(scaled.name())
            && vote(trace, scaled.name(), table, factor)? == Some(Ordering::Less) =>
        {
            let module = names[id].remove(0);
            names[plain_id].push(module);
        }
        _ => {}
    }
    Ok(())
}

/// `Greater` if most rows of the tap `name` have the size of the table's times `factor`, and `Less` if most have the
/// table's own. `None` if there is no such tap.
fn vote(trace: &Trace, name: &str, table: &Weight, factor: f64) -> Result<Option<Ordering>, TraceError> {
    let Some(recorded) = trace.read(name, table.columns())? else { return Ok(None) };
    let tokens = trace.schedule().steps.iter().flat_map(|step| &step.tokens);
    let votes = tokens.zip(recorded.values.outer_iter()).filter_map(|(&token, got)| {
        let plain = ((token as usize) < table.rows()).then(|| embed(table, &[token]).pow2().sum())?;
        // The squares change by factor², so this lies halfway.
        let past_halfway = f64::from(got.pow2().sum()) - plain * factor.abs();
        (past_halfway * (factor.abs() - 1.0)).partial_cmp(&0.0)
    });
    Ok(Some(votes.map(|vote| vote as i64).sum::<i64>().cmp(&0)))
}
