//! The cases of a choice of experts with a score, a bias and groups.

use layerdiff_core::{ChooseExperts, ExpertScore, Op};

use super::router::{HIGH_LOGITS, LOW_LOGITS};
use crate::suite::fill::{INTEGERS, ORDINARY};
use crate::suite::spec::{CaseShape, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Each score, with the middle of its bias if it has one. A bias near −2 makes every score negative.
const VARIANTS: [(ExpertScore, Option<f32>); 6] = [
    (ExpertScore::Sigmoid, Some(0.0)),
    (ExpertScore::Softmax, None),
    (ExpertScore::Softmax, Some(0.0)),
    (ExpertScore::Identity, Some(0.0)),
    (ExpertScore::Sigmoid, None),
    (ExpertScore::Sigmoid, Some(-2.0)),
];

#[derive(Clone, Copy, Debug)]
struct ChoiceShape {
    groups: usize,
    /// Experts in a group.
    size: usize,
    kept_groups: usize,
    /// Experts that each token uses.
    count: usize,
}

pub(super) fn trial() -> Trial {
    let fills = [&ORDINARY, &LOW_LOGITS, &INTEGERS, &HIGH_LOGITS];
    let shapes = [
        // DeepSeek V3, Kimi K2 and DeepSeek V2.
        ChoiceShape { groups: 8, size: 32, kept_groups: 4, count: 8 },
        ChoiceShape { groups: 1, size: 384, kept_groups: 1, count: 8 },
        ChoiceShape { groups: 8, size: 20, kept_groups: 3, count: 6 },
        // Every expert of the kept groups is chosen.
        ChoiceShape { groups: 5, size: 3, kept_groups: 2, count: 6 },
        ChoiceShape { groups: 67, size: 1, kept_groups: 65, count: 1 },
        ChoiceShape { groups: 1, size: 1, kept_groups: 1, count: 1 },
    ];
    let mut cases = Vec::from_iter(
        shapes.into_iter().flat_map(|shape| case(shape).widths(&[9, 1]).each_variant(VARIANTS.len())),
    );
    cases.extend(
        case(shapes[2])
            .widths(&[9])
            .each_variant(VARIANTS.len())
            .flat_map(|spec| spec.each_fill(&fills[1..])),
    );
    cases.push(case(shapes[3]).widths(&[513]));
    Trial::new(&fills, cases)
}

impl CaseShape for ChoiceShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        let Self { groups, size, kept_groups, count } = self;
        vec![
            ("groups", groups, 1..=9),
            ("size", size, 1..=40),
            ("kept_groups", kept_groups, 1..=5),
            ("count", count, 1..=12),
        ]
    }

    fn fit(&mut self, _: usize) {
        self.kept_groups = self.kept_groups.min(self.groups);
        self.count = self.count.min(self.kept_groups * self.size);
    }

    fn build(&self, draw: &Draw) -> Computation {
        let (Self { groups, size, kept_groups, count }, (score, middle)) = (*self, draw.pick(&VARIANTS));
        // The bias is about as large as the differences between the scores.
        let spread = if score == ExpertScore::Softmax { 2.0 / (groups * size) as f32 } else { 0.25 };
        let bias =
            middle.map(|middle| draw.vector(0, groups * size, spread).iter().map(|x| x + middle).collect());
        let group_top = draw.pick(&[2, 1, 2, 3, size]).min(size);
        let op = ChooseExperts { count, score, bias, groups, kept_groups, group_top };
        Computation::of(Op::ChooseExperts(op), &[groups * size])
    }
}
