//! Cases for the ops with a recurrent state.

use layerdiff::Schedule;

use crate::case::{Case, Draw, steps_at, steps_of};

/// Steps shorter than a convolution, drafts of which none, some and all are kept, and then a new prompt.
fn schedules() -> [Schedule; 2] {
    let drafts = [(0, 5), (5, 4), (5, 4), (7, 4), (11, 1), (0, 1), (1, 2)];
    [steps_of(&[1, 1, 2, 66, 1]), steps_at(drafts)]
}

pub fn conv(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for (taps, channels) in [(2, 1), (4, 130), (7, 33)] {
        let (op, widths) = draw.conv(taps, channels);
        cases.extend(schedules().map(|schedule| draw.case(op.clone(), schedule, &widths)));
    }
    cases
}

pub fn gated_delta(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for sizes in [[1, 1, 1, 1], [2, 6, 33, 5], [1, 2, 128, 128]] {
        let (op, widths) = draw.gated_delta(sizes);
        cases.extend(schedules().map(|schedule| draw.case(op.clone(), schedule, &widths)));
    }
    cases
}

pub fn extreme_delta(draw: &mut Draw) -> Vec<Case> {
    let values: [fn(&mut Draw, usize, _) -> f32; 4] = [
        // Queries and keys so short that eps matters, and of length zero.
        |draw, input, (row, _): (usize, usize)| draw.value([1e-4 * (row % 3) as f32, 2.0, 2.0][input]),
        // Gates that are all but shut or open.
        |draw, input, _| draw.value([2.0, 100.0, 100.0][input]),
        // One token, repeated.
        |_, _, (_, column)| (column as f32).sin(),
        // Keys that all point the same way, as they do after SiLU.
        |draw, _, _| 1.0 + draw.value(0.2),
    ];
    let case = |value| {
        let (op, widths) = draw.gated_delta([1, 3, 16, 8]);
        draw.case_with(op, steps_of(&[70, 1]), &widths, value)
    };
    values.map(case).into()
}
