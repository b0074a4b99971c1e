//! The cases of the delta rule with given gates.

use layerdiff_core::{DeltaRule, Op};

use super::conv::RECURRENT_STEPS;
use super::gated_delta::{self, REPEATED};
use crate::Case;
use crate::suite::fill::{Fill, ORDINARY, POSITIVE};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Queries and keys so short that eps matters, and of length zero.
static SHORT_KEYS: Fill =
    Fill(|at| at.within(if at.input < 2 { [1e-4, 1e-3, 0.0][at.row % 3] } else { 2.0 }));
/// Gates at their ends: a decay that keeps all or nothing, and a beta of 0 or 2.
static SATURATED_GATES: Fill = Fill(|at| match at.input {
    3 => 100.0 * at.seed.below(2) as f32,
    4 => 2.0 * at.seed.below(2) as f32,
    _ => at.within(2.0),
});

#[derive(Clone, Copy, Debug)]
struct DeltaRuleShape {
    key_dim: usize,
    value_dim: usize,
    heads: usize,
}

pub(super) fn trial() -> Trial {
    let fills = [&ORDINARY, &SHORT_KEYS, &SATURATED_GATES, &REPEATED, &POSITIVE];
    let odd = DeltaRuleShape { key_dim: 33, value_dim: 5, heads: 3 };
    let mut cases = Vec::from_iter(case(odd).steps(&RECURRENT_STEPS).each_variant(4));
    cases.extend([
        case(DeltaRuleShape { key_dim: 1, value_dim: 1, heads: 1 }).steps(&RECURRENT_STEPS),
        case(DeltaRuleShape { key_dim: 128, value_dim: 128, heads: 2 }).widths(&[5, 1, 1]),
    ]);
    let small = DeltaRuleShape { key_dim: 16, value_dim: 8, heads: 3 };
    cases.extend(case(small).widths(&[17, 1]).each_fill(&fills));
    cases.push(case(DeltaRuleShape { heads: 64, ..small }).widths(&[3, 1]));
    cases.push(case(DeltaRuleShape { heads: 1, ..small }).widths(&[513, 1]));
    Trial { adjust, model_steps: |_, spec| spec.widths(&[9, 1, 1]), ..Trial::new(&fills, cases) }
}

impl CaseShape for DeltaRuleShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let Self { key_dim, value_dim, heads } = self;
        vec![("key_dim", key_dim, 1..=40), ("value_dim", value_dim, 1..=20), ("heads", heads, 1..=4)]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { key_dim, value_dim, heads } = *self;
        let (decays, normalise) = draw.pick(&[(key_dim, true), (1, true), (key_dim, false), (1, false)]);
        let op = DeltaRule { heads, key_dim, value_dim, normalise };
        let keys = op.key_width();
        Computation::of(Op::DeltaRule(op), &[keys, keys, op.value_width(), heads * decays, heads])
    }
}

/// Keeps the state from growing: no decay is above 1, beta is between 0 and 2, and no key is longer than 1.
fn adjust(case: &mut Case, spec: &CaseSpec) {
    let round = |x: f32| spec.precision.round(x);
    // The decays range from a long memory to almost none.
    for ((_, column), g) in case.inputs[3].indexed_iter_mut() {
        *g = round(-g.abs() * [0.01, 0.3, 8.0][column % 3]);
    }
    case.inputs[4].mapv_inplace(f32::abs);
    if let Op::DeltaRule(DeltaRule { key_dim, normalise: false, .. }) = case.stages[0].op {
        case.inputs[1].mapv_inplace(|k| round(k / 2.0 / (key_dim as f32).sqrt()));
    }
    gated_delta::adjust(case, spec);
}
