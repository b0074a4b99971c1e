//! Judges a trace under the names and in the forms that its values show, where it does not pass as it is.

use std::collections::BTreeSet;
use std::ops::Range;

use layerdiff_judge::Matching;
use layerdiff_model::{Graph, NodeId};
use layerdiff_report::{Evidence, Ignore, ModelRun};
use layerdiff_trace::Trace;

use crate::Error;

/// What `judge` finds in these `nodes` of `trace`, once its taps are matched to them.
///
/// A trace with the usual names is judged first, so that a healthy one pays nothing for this.
pub(super) fn judge_matched(
    graph: &Graph,
    nodes: &Range<NodeId>,
    trace: &Trace,
    ignore: &Ignore,
    judge: impl Fn(&Trace) -> Result<(Evidence, ModelRun), Error>,
) -> Result<(Evidence, ModelRun), Error> {
    let as_it_is = has_usual_names(graph, trace).then(|| judge(trace));
    let judged = as_it_is.as_ref().and_then(|result| result.as_ref().ok()).map(|(evidence, _)| evidence);
    let is_clear = judged.is_some_and(|Evidence { faults, gaps, .. }| {
        faults.is_empty() && gaps.iter().flat_map(|gap| &gap.taps).all(|tap| ignore.matches(tap))
    });
    let Some(mut matching) = (!is_clear).then(|| Matching::find(graph, nodes, trace, judged)).flatten()
    else {
        return as_it_is.unwrap_or_else(|| judge(trace));
    };
    loop {
        let (mut evidence, mut figures) = judge(&matching.trace())?;
        if !matching.withdraw_uncertain(&evidence.faults) {
            matching.add_to(&mut evidence, &mut figures);
            return Ok((evidence, figures));
        }
    }
}

/// Whether the graph has the names of most taps.
fn has_usual_names(graph: &Graph, trace: &Trace) -> bool {
    let names = graph.nodes.iter().flat_map(|node| node.names.iter().chain(&node.fed));
    let names = BTreeSet::from_iter(names.map(String::as_str));
    2 * trace.taps().filter(|(name, _)| names.contains(name)).count() > trace.taps().count()
}
