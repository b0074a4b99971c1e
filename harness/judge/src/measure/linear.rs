//! Finds errors that are linear: one matrix on each head, a matrix of low rank, or any other weights.

use layerdiff_core::Op;
use layerdiff_report::Observed;
use ndarray::{Array2, Axis};

use crate::diagnose::LinearShare;
use crate::measure::subject::Subject;
use crate::stats::{Cholesky, roughly};

/// The id of the finding that rests on no replay.
pub(super) const OTHER_WEIGHTS: &str = "linear";

/// Each head is the right one times a matrix that all share.
pub(super) fn matrix_on_heads(subject: &Subject) -> Option<Observed> {
    let (wrong, rows, head) = (subject.wrong, &subject.area.rows, subject.context.head?);
    let heads = rows.len() * subject.width() / head;
    (heads >= 3 * head).then_some(())?;
    let by_head = |values: &Array2<f64>| {
        values.select(Axis(0), rows).to_shape((heads, head)).ok().map(|it| it.into_owned())
    };
    let (right, got) = (by_head(&wrong.right)?, by_head(&wrong.got)?);
    let (gram, products) = (Cholesky::of(right.t().dot(&right))?, got.t().dot(&right));
    let mut matrix = products.clone();
    matrix
        .outer_iter_mut()
        .zip(products.outer_iter())
        .for_each(|(mut row, target)| row.assign(&gram.solve(target)));
    let (values, variance) = (right.dot(&matrix.t()), by_head(&wrong.variance)?.dot(&matrix.pow2().t()));
    let found = subject.explain(head * head, |(row, column)| match rows.binary_search(&row) {
        Ok(at) => {
            let at = ((at * subject.width() + column) / head, column % head);
            (values[at], 2.0 * variance[at] + subject.computed(values[at]).1)
        }
        Err(_) => (wrong.right[[row, column]], 0.0),
    })?;
    let is_rotation =
        (matrix.dot(&matrix.t()) - Array2::<f64>::eye(head)).iter().all(|error| error.abs() < 0.05);
    let is_flat = matrix.iter().all(|entry| (entry.abs() * (head as f64).sqrt() - 1.0).abs() < 0.1);
    let kind = match (is_rotation, is_flat) {
        (true, true) => "a Hadamard matrix",
        (true, false) => "one rotation",
        (false, _) => "one matrix",
    };
    Some(
        found.observed("head-matrix", format!("each head is the right one times {kind} of {head} by {head}")),
    )
}

/// The errors of a product are combinations of a few rows.
pub(super) fn low_rank(subject: &Subject) -> Option<Observed> {
    const MAX_RANK: usize = 16;
    let (wrong, rows) = (subject.wrong, &subject.area.rows);
    (matches!(subject.op(), Op::Matmul(_)) && 2 * subject.area.columns.len() > subject.width())
        .then_some(())?;
    let errors = (&wrong.got - &wrong.right).select(Axis(0), rows);
    let mut left = errors.clone();
    (1..=MAX_RANK.min(rows.len() / 3)).find_map(|rank| {
        // The power method gives the direction that holds most of what is left.
        let sizes = left.pow2().sum_axis(Axis(1));
        let mut direction = left.row((0..rows.len()).max_by(|&a, &b| sizes[a].total_cmp(&sizes[b]))?).to_owned();
        for _ in 0..24 {
            direction = left.dot(&direction).dot(&left);
            direction /= direction.dot(&direction).sqrt();
        }
        left = &left - &(left.dot(&direction).insert_axis(Axis(1)) * &direction);
        let found = subject.explain(rank * (rows.len() + subject.width()), |at| match rows.binary_search(&at.0) {
            Ok(row) => (wrong.got[at] - left[[row, at.1]], 0.0),
            Err(_) => (wrong.right[at], 0.0),
        })?;
        let text = format!("the errors of all tokens have rank {rank}, as when a low-rank adapter is added or left out, or {rank} input(s) are wrong");
        Some(found.observed("low-rank", text))
    })
}

/// A product is linear in its input, with other weights. No replay can show that with fewer tokens than inputs, so this
/// rests on how alike the errors of tokens with alike inputs are.
pub(super) fn other_weights(subject: &Subject) -> Option<Observed> {
    let wrong = subject.wrong.on_rows(&subject.area.rows);
    (!wrong.is_in_span).then_some(())?;
    let factor = (&wrong.got * &wrong.right).sum() / wrong.right.pow2().sum();
    let rest = &wrong.got - &(&wrong.right * factor);
    let LinearShare { share, standard_error } = LinearShare::of(&wrong.piece, &rest)?;
    ((share - 1.0).abs() + 2.0 * standard_error < 0.3).then_some(())?;
    let size = |values: &Array2<f64>| (values.pow2().sum() / wrong.right.pow2().sum()).sqrt();
    let likeness = factor / size(&wrong.got);
    let how = match () {
        () if likeness.abs() < 0.2 && (size(&wrong.got) - 1.0).abs() < 0.15 => {
            "are as large as the right ones and unrelated to them, as those in another order are".to_owned()
        }
        () => format!(
            "are {:.0}% from the right ones, with a correlation of {}; check how they are loaded, decoded and indexed",
            100.0 * size(&(&wrong.got - &wrong.right)),
            roughly(likeness)
        ),
    };
    let text = format!(
        "each token's result is the same linear function of its input, as if the op had other weights, which {how}"
    );
    Some(Observed::new(OTHER_WEIGHTS, text))
}
