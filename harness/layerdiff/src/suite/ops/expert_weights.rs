//! The cases of the chosen experts' weights, with any score and a factor.

use layerdiff_core::ExpertScore::{self, Identity, Sigmoid, Softmax};
use layerdiff_core::{ExpertWeights, Op};

use super::router::{HIGH_LOGITS, LOW_LOGITS, adjust};
use crate::suite::fill::{INTEGERS, ORDINARY, WIDE};
use crate::suite::spec::{CaseShape, Computation, Draw, Size, case};
use crate::suite::trial::Trial;

/// Each score, and whether it is renormalised. Raw logits are not, as their sum may be 0.
const VARIANTS: [(ExpertScore, bool); 5] =
    [(Sigmoid, true), (Sigmoid, false), (Softmax, true), (Softmax, false), (Identity, false)];

#[derive(Clone, Copy, Debug)]
struct WeightsShape {
    experts: usize,
    /// Experts that each token uses.
    chosen: usize,
}

pub(super) fn trial() -> Trial {
    let fills = [&ORDINARY, &LOW_LOGITS, &INTEGERS, &HIGH_LOGITS, &WIDE];
    let shapes = [(256, 8), (1, 1), (67, 65)].map(|(experts, chosen)| WeightsShape { experts, chosen });
    let cases = shapes.into_iter().flat_map(|shape| case(shape).widths(&[9, 1]).each_variant(VARIANTS.len()));
    let wide = case(WeightsShape { experts: 8, chosen: 2 }).widths(&[513]);
    Trial { adjust, ..Trial::new(&fills, cases.flat_map(|spec| spec.each_fill(&fills)).chain([wide])) }
}

impl CaseShape for WeightsShape {
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![("experts", &mut self.experts, 1..=300), ("chosen", &mut self.chosen, 1..=12)]
    }

    fn fit(&mut self, _: usize) {
        self.chosen = self.chosen.min(self.experts);
    }

    fn build(&self, draw: &Draw) -> Computation {
        let ((score, renormalise), factor) = (draw.pick(&VARIANTS), draw.pick(&[2.5, 2.827, 1.0, 16.0]));
        Computation::of(
            Op::ExpertWeights(ExpertWeights { score, renormalise, factor }),
            &[self.experts, self.chosen],
        )
    }
}
