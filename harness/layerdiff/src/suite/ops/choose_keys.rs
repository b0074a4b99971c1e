//! The cases of an indexer's choice of keys. Its inputs are the queries, the keys and the heads' weights.

use layerdiff_core::{ChooseKeys, Op};

use crate::suite::fill::{Fill, INTEGERS, ORDINARY, POSITIVE};
use crate::suite::ops::attention::{across, rollbacks};
use crate::suite::spec::{CaseShape, CaseSpec, Computation, Draw, STEP_WIDTHS, Size, case};
use crate::suite::trial::Trial;

/// Every product is negative, so that every score is exactly zero.
static ZERO_SCORES: Fill = Fill(|at| at.within(0.5) + if at.input == 1 { -1.0 } else { 1.0 });
/// Every score is far below zero, where a mask of zero or of a small constant wins.
static LOW_SCORES: Fill =
    Fill(|at| (1.0 + at.within(0.9)) * if at.input == 2 { -at.by_range(2.0, 1e4) } else { 1.0 });

#[derive(Clone, Copy, Debug)]
struct IndexerShape {
    heads: usize,
    head_dim: usize,
    count: usize,
    /// Positions in a group, in the trial that has groups.
    group: Option<usize>,
}

pub(super) fn trials() -> [Trial; 2] {
    [("tokens", None), ("groups", Some(4))].map(|(name, group)| {
        let fills = [&ORDINARY, &INTEGERS, &POSITIVE, &ZERO_SCORES, &LOW_SCORES];
        let usual = IndexerShape { heads: 4, head_dim: 16, count: 8, group };
        let mut cases = vec![
            case(IndexerShape { heads: 16, ..usual }).widths(&[33, 1, 1]),
            // The budget runs out between single steps.
            case(usual).widths(&[7, 1, 1, 1, 1, 1, 1]),
            case(IndexerShape { heads: 1, head_dim: 1, count: group.unwrap_or(1), group }).widths(&[9, 1]),
            case(IndexerShape { count: 67, ..usual }).widths(&STEP_WIDTHS),
            case(usual).steps(&rollbacks()),
            // DeepSeek V3.2's sizes, within the budget and past it, where neither 16-bit type holds every position.
            case(IndexerShape { heads: 64, head_dim: 128, count: 2048, group }).widths(&[3, 1]),
            case(IndexerShape { count: 2048, ..usual }).cached(2100).widths(&[3, 1]),
        ];
        cases.extend(case(usual).widths(&[21, 1]).each_fill(&fills));
        cases.push(case(IndexerShape { heads: 2, head_dim: 4, ..usual }).widths(&[513]));
        Trial { model_steps, ..Trial::new(&fills, cases) }.named(&format!("choose_keys::{name}"))
    })
}

impl CaseShape for IndexerShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let sizes = [
            ("heads", &mut self.heads, 1..=9),
            ("head_dim", &mut self.head_dim, 1..=70),
            ("count", &mut self.count, 1..=24),
        ];
        sizes.into_iter().chain(self.group.as_mut().map(|group| ("group", group, 2..=5))).collect()
    }

    fn build(&self, _: &Draw) -> Computation {
        let (Self { heads, head_dim, count, .. }, group) = (*self, self.group.unwrap_or(1));
        let op = ChooseKeys { heads, head_dim, count: count.max(group), group };
        Computation::of(Op::ChooseKeys(op), &[heads * head_dim, head_dim, heads])
    }
}

fn model_steps(op: &Op, spec: CaseSpec) -> CaseSpec {
    across(if let Op::ChooseKeys(op) = op { Some(op.count) } else { None }, spec)
}
