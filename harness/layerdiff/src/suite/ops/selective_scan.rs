//! The cases of Mamba's selective scan.

use layerdiff_core::{Op, SelectiveScan};

use super::conv::RECURRENT_STEPS;
use super::gated_delta::{self, REPEATED};
use crate::Case;
use crate::suite::fill::{Fill, ORDINARY, POSITIVE, SMALL};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Time steps that are next to nothing, or past the point where a softplus's exponential overflows.
static EXTREME_STEPS: Fill = Fill(|at| at.within(if at.input == 1 { 100.0 } else { 1.0 }));

#[derive(Clone, Copy, Debug)]
struct ScanShape {
    state: usize,
    head_dim: usize,
    groups: usize,
    /// Heads that share one group's `B` and `C`.
    group: usize,
}

pub(super) fn trial() -> Trial {
    let fills = [&ORDINARY, &EXTREME_STEPS, &REPEATED, &POSITIVE, &SMALL];
    let odd = ScanShape { state: 33, head_dim: 5, groups: 2, group: 3 };
    let mut cases = Vec::from_iter(case(odd).steps(&RECURRENT_STEPS).each_variant(6));
    cases.extend([
        case(ScanShape { state: 1, head_dim: 1, groups: 1, group: 1 }).steps(&RECURRENT_STEPS),
        // The heads of Mamba 2, and then those of Mamba 1.
        case(ScanShape { state: 128, head_dim: 64, groups: 1, group: 2 }).widths(&[5, 1, 1]),
        case(ScanShape { state: 16, head_dim: 1, groups: 1, group: 130 }).widths(&[5, 1, 1]).variant(1),
    ]);
    let small = ScanShape { state: 16, head_dim: 4, groups: 1, group: 3 };
    cases.extend(case(small).widths(&[17, 1]).each_variant(2).flat_map(|spec| spec.each_fill(&fills)));
    cases.push(case(ScanShape { groups: 8, group: 16, ..small }).widths(&[3, 1]));
    cases.push(case(ScanShape { group: 1, ..small }).widths(&[513, 1]));
    Trial { adjust, model_steps: |_, spec| spec.widths(&[9, 1, 1]), ..Trial::new(&fills, cases) }
}

impl CaseShape for ScanShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let Self { state, head_dim, groups, group } = self;
        vec![
            ("state", state, 1..=40),
            ("head_dim", head_dim, 1..=20),
            ("groups", groups, 1..=3),
            ("group", group, 1..=3),
        ]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { state, head_dim, groups, group } = *self;
        let heads = groups * group;
        // The rates range from a long memory to almost none.
        let rate =
            (0..heads * draw.pick(&[1, state])).map(|at| [0.01, 1.0, 16.0][(at + draw.spec.variant) % 3]);
        let (dt_bias, skip) = (Some(draw.vector(0, heads, 4.0)), Some(draw.vector(1, heads, 2.0)));
        let (rate, dt_min, dt_max) = (rate.collect(), None, None);
        let usual = SelectiveScan {
            heads,
            head_dim,
            groups,
            state,
            rate,
            dt_bias,
            softplus: true,
            dt_min,
            dt_max,
            skip,
        };
        let clamped = SelectiveScan { dt_min: Some(0.125), dt_max: Some(1.5), ..usual.clone() };
        let bare = SelectiveScan { dt_bias: None, skip: None, softplus: false, ..clamped.clone() };
        let op = draw.pick(&[usual, clamped, bare]);
        Computation::of(Op::SelectiveScan(op), &[heads * head_dim, heads, groups * state, groups * state])
    }
}

/// A time step that has no softplus must not be negative, or the state grows without bound.
fn adjust(case: &mut Case, spec: &CaseSpec) {
    if let Op::SelectiveScan(SelectiveScan { softplus: false, .. }) = case.stages[0].op {
        case.inputs[1].mapv_inplace(f32::abs);
    }
    gated_delta::adjust(case, spec);
}
