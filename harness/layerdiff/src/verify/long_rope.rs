//! The other ways in which healthy engines switch between LongRoPE's two sets of factors.

use layerdiff_core::{GeneralRope, LongFactors, Op, Schedule};
use layerdiff_model::Graph;
use layerdiff_report::Cause;

/// A way of switching: the id of its mistake, what to say of it, and the change to the op.
type Convention = (&'static str, &'static str, fn(&mut LongFactors));

const CONVENTIONS: [Convention; 2] = [
    (
        "rope-long-factors",
        "the engine uses LongRoPE's long factors from position 0 on, and transformers only past the original context; \
         if that is meant, set long_from to 0 in the graph file",
        |long| long.from = 0,
    ),
    (
        "rope-factors-by-row",
        "the engine switches to LongRoPE's long factors token by token, and transformers for a whole step; \
         if that is meant, set long_by_row to true in the graph file",
        |long| long.by_row = true,
    ),
];

/// `graph` under each convention that changes a result in `schedule`, with the cause that names it.
pub(super) fn other_graphs(graph: &Graph, schedule: &Schedule) -> Vec<(Graph, Cause)> {
    let other = |(id, text, change): Convention| {
        let mut other = None;
        for (node, op) in graph.nodes.iter().map(|node| &node.op).enumerate() {
            let Op::GeneralRope(right) = op else { continue };
            let mut changed = right.clone();
            changed.long.iter_mut().for_each(change);
            if differ([right, &changed], schedule) {
                other.get_or_insert_with(|| graph.clone()).nodes[node].op = Op::GeneralRope(changed);
            }
        }
        Some((other?, Cause::new(id, text)))
    };
    CONVENTIONS.into_iter().filter_map(other).collect()
}

fn differ(ops: [&GeneralRope; 2], schedule: &Schedule) -> bool {
    let [a, b] = ops.map(GeneralRope::frequencies);
    let rows = layerdiff_core::Timeline::new(schedule).rows;
    rows.iter().any(|row| a.at(row.position, row.step_end()) != b.at(row.position, row.step_end()))
}
