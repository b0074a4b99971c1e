//! Other graphs that a healthy engine may have followed, and the choice of the one that explains a trace best.

use std::borrow::Cow;

use layerdiff_model::{Absorbed, Graph, NodeId};
use layerdiff_report::{Cause, Evidence, Fault, ModelRun};
use layerdiff_trace::Trace;

use super::long_rope;
use crate::Error;

const ABSORBED: &str =
    "MLA was judged in its absorbed form, which attends over the latent, as that fits the trace better";

type Judged = (Evidence, ModelRun);

/// How another graph differs from the one that was tried before.
enum Difference {
    /// It computes the same function in another form. Only an engine of that form has the nodes `added`, and only one of
    /// the first form needs those that are `bypassed`.
    Form { added: Vec<NodeId>, bypassed: Vec<NodeId> },
    /// It follows another convention, which gives other results and which this cause names.
    Convention(Cause),
}

impl Difference {
    /// What to report, if the `other` graph explains the trace better than the `first`, which may have given an error.
    fn explanation(self, first: Option<&Evidence>, (mut other, figures): Judged) -> Option<Judged> {
        match self {
            Self::Form { added, bypassed } => {
                let has_any = |nodes: &[NodeId]| nodes.iter().any(|id| figures.judged_nodes.contains(id));
                // Where no tensor shows the form, its roundings may still be those of the engine.
                let clears_faults = first.is_none_or(|first| other.faults.len() < first.faults.len());
                (has_any(&added) || clears_faults && !has_any(&bypassed)).then_some(())?;
                other.warnings.push(ABSORBED.to_owned());
            }
            Self::Convention(cause) => {
                let is_cleared = |fault: &&Fault| other.faults.iter().all(|left| left.tap != fault.tap);
                let fault = first?.faults.first().filter(is_cleared)?.clone();
                other.faults.insert(0, as_doubt(fault, cause));
            }
        }
        Some((other, figures))
    }
}

/// The graphs of one kind that are worth trying, after a graph has given this evidence on a trace, or an error.
type OtherGraphs = fn(&Graph, &Trace, Option<&Evidence>) -> Vec<(Graph, Difference)>;

/// What `judge` makes of `trace` with the model's `graph`, or with another one that explains it better.
pub(super) fn judge_with_best(
    graph: &Graph,
    trace: &Trace,
    judge: impl Fn(&Graph) -> Result<Judged, Error>,
) -> Result<Judged, Error> {
    // A trace that names the absorbed tensors needs no second try.
    let named = Absorbed::of(graph).filter(|absorbed| {
        absorbed.added.iter().any(|&id| trace.stored(absorbed.graph.nodes[id].name()).next().is_some())
    });
    let mut graph = named.map_or(Cow::Borrowed(graph), |absorbed| Cow::Owned(absorbed.graph));
    let mut best = judge(&graph);
    if let (Cow::Owned(_), Ok((evidence, _))) = (&graph, &mut best) {
        evidence.warnings.push(ABSORBED.to_owned());
    }
    for others in [other_forms, other_conventions] as [OtherGraphs; 2] {
        let first = best.as_ref().ok().map(|(evidence, _)| evidence);
        // A graph that the trace's shapes do not fit explains nothing.
        let better = others(&graph, trace, first).into_iter().find_map(|(other, difference)| {
            Some((difference.explanation(first, judge(&other).ok()?)?, other))
        });
        if let Some((judged, other)) = better {
            (best, graph) = (Ok(judged), Cow::Owned(other));
        }
    }
    best
}

fn other_forms(graph: &Graph, trace: &Trace, first: Option<&Evidence>) -> Vec<(Graph, Difference)> {
    let is_explained = first.is_some_and(|first| first.faults.is_empty() && first.gaps.is_empty())
        && trace.import_info().inner_nodes.is_empty();
    let absorbed = (!is_explained).then(|| Absorbed::of(graph)).flatten();
    Vec::from_iter(
        absorbed.map(|Absorbed { graph, added, bypassed }| (graph, Difference::Form { added, bypassed })),
    )
}

fn other_conventions(graph: &Graph, trace: &Trace, first: Option<&Evidence>) -> Vec<(Graph, Difference)> {
    let has_faults = first.is_some_and(|first| !first.faults.is_empty());
    let others = has_faults.then(|| long_rope::other_graphs(graph, trace.schedule())).into_iter().flatten();
    others.map(|(other, cause)| (other, Difference::Convention(cause))).collect()
}

