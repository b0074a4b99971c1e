//! The cases of attention. Its inputs are the queries, the keys and the values, in that order.

use layerdiff_core::{Attention, Op};

use crate::suite::fill::{Fill, ORDINARY, POSITIVE};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, STEP_WIDTHS, Size, case};
use crate::suite::trial::Trial;

/// Every score is far below zero, where a finite mask or starting maximum wins. In f32 and bf16, each product of a
/// query and a key is near −10,000.
static LOW_SCORES: Fill =
    Fill(|at| [at.by_range(8.0, 100.0), at.by_range(-8.0, -100.0), 0.0][at.input.min(2)] + at.within(1.0));
/// Scores whose exponentials overflow, and that pass any soft cap.
pub(super) static HIGH_SCORES: Fill = Fill(|at| at.within([20.0, 20.0, 1.0][at.input.min(2)]));
/// Values whose plain sum overflows f16.
static LARGE_VALUES: Fill = Fill(|at| if at.input == 2 { 5e4 + at.within(1e4) } else { at.within(0.5) });
/// Queries of zero, so that every key weighs the same.
static EQUAL_SCORES: Fill = Fill(|at| at.within(if at.input == 0 { 0.0 } else { 1.0 }));

/// The variants with a soft cap, and with a scale other than `1 / √head_dim`.
const SOFT_CAP: usize = 1;
const OWN_SCALE: usize = 2;

#[derive(Clone, Copy, Debug)]
struct AttentionShape {
    head_dim: usize,
    /// Query heads that share one KV head.
    group: usize,
    kv_heads: usize,
    /// The most keys that a query sees, or 0 for all.
    window: usize,
}

pub(super) fn fills() -> [&'static Fill; 6] {
    [&ORDINARY, &LOW_SCORES, &HIGH_SCORES, &LARGE_VALUES, &EQUAL_SCORES, &POSITIVE]
}

/// Drafts of four, of which none, some and all are kept, before and after a window of 16 wraps. Then a new prompt.
pub(super) fn rollbacks() -> Vec<(usize, usize)> {
    let drafts = |from: usize| [(from, 4), (from, 4), (from + 2, 4), (from + 6, 1)];
    [&[(0, 3)][..], &drafts(3), &[(10, 20)], &drafts(30), &[(0, 1), (1, 2)]].concat()
}

pub(super) fn trial() -> Trial {
    let (fills, steps) = (fills(), rollbacks());
    let base = AttentionShape { head_dim: 32, group: 2, kv_heads: 1, window: 0 };
    let (usual, single) = (AttentionShape { head_dim: 64, ..base }, AttentionShape { group: 1, ..base });
    let windowed = AttentionShape { head_dim: 256, window: 9, ..base };
    let mut cases = vec![
        case(AttentionShape { head_dim: 64, group: 3, kv_heads: 2, ..base }).widths(&[33, 1, 2, 29, 1]),
        case(AttentionShape { head_dim: 1, kv_heads: 2, ..base }).widths(&[2, 1]),
        case(AttentionShape { head_dim: 80, kv_heads: 3, ..single }).widths(&[1, 16]).variant(OWN_SCALE),
        case(AttentionShape { head_dim: 128, group: 4, ..base }).widths(&[17, 1]),
        case(windowed).widths(&[17, 1]).variant(SOFT_CAP).fill(&HIGH_SCORES),
        case(AttentionShape { head_dim: 512, ..base }).widths(&[17, 1]),
        case(AttentionShape { head_dim: 10, group: 1, kv_heads: 2, ..base }).widths(&[257, 1]),
        case(base).widths(&STEP_WIDTHS),
    ];
    for (window, group) in [(16, 3), (1, 3), (65, 1)] {
        // The window's edge falls between single steps, and then inside one long step.
        let shape = AttentionShape { group, kv_heads: 2, window, ..base };
        cases.push(case(shape).widths(&[window - 1, 1, 1, window]));
        cases.push(case(shape).widths(&[2 * window + 1]));
    }
    let grouped = AttentionShape { group: 3, kv_heads: 2, ..base };
    cases.extend([0, 16].map(|window| case(AttentionShape { window, ..grouped }).steps(&steps)));
    // A page with six slots to spare, and then more keys than 16 bits count.
    let narrow = AttentionShape { head_dim: 8, ..single };
    cases.push(case(usual).cached(4089));
    cases.push(case(single).cached(32_767).widths(&[3, 1]).fill(&HIGH_SCORES));
    cases.push(case(narrow).cached(32_767).widths(&[3]).fill(&LARGE_VALUES));
    cases.extend(case(usual).widths(&[17, 1]).each_variant(2).flat_map(|spec| spec.each_fill(&fills)));
    // The groups of Qwen2, Llama 3 70B and Llama 3 405B, and the 64 heads of a large model.
    for (head_dim, group, kv_heads) in [(64, 7, 2), (64, 8, 2), (64, 16, 2), (8, 2, 32)] {
        cases.push(case(AttentionShape { head_dim, group, kv_heads, window: 0 }).widths(&[9, 1]));
    }
    cases.push(case(narrow).widths(&[513, 129]));
    Trial { model_steps, ..Trial::new(&fills, cases) }
}

impl CaseShape for AttentionShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let Self { head_dim, group, kv_heads, window } = self;
        vec![
            ("head_dim", head_dim, 1..=130),
            ("group", group, 1..=3),
            ("kv_heads", kv_heads, 1..=3),
            ("window", window, 0..=40),
        ]
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { head_dim, group, kv_heads, window } = *self;
        let (heads, window, usual) =
            (group * kv_heads, (window > 0).then_some(window), (head_dim as f64).powf(-0.5));
        let (scale, soft_cap) = draw.pick(&[(usual, None), (usual, Some(50.0)), (0.25, None)]);
        let op = Attention { heads, kv_heads, head_dim, scale, window, soft_cap };
        Computation::of(Op::Attention(op), &[heads, kv_heads, kv_heads].map(|heads| heads * head_dim))
    }
}

fn model_steps(op: &Op, spec: CaseSpec) -> CaseSpec {
    across(op.as_attention().and_then(|op| op.window), spec)
}

/// Single steps cross a `limit` on the keys, such as a window, or else follow a cache of some length.
pub(super) fn across(limit: Option<usize>, spec: CaseSpec) -> CaseSpec {
    spec.cached(limit.map_or(257, |limit| limit.min(4096).saturating_sub(2))).widths(&[1, 1, 1, 33])
}
