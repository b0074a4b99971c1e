//! Wrong runs of the ops whose state is a matrix: the delta rules and the selective scan.

use layerdiff_cpu::reference::{recur, recurrent_step};
use ndarray::{Array1, Array2, ArrayView1};

use crate::ops::shared::mistake::Site;

/// The result if `step` takes the place of the op's own. It gets a position, the state and that token's inputs.
pub(crate) fn with_step(
    site: &Site,
    step: impl FnMut(usize, &mut Array2<f64>, &[ArrayView1<f64>]) -> Array1<f64>,
) -> Array2<f64> {
    let (inputs, width) = (Vec::from_iter(site.piece.inputs.iter().map(|x| x.view())), site.right().ncols());
    recur((width, site.piece.op.state_lengths(0)[0] / width), &inputs, &site.piece.positions(), step)
}

/// The result if each step starts from a state whose values have gone through `keep`.
pub(crate) fn between_steps(site: &Site, keep: fn(f64) -> f64) -> Array2<f64> {
    with_step(site, |position, state, token| {
        if site.piece.history[position].step_start == position {
            state.mapv_inplace(keep);
        }
        recurrent_step(site.piece.op, state, token)
    })
}

/// The result if the run starts from the state that its own first step leaves.
pub(crate) fn after_first_step(site: &Site) -> Array2<f64> {
    let piece = &site.piece;
    with_step(site, |position, state, token| {
        let earlier = piece.history.iter().take_while(|row| position == 0 && row.step_start == 0);
        for row in earlier {
            recurrent_step(
                piece.op,
                state,
                &Vec::from_iter(piece.inputs.iter().map(|x| x.row(row.position))),
            );
        }
        recurrent_step(piece.op, state, token)
    })
}
