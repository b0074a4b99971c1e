//! Helpers for the tests that hold one run of an op against another.

use layerdiff::ndarray::ArcArray2;
use layerdiff::{Case, Error, Op, Precision, Schedule, Suite, TrialResult};

/// Trials of the op suite that reach every kernel between them: each op, two formats of those with matrices, and
/// some options of those that have a trial for each.
pub fn sampled() -> Vec<String> {
    let with_matrices = [
        "embed::f32",
        "embed::affine3",
        "position_embed::bf16",
        "lookup::affine4",
        "matmul::bf16",
        "matmul::affine3",
        "matmul::gptq3",
        "matmul::awq4",
        "matmul::bnb4",
        "expert_matmul::bf16",
        "expert_matmul::affine3",
    ];
    let with_options = [
        "general_rope::adjacent",
        "general_attention::chunks",
        "general_attention::combined",
        "choose_keys::groups",
    ];
    let mut names = Suite::default().names().expect("there is no filter");
    names
        .retain(|name| with_matrices.into_iter().chain(with_options).chain(Op::names()).any(|it| it == name));
    names
}

/// The first case of a trial, which is of ordinary size, and the first with a sliding window if it has one.
pub fn samples(trial: &str, precision: Precision) -> Result<Vec<Case>, Error> {
    let has_window = |case: &Case| matches!(case.as_run().map(|run| run.op), Some(Op::Attention(op)) if op.window == Some(16));
    let suite = Suite::default().only(trial).activations(&[precision]);
    let mut cases = suite.cases()?;
    let first = cases.next();
    Ok(first.into_iter().chain((trial == "attention").then(|| cases.find(has_window)).flatten()).collect())
}

pub fn same_bits(got: &ArcArray2<f32>, expected: &ArcArray2<f32>, context: &str) -> TrialResult {
    assert_eq!(got.dim(), expected.dim(), "{context}");
    match got.indexed_iter().find(|&(at, got)| got.is_nan() || got.to_bits() != expected[at].to_bits()) {
        Some((at, got)) => Err(format!("{context}: {at:?} is {got:e}, not {:e}", expected[at]).into()),
        None => Ok(()),
    }
}

/// Steps given as their first position and their width. The tokens count up from 0.
pub fn steps_at(steps: impl IntoIterator<Item = (usize, usize)>) -> Schedule {
    let mut tokens = 0..;
    Schedule::starting_at(
        steps.into_iter().map(|(start, width)| (start, Vec::from_iter(tokens.by_ref().take(width)))),
    )
}
