//! Decides which node a tap stands for, where that depends on the engine.

use layerdiff_core::Op;
use layerdiff_cpu::reference::embed;
use layerdiff_model::{Graph, NodeId};
use layerdiff_trace::{Trace, TraceError};

/// The names under which `trace` may hold each node's output, innermost first.
pub(crate) fn names<'a>(graph: &'a Graph, trace: &Trace) -> Result<Vec<Vec<&'a str>>, TraceError> {
    let mut names: Vec<Vec<&str>> =
        graph.nodes.iter().map(|node| node.names.iter().map(String::as_str).collect()).collect();
    // The choice of experts whose order each node's columns follow.
    let mut choices = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        if let Op::Scale(factor) = node.op
            && is_scaled_lookup(graph, trace, node.inputs[0], factor)?
        {
            let lookup = std::mem::take(&mut names[node.inputs[0]]);
            names[id].splice(0..0, lookup);
        }
        choices.push(match node.op {
            Op::TopK(_) => Some(id),
            Op::WeightedSum => None,
            _ => node.inputs.iter().find_map(|&input| choices[input]),
        });
        // Without the ids, nobody knows in which order the engine laid its experts out.
        if let Some(choice) = choices[id].map(|choice: usize| &graph.nodes[choice]) {
            let known = trace.present(choice.name(), choice.width)?.unwrap_or_default();
            for name in std::mem::take(&mut names[id]) {
                let rows = trace.present(name, node.width)?.unwrap_or_default();
                let is_ordered = (0..rows.len()).all(|row| !rows[row] || known.get(row) == Some(&true));
                names[id].extend(is_ordered.then_some(name));
            }
        }
    }
    Ok(names)
}

/// The one op of a kind in `module`, which the module's cache or state belongs to.
pub(crate) fn owner(graph: &Graph, module: &str, is_kind: fn(&Op) -> bool) -> Option<NodeId> {
    let is_inside = |name: &str| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'));
    let nodes = graph.nodes.iter().enumerate();
    let mut found = nodes.filter(|(_, node)| is_kind(&node.op) && is_inside(node.name())).map(|(id, _)| id);
    found.next().filter(|_| found.next().is_none())
}

/// Gemma's embedding module scales its result in transformers, and leaves that to its caller in MLX.
fn is_scaled_lookup(graph: &Graph, trace: &Trace, id: usize, factor: f64) -> Result<bool, TraceError> {
    let node = &graph.nodes[id];
    let Op::Embed(table) = &node.op else { return Ok(false) };
    let Some(recorded) = trace.read(node.name(), node.width)? else { return Ok(false) };
    let tokens = trace.schedule().steps.iter().flat_map(|step| &step.tokens);
    let votes = tokens.zip(recorded.values.outer_iter()).filter_map(|(&token, got)| {
        let plain = ((token as usize) < table.rows()).then(|| embed(table, &[token]).pow2().sum())?;
        // The squares grow by factor², so this lies halfway.
        f64::from(got.pow2().sum()).partial_cmp(&(plain * factor))
    });
    Ok(votes.map(|vote| vote as i64).sum::<i64>() > 0)
}
