//! Other graphs that a healthy engine may have followed, and the choice of the one that explains a trace best.

use layerdiff_model::{Absorbed, Graph};
use layerdiff_report::{Cause, Evidence, Fault, ModelRun};
use layerdiff_trace::Trace;

use super::long_rope;
use crate::Error;

const ABSORBED: &str = "the engine absorbs MLA's key matrix into the queries and attends over the latent, and was \
                        judged in that form";

type Judged = (Evidence, ModelRun);

/// How another graph differs from the model's.
enum Difference {
    /// It computes the same function in the absorbed form. These matmuls no longer give attention its inputs.
    Form { expansions: Vec<String> },
    /// It follows another convention, which gives other results and which this cause names.
    Convention(Cause),
}

impl Difference {
    /// What to report if the other graph's evidence explains the trace better than the `usual` one's.
    fn explanation(self, usual: Option<&Evidence>, mut other: Evidence) -> Option<Evidence> {
        let is_cleared = |fault: &&Fault| other.faults.iter().all(|left| left.tap != fault.tap);
        match (self, usual) {
            (Self::Form { expansions }, Some(usual)) if other.judged <= usual.judged => {
                // No tensor shows the form, and its rounding explains nothing where the expanded keys were recorded.
                let is_open = |fault: &Fault| fault.missing_taps.iter().any(|tap| expansions.contains(tap));
                let is_better = other.judged == usual.judged
                    && other.faults.len() < usual.faults.len()
                    && usual.faults.iter().filter(is_cleared).all(is_open);
                other.warnings.push(ABSORBED.to_owned());
                is_better.then_some(other)
            }
            (Self::Form { .. }, _) => {
                other.warnings.push(ABSORBED.to_owned());
                Some(other)
            }
            (Self::Convention(cause), usual) => {
                let first = usual?.faults.first().filter(is_cleared)?.clone();
                other.faults.insert(0, as_doubt(first, cause));
                Some(other)
            }
        }
    }
}

/// What `judge` makes of `trace` with the model's `graph`, or with another one that explains it better.
pub(super) fn judge_with_best(
    graph: &Graph,
    trace: &Trace,
    judge: impl Fn(&Graph) -> Result<Judged, Error>,
) -> Result<Judged, Error> {
    let absorbed = Absorbed::of(graph);
    let is_named =
        |absorbed: &&Absorbed| absorbed.added.iter().any(|name| trace.stored(name).next().is_some());
    // A trace that names the absorbed tensors needs no second try.
    let named = absorbed.as_ref().filter(is_named);
    let graph = named.map_or(graph, |absorbed| &absorbed.graph);
    let mut usual = judge(graph);
    if let (Some(_), Ok((evidence, _))) = (named, &mut usual) {
        evidence.warnings.push(ABSORBED.to_owned());
    }

    let evidence = usual.as_ref().ok().map(|(evidence, _)| evidence);
    let has_faults = evidence.is_some_and(|evidence| !evidence.faults.is_empty());
    let is_complete = evidence.is_some_and(|evidence| evidence.gaps.is_empty())
        && trace.import_info().inner_nodes.is_empty();
    let forms = absorbed.iter().filter(|_| named.is_none() && (has_faults || !is_complete));
    let forms = forms.map(|it| (it.graph.clone(), Difference::Form { expansions: it.expansions.clone() }));
    let conventions =
        has_faults.then(|| long_rope::other_graphs(graph, trace.schedule())).into_iter().flatten();
    for (other, difference) in forms.chain(conventions.map(|(it, cause)| (it, Difference::Convention(cause))))
    {
        // A graph that the trace's shapes do not fit explains nothing.
        if let Ok((other, figures)) = judge(&other)
            && let Some(better) = difference.explanation(evidence, other)
        {
            return Ok((better, figures));
        }
    }
    usual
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
