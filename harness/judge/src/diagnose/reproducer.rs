//! What a wrong op got and gave, kept so that the fault can be saved and judged again without the model.

use layerdiff_core::Stage;
use layerdiff_report::Reproducer;
use ndarray::ArcArray2;

use crate::replay::{Assessment, UnrecordedSpan};

pub(crate) fn reproducer(Assessment { observed, tally, .. }: &Assessment) -> Option<Reproducer> {
    let operands = &observed.operands;
    let (stages, inputs) = match &observed.span {
        Some(span) => stages_of(span)?,
        // Noise from outside the op cannot be kept.
        None if observed.inherited.is_some() => return None,
        None => {
            let stage = Stage { op: operands.op.clone(), inputs: (0..operands.inputs.len()).collect() };
            (vec![stage], operands.inputs.clone())
        }
    };
    let mut judged = vec![false; operands.timeline.rows.len()];
    tally.rows.iter().for_each(|sums| judged[sums.row.index] = true);
    let wrong = tally.wrong_rows();
    let in_first_step = wrong.iter().copied().take_while(|sums| sums.row.step == wrong[0].row.step);
    let worst = in_first_step.max_by(|a, b| a.worst.z.total_cmp(&b.worst.z)).or(tally.worst())?;
    Some(Reproducer {
        stages,
        schedule: operands.timeline.schedule.clone(),
        inputs,
        output: observed.got.clone(),
        judged,
        precision: operands.precision_in(worst.row.step),
        allow: operands.allow,
        spot: (worst.row.index, worst.worst.column),
    })
}

fn stages_of(span: &UnrecordedSpan) -> Option<(Vec<Stage>, Vec<ArcArray2<f32>>)> {
    let outside = span.values.as_ref()?.iter().filter(|(id, _)| !span.nodes.contains(id));
    let (mut order, inputs): (Vec<usize>, Vec<_>) = outside.map(|(&id, values)| (id, values.clone())).unzip();
    order.extend(&span.nodes);
    let stage = |&id: &usize| {
        let node = &span.graph.nodes[id];
        let inputs = node.inputs.iter().map(|input| order.iter().position(|id| id == input));
        Some(Stage { op: node.op.clone(), inputs: inputs.collect::<Option<_>>()? })
    };
    Some((span.nodes.iter().map(stage).collect::<Option<_>>()?, inputs))
}
