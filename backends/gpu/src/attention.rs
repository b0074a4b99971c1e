//! The launches of attention.

use std::ops::Range;

use layerdiff_core::{Attention, BackendError, Layout};

use super::{
    Function, LONGEST_SUM, Launcher, MAX_TURNS, Operand, Parameters, Routine, cut, launch, rows_at_once,
};

/// Attends over caches that already hold the step's rows, a batch of tokens and a run of keys at a time.
pub(super) fn attend<L: Launcher>(
    device: &mut L,
    op: &Attention,
    step: Parameters,
    y: &Operand<'_, L::Memory>,
    q: &Operand<'_, L::Memory>,
    [keys, values]: &[Operand<'_, L::Memory>; 2],
) -> Result<(), BackendError> {
    let window = op.visible(step.start + y.layout.rows - 1).len();
    if window > LONGEST_SUM {
        return Err(BackendError::Unsupported);
    }
    let (depth, heads, group) = (op.head_dim, op.heads, op.heads / op.kv_heads);
    let step = Parameters { depth, heads, group, window, factor: op.scale as f32, ..step };
    let scores = Layout::of_rows(0..y.layout.rows, heads * window);
    let batch = rows_at_once(device, [y.layout, q.layout, scores], scores.columns * depth)?;
    let run = rows_at_once(device, [keys.layout], 1)?.min(MAX_TURNS);
    let scratch = device.reserve(4 * batch * scores.columns)?;
    for tokens in cut(0..y.layout.rows, batch) {
        let p = Parameters { start: step.start + tokens.start, ..step };
        let scores = Operand { memory: &scratch, layout: Layout { rows: tokens.len(), ..scores } };
        let runs = cut(op.visible(p.start).start..p.start + tokens.len(), run);
        let over = |run: &Range<usize>| Parameters { first: run.start, count: run.len(), ..p };
        for run in runs.clone() {
            launch(device, Routine::Scores, over(&run), &[&scores, &q.rows(&tokens), &keys.rows(&run)], &[])?;
        }
        let capped = |cap: f64| Parameters { function: Function::SoftCap, factor: cap as f32, ..p };
        launch(device, Routine::Softmax, op.soft_cap.map_or(p, capped), &[&scores], &[])?;
        for run in runs {
            launch(device, Routine::Mix, over(&run), &[&y.rows(&tokens), &scores, &values.rows(&run)], &[])?;
        }
    }
    Ok(())
}
