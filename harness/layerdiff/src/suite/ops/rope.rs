//! The cases of rotary position embedding.

use layerdiff_core::{Op, Rope, RopeScaling};

use crate::suite::fill::{LARGE, ORDINARY, OUTLIERS, SMALL};
use crate::suite::spec::{CaseShape, Computation, Draw, FAR_STEPS, STEP_WIDTHS, Size, WIDE_STEPS, case};
use crate::suite::trial::Trial;

/// The number of settings that [`RopeShape::build`] picks from.
const VARIANTS: usize = 8;
/// A `rotary_dim` that stands for the whole head, also where a user gives the head another size.
const WHOLE: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
struct RopeShape {
    head_dim: usize,
    heads: usize,
    /// The values of a head that are rotated.
    rotary_dim: usize,
}

pub(super) fn trial() -> Trial {
    let shapes = [
        RopeShape { head_dim: 64, heads: 6, rotary_dim: WHOLE },
        RopeShape { head_dim: 256, heads: 2, rotary_dim: 64 },
        RopeShape { head_dim: 512, heads: 2, rotary_dim: 512 },
        RopeShape { head_dim: 80, heads: 3, rotary_dim: 80 },
        RopeShape { head_dim: 2, heads: 1, rotary_dim: 2 },
        RopeShape { head_dim: 7, heads: 3, rotary_dim: 2 },
    ];
    let far = shapes.into_iter().flat_map(|shape| case(shape).steps(&FAR_STEPS).each_variant(VARIANTS));
    let near = case(RopeShape { head_dim: 128, heads: 1, rotary_dim: 128 }).widths(&STEP_WIDTHS);
    let real = [
        // The queries of Llama 3 405B.
        case(RopeShape { head_dim: 128, heads: 128, rotary_dim: 128 }).steps(&[(257, 2), (259, 1)]),
        case(RopeShape { head_dim: 8, heads: 2, rotary_dim: 8 }).widths(&WIDE_STEPS),
    ];
    let trial = Trial::new(&[&ORDINARY, &LARGE, &SMALL, &OUTLIERS], far.chain([near]).chain(real));
    Trial { model_steps: |_, spec| spec.steps(&FAR_STEPS), ..trial }
}

impl CaseShape for RopeShape {
    /// `rotary_dim` ranges past `head_dim`, so that many random cases rotate whole heads.
    fn sizes(&mut self) -> Vec<Size<'_>> {
        vec![
            ("head_dim", &mut self.head_dim, 2..=140),
            ("heads", &mut self.heads, 1..=4),
            ("rotary_dim", &mut self.rotary_dim, 2..=280),
        ]
    }

    fn fit(&mut self, _: usize) {
        self.rotary_dim = self.rotary_dim.min(self.head_dim) / 2 * 2;
    }

    fn build(&self, draw: &Draw) -> Computation {
        let Self { head_dim, heads, rotary_dim } = *self;
        let yarn = |truncate| RopeScaling::Yarn {
            factor: 4.0,
            beta_slow: 1.0,
            beta_fast: 32.0,
            original_context: 32_768.0,
            truncate,
            attention_factor: 1.1386,
        };
        let llama3 = RopeScaling::Llama3 {
            factor: 8.0,
            low_freq_factor: 1.0,
            high_freq_factor: 4.0,
            original_context: 8192.0,
        };
        let divisors = (0..rotary_dim / 2).map(|pair| 1.0 + 7.0 * draw.spec.seed.at(pair).signed().abs());
        let settings: [_; VARIANTS] = [
            (1e4, RopeScaling::Default),
            (1e6, RopeScaling::Default),
            (1e6, RopeScaling::Linear { factor: 8.0 }),
            (5e5, llama3),
            (1e6, yarn(true)),
            (1e7, yarn(false)),
            (1e6, RopeScaling::Proportional { factor: 2.0, pairs: rotary_dim.div_ceil(8) }),
            (5e5, RopeScaling::Divided(divisors.collect())),
        ];
        let (theta, scaling) = draw.pick(&settings);
        Computation::of(Op::Rope(Rope { head_dim, rotary_dim, theta, scaling }), &[heads * head_dim])
    }
}
