//! The cases of the gated delta rule. Its first input holds queries, keys and values, and the other two gates.

use layerdiff_core::{GatedDelta, Op};

use super::conv::RECURRENT_STEPS;
use crate::Case;
use crate::suite::fill::{Fill, ORDINARY, POSITIVE};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Queries and keys so short that eps matters, and of length zero.
static SHORT_KEYS: Fill =
    Fill(|at| at.within(if at.input == 0 { [1e-4, 1e-3, 0.0][at.row % 3] } else { 2.0 }));
/// Gates that are all but shut or open.
static SATURATED_GATES: Fill = Fill(|at| at.within(if at.input == 0 { 2.0 } else { 100.0 }));
/// One token, repeated.
pub(super) static REPEATED: Fill = Fill(|at| (at.column as f32 + 1.0).sin());

#[derive(Clone, Copy, Debug)]
struct GatedDeltaShape {
    key_dim: usize,
    value_dim: usize,
    key_heads: usize,
    /// Value heads that share one key head.
    group: usize,
}

pub(super) fn trial() -> Trial {
    let fills = [&ORDINARY, &SHORT_KEYS, &SATURATED_GATES, &REPEATED, &POSITIVE];
    let mut cases = vec![
        case(GatedDeltaShape { key_dim: 33, value_dim: 5, key_heads: 2, group: 3 }).steps(&RECURRENT_STEPS),
        case(GatedDeltaShape { key_dim: 1, value_dim: 1, key_heads: 1, group: 1 }).steps(&RECURRENT_STEPS),
        case(GatedDeltaShape { key_dim: 128, value_dim: 128, key_heads: 1, group: 2 }).widths(&[5, 1, 1]),
    ];
    let small = GatedDeltaShape { key_dim: 16, value_dim: 8, key_heads: 1, group: 3 };
    cases.extend(case(small).widths(&[17, 1]).each_fill(&fills));
    cases.push(case(GatedDeltaShape { key_heads: 16, group: 2, ..small }).widths(&[3, 1]));
    cases.push(case(GatedDeltaShape { group: 1, ..small }).widths(&[513, 1]));
    Trial { adjust, model_steps: |_, spec| spec.widths(&[9, 1, 1]), ..Trial::new(&fills, cases) }
}

impl CaseShape for GatedDeltaShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let Self { key_dim, value_dim, key_heads, group } = self;
        vec![
            ("key_dim", key_dim, 1..=40),
            ("value_dim", value_dim, 1..=20),
            ("key_heads", key_heads, 1..=2),
            ("group", group, 1..=3),
        ]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { key_dim, value_dim, key_heads, group } = *self;
        let heads = key_heads * group;
        // The heads range from a long memory to almost none.
        let rate = (0..heads).map(|head| [0.01, 1.0, 16.0][(head + draw.spec.variant) % 3]).collect();
        let op = GatedDelta { key_heads, key_dim, value_dim, rate, bias: draw.vector(0, heads, 2.0) };
        Computation::of(Op::GatedDelta(op), &[2 * key_heads * key_dim + heads * value_dim, heads, heads])
    }
}

/// Equal rows get equal tokens, from which the judge knows that their errors are equal too.
pub(super) fn adjust(case: &mut Case, spec: &CaseSpec) {
    if spec.fill == &REPEATED {
        case.tokens_mut().for_each(|token| *token = 0);
    }
}
