//! The routers that have a score, a bias, groups or a factor. They are made of other ops' kernels.

use layerdiff_core::{
    BackendError, Binary, ChooseExperts, ExpertScore, ExpertWeights, Layout, Reduction, Unary,
};

use super::experts::{over_experts, softmax_into};
use crate::lowering::{Lowering, StepTensors};
use crate::parameters::{Operation, Parameters};
use crate::queue::{Operand, Queue, Queued, Scratch};
use crate::routine::Routine::{self, Gather, ReduceRuns, Scatter, TopK, Where};

pub fn choose_experts<M>(op: ChooseExperts) -> Lowering<M> {
    let bias = op.bias.clone();
    let lowering = Lowering::new(move |queue, step| {
        let mut scores = scores(queue, step, op.score)?;
        if let Some(bias) = step.constants {
            let biased = queue.scratch(step.tokens(), bias.layout.columns)?;
            queue.elementwise(Parameters::of(Operation::Add), &[biased.view(), scores.view(), bias])?;
            scores = biased;
        }
        if op.drops_groups() {
            scores = in_kept_groups(queue, &op, scores.view())?;
        }
        best(queue, step.y, scores.view())
    });
    Lowering { constants: bias, ..lowering }
}

pub fn expert_weights<M>(op: ExpertWeights) -> Lowering<M> {
    Lowering::new(move |queue, step| {
        let (tokens, chosen) = (step.tokens(), step.y.layout.columns);
        let scores = scores(queue, step, op.score)?;
        let mut weights = of_experts(queue, scores.view(), step.inputs[1])?;
        if op.renormalise {
            let (totals, spare) = (queue.scratch(tokens, 1)?, queue.scratch(tokens, 1)?);
            // Scores that have all underflowed give weights of 0, and not NaN. Raw logits may have any sum.
            let least = if op.score == ExpertScore::Identity { f32::MIN } else { f32::MIN_POSITIVE };
            let least = queue.repeated(tokens, &[least])?;
            sum_runs(queue, totals.view(), weights.view())?;
            let [max, reciprocal] =
                [Binary::Max as usize, Unary::Reciprocal as usize].map(Parameters::of_function);
            queue.launch_rows(Routine::Binary, max, &[spare.view(), totals.view(), least.view()], &[])?;
            queue.launch_rows(Routine::Unary, reciprocal, &[totals.view(), spare.view()], &[])?;
            let shares = queue.scratch(tokens, chosen)?;
            queue.elementwise(
                Parameters::of(Operation::Mul),
                &[shares.view(), weights.view(), totals.view()],
            )?;
            weights = shares;
        }
        let p = Parameters { factor: op.factor as f32, ..Parameters::of(Operation::Scale) };
        queue.elementwise(step.rounded(p), &[step.y, weights.view()])
    })
}

/// The score of every expert, in f32.
fn scores<M>(
    queue: &mut Queue<M>,
    step: &StepTensors<M>,
    score: ExpertScore,
) -> Result<Scratch<M>, BackendError> {
    let (logits, experts) = (step.inputs[0], over_experts(step, Operation::Copy)?.count);
    let scores = queue.scratch(step.tokens(), experts)?;
    match score {
        ExpertScore::Softmax => {
            softmax_into(queue, Parameters { count: experts, ..Parameters::default() }, scores.view(), logits)
        }
        ExpertScore::Sigmoid => {
            queue.elementwise(Parameters::of(Operation::Sigmoid), &[scores.view(), logits])
        }
        ExpertScore::Identity => queue.copy(scores.view(), logits),
    }?;
    Ok(scores)
}

/// The `scores`, with the lowest number for each expert of a group that is not kept.
fn in_kept_groups<M>(
    queue: &mut Queue<M>,
    op: &ChooseExperts,
    scores: Operand<M>,
) -> Result<Scratch<M>, BackendError> {
    let (tokens, experts) = (scores.layout.rows, scores.layout.columns);
    let size = experts / op.groups;
    let (ids, tops) =
        (queue.scratch(tokens, op.group_top)?, queue.scratch(tokens, op.groups * op.group_top)?);
    for group in 0..op.groups {
        let members = scores.columns(group * size, size);
        best(queue, ids.view(), members)?;
        gather(queue, tops.view().columns(group * op.group_top, op.group_top), members, ids.view())?;
    }
    let (sums, kept) = (queue.scratch(tokens, op.groups)?, queue.scratch(tokens, op.kept_groups)?);
    sum_runs(queue, sums.view(), tops.view())?;
    best(queue, kept.view(), sums.view())?;

    // Each group gets a flag, which is then repeated for each of its experts.
    let [zeros, ones, lowest] = [(0.0, op.groups), (1.0, op.kept_groups), (f32::MIN, experts)]
        .map(|(value, length)| queue.repeated(tokens, &vec![value; length]));
    let groups = queue.repeated(tokens, &Vec::from_iter((0..experts).map(|id| (id / size) as f32)))?;
    let (flags, is_kept, masked) = (sums, queue.scratch(tokens, experts)?, queue.scratch(tokens, experts)?);
    queue.copy(flags.view(), zeros?.view())?;
    let p = Parameters { count: op.kept_groups, ..Parameters::default() };
    queue.launch_rows(Scatter, p, &[flags.view(), kept.view(), ones?.view()], &[])?;
    gather(queue, is_kept.view(), flags.view(), groups.view())?;
    queue.copy(masked.view(), lowest?.view())?;
    queue.launch_rows(Where, Parameters::default(), &[masked.view(), is_kept.view(), scores], &[])?;
    Ok(masked)
}

/// Fills `ids` with the indices of the largest `scores`.
fn best<M>(queue: &mut Queue<M>, ids: Operand<M>, scores: Operand<M>) -> Queued {
    queue.launch_rows(
        TopK,
        Parameters { count: scores.layout.columns, ..Parameters::default() },
        &[ids, scores],
        &[],
    )
}

/// The `values` of the experts that an op's input `ids` name. An id that is no expert's gives NaN.
pub fn of_experts<M>(
    queue: &mut Queue<M>,
    values: Operand<M>,
    ids: Operand<M>,
) -> Result<Scratch<M>, BackendError> {
    let Layout { rows, columns, .. } = ids.layout;
    // Such an id gathers nothing, and scratch memory may still hold the values of an earlier step.
    let (chosen, unknown) = (queue.scratch(rows, columns)?, queue.repeated(rows, &vec![f32::NAN; columns])?);
    queue.copy(chosen.view(), unknown.view())?;
    gather(queue, chosen.view(), values, ids)?;
    Ok(chosen)
}

fn gather<M>(queue: &mut Queue<M>, y: Operand<M>, x: Operand<M>, ids: Operand<M>) -> Queued {
    queue.launch_rows(
        Gather,
        Parameters { count: x.layout.columns, ..Parameters::default() },
        &[y, x, ids],
        &[],
    )
}

/// Each of `sums` becomes that of an equal share of the columns of `x`.
fn sum_runs<M>(queue: &mut Queue<M>, sums: Operand<M>, x: Operand<M>) -> Queued {
    let p = Parameters {
        depth: x.layout.columns / sums.layout.columns,
        ..Parameters::of_function(Reduction::Sum as usize)
    };
    queue.launch_rows(ReduceRuns, p, &[sums, x], &[])
}