/// `fault`, if all that it shows is `cause`, which a healthy engine may have.
pub(super) fn as_doubt(fault: Fault, cause: Cause) -> Fault {
    Fault { doubt: Some(cause.text.clone()), causes: vec![cause], reproducer: None, ..fault }
}

#[cfg(test)]
mod tests {
    use layerdiff_core::{Attention, Encoding, GeneralAttention, Matmul, Op, Precision, Schedule, Weight};
    use layerdiff_model::{Absorbed, Block, Graph, Model, Node};
    use layerdiff_trace::Distance;

    use crate::executor::{Batch, Executor};

    fn matrix(rows: usize, columns: usize) -> Weight {
        let values = Vec::from_iter((0..rows * columns).map(|at| ((at * at + rows) as f32).sin() / 2.0));
        let encoding = Encoding::Dense(Precision::F32, Precision::F32.encode(&values).into());
        Weight::new("matrix", rows, columns, encoding).unwrap()
    }

    /// Three heads. Each has keys of 4 columns from a latent of 7 around `shared` columns that all have, and values of 5.
    fn latent_attention(shared: usize) -> Graph {
        let matmul = |rows, columns| Op::Matmul(Matmul { weight: matrix(rows, columns), bias: None });
        let key =
            |head: usize| [9 * head].into_iter().chain(27..27 + shared).chain(9 * head + 1..9 * head + 4);
        let plain = Attention {
            heads: 3,
            kv_heads: 3,
            head_dim: 4 + shared,
            scale: 0.4,
            window: Some(4),
            soft_cap: None,
        };
        let ops: [(Op, &[usize]); 11] = [
            (Op::Embed(matrix(10, 8)), &[]),
            (matmul(3 * plain.head_dim, 8), &[0]),
            (matmul(7, 8), &[0]),
            (matmul(2, 8), &[0]),
            (matmul(27, 7), &[2]),
            (Op::Concat, &[4, 3]),
            (Op::Select((0..3).flat_map(key).collect()), &[5]),
            (Op::Select((0..3).flat_map(|head| 9 * head + 4..9 * head + 9).collect()), &[4]),
            (Op::GeneralAttention(GeneralAttention { value_dim: 5, ..(&plain).into() }), &[1, 6, 7]),
            (matmul(8, 15), &[8]),
            (matmul(10, 8), &[9]),
        ];
        let mut nodes = Vec::<Node>::new();
        for (op, inputs) in ops {
            let width = op.output_width(&Vec::from_iter(inputs.iter().map(|&id| nodes[id].width))).unwrap();
            let names = vec![format!("attention.node{}", nodes.len())];
            nodes.push(Node { op, inputs: inputs.to_vec(), width, names, fed: Vec::new() });
        }
        let blocks =
            [(None, 0..1), (Some(0), 1..10), (None, 10..11)].map(|(layer, nodes)| Block { layer, nodes });
        Graph::new(nodes, blocks.into(), 10)
    }

    fn logits(graph: &Graph) -> ndarray::Array1<f32> {
        let schedule = Schedule::consecutive([&[3, 1, 4, 1, 5, 9][..], &[2]]);
        let (mut executor, joined) = (Executor::baseline(graph, &schedule), schedule.joined());
        let outputs =
            Batch::all(graph, &schedule).into_iter().map(|batch| executor.block_output(&batch, &joined));
        Vec::from_iter(outputs).pop().unwrap().unwrap().into_iter().collect()
    }

    #[test]
    fn the_absorbed_graph_gives_the_same_logits_with_one_kv_head() {
        for shared in [0, 2] {
            let plain = latent_attention(shared);
            let absorbed = Absorbed::of(&plain).unwrap().graph;
            let attention = absorbed.nodes.iter().find_map(|node| node.op.as_attention()).unwrap();
            assert_eq!(attention.cache_widths(), [7 + shared, 7]);
            assert!(Distance::between(logits(&absorbed).view(), logits(&plain).view()).relative() < 1e-5);
        }
    }

    #[test]
    fn ordinary_attention_has_no_absorbed_form() {
        assert!(Absorbed::of(Model::builtin().graph()).is_none());
    }
}
