//! Finds that two unrecorded products of one input, such as an MLP's gate and up, share out their columns wrongly.
//!
//! Engines keep the two in one matrix, and checkpoints store that either one after the other or interleaved.

use layerdiff_report::Observed;
use ndarray::ArcArray2;

use crate::measure::subject::Subject;
use crate::measure::variants::{Target, budget};

/// Is given a column of the two products side by side, and the width of one. It gives the column that is taken for it.
type Order = fn(usize, usize) -> usize;

const ORDERS: [(&str, Order); 4] = [
    ("had changed places", |at, width| (at + width) % (2 * width)),
    ("lay one after the other in one matrix, and were read as interleaved", |at, width| {
        2 * (at % width) + at / width
    }),
    ("were interleaved in one matrix, and were read one after the other", |at, width| {
        at / 2 + at % 2 * width
    }),
    ("had their halves mixed up, as two shards of one matrix have", |at, width| match 2 * at / width {
        1 => at + width / 2,
        2 => at - width / 2,
        _ => at,
    }),
];

pub(super) fn mixed_up(subject: &Subject) -> Option<Observed> {
    let budget = budget();
    let last = Target::all(subject, &budget).into_iter().next()?;
    let (span, values) = last.span()?;
    let products =
        span.nodes.iter().map(|&id| (id, &span.graph.nodes[id])).filter(|(_, node)| node.op.is_matmul());
    let pairs =
        products.clone().flat_map(|a| products.clone().filter(move |b| a.0 < b.0).map(move |b| [a, b]));
    let mut pairs = pairs.filter(|[(_, a), (_, b)]| a.inputs == b.inputs && a.width == b.width);
    pairs.find_map(|[(first, a), (second, b)]| {
        // Each chosen expert has its own part of a row.
        let (width, both) = (a.op.matrices()[0].rows(), [values.get(&first)?, values.get(&second)?]);
        ORDERS.into_iter().find_map(|(words, order)| {
            let taken = |side: usize| {
                ArcArray2::from_shape_fn(both[0].dim(), |(row, column)| {
                    let source = order(side * width + column % width, width);
                    both[source / width][[row, column / width * width + source % width]]
                })
            };
            let found = last.reading([(first, taken(0)), (second, taken(1))].into())?.explain(
                subject.op(),
                &[],
                1,
            )?;
            Some(
                found
                    .proven("siblings", format!("the result is as if {} and {} {words}", a.name(), b.name())),
            )
        })
    })
}
