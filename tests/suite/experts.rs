//! Cases for the ops of a mixture of experts.

use layerdiff::{Op, Precision};

use crate::case::{Case, Draw, Format, steps_of};

type Logit = fn(&mut Draw) -> f32;

/// Experts, and how many a token chooses. bf16 cannot hold every index of 512.
const ROUTERS: [(usize, usize); 4] = [(1, 1), (6, 6), (128, 8), (512, 10)];

/// Ordinary logits, all negative ones, ties, and exponentials that overflow.
const LOGITS: [Logit; 4] = [
    |draw| draw.value(4.0),
    |draw| draw.value(2.0) - 150.0,
    |draw| draw.value(2.0).round(),
    |draw| draw.value(20.0) + 100.0,
];

fn routers() -> impl Iterator<Item = ((usize, usize), Logit)> {
    ROUTERS.into_iter().flat_map(|router| LOGITS.map(|logit| (router, logit)))
}

pub fn top_k(draw: &mut Draw) -> Vec<Case> {
    let case = |((experts, chosen), logit): (_, Logit)| {
        draw.case_with(Op::TopK(chosen), steps_of(&[9, 1]), &[experts], |draw, _, _| logit(draw))
    };
    routers().map(case).collect()
}

pub fn router_weights(draw: &mut Draw) -> Vec<Case> {
    let mut cases = Vec::new();
    for (choice, renormalise) in
        top_k(draw).into_iter().flat_map(|case| [(case.clone(), false), (case, true)])
    {
        let mut ids = choice.run(layerdiff::Cpu).expect("the reference runs every op");
        ids.invert_axis(layerdiff::ndarray::Axis(1));
        let inputs = vec![choice.inputs[0].clone(), ids];
        cases.push(Case { op: Op::RouterWeights { renormalise }, inputs, ..choice });
    }
    cases
}

pub fn matmul(draw: &mut Draw) -> Vec<Case> {
    let four_bits = Format::Affine { bits: 4, group: 32, scales: Precision::Bf16 };
    let mut cases = Vec::new();
    for (format, inputs) in [(Format::Dense(Precision::F16), 33), (four_bits, 96)] {
        for (experts, chosen, outputs) in [(1, 1, 1), (6, 3, 33), (300, 2, 7)] {
            for width in [inputs, chosen * inputs] {
                let op = draw.experts(experts, outputs, inputs, format);
                cases.push(draw.case(op, steps_of(&[9, 1]), &[width, chosen]));
            }
        }
    }
    cases
}

pub fn weighted_sum(draw: &mut Draw) -> Vec<Case> {
    let case = |(width, terms)| draw.case(Op::WeightedSum, steps_of(&[9, 1]), &[width * terms, terms]);
    [(1, 1), (1041, 1), (33, 2), (130, 10)].map(case).into()
}
